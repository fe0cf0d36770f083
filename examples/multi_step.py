"""A booking in three steps, whose retry resumes from the last checkpoint.

python examples/multi_step.py trip-1 hotel    # the hotel's provider is down
python examples/multi_step.py trip-1          # books the hotel and the car, not the flight
python examples/multi_step.py trip-1          # replays
"""

import sys

import semel

client = semel.Client()


def reserve(step: str, idempotency_key: str, down: list[str]) -> str:
    """Stands in for a provider that takes an idempotency key."""
    if step in down:
        raise ConnectionRefusedError(f"the {step} provider is down")
    print(f"reserved the {step}")
    return f"{step}-{idempotency_key[:8]}"


@client.idempotent(
    "book-trip",
    key=lambda trip: trip,
    scope="",
    ignore=["down"],
    # A crash between a step and its checkpoint repeats that step, with the same downstream key.
    on_unknown="retry",
    retry_on=ConnectionRefusedError,
)
def book(trip: str, down: list[str]) -> dict[str, str]:
    attempt = semel.current()
    booked = attempt.load_checkpoint(dict[str, str]) or {}
    for step in ("flight", "hotel", "car"):
        if step not in booked:
            booked[step] = reserve(step, attempt.downstream_key(step), down)
            attempt.save_checkpoint(booked)
    return booked


if __name__ == "__main__":
    try:
        print(book(sys.argv[1], down=sys.argv[2:]))
    except ConnectionRefusedError as error:
        sys.exit(str(error))
