"""Decides from an app's response whether its key is finished, freed or left in doubt."""

from typing import Literal, get_args

from semel._attempt.ending import Ending
from semel.model import Result

Verdict = Literal["store", "retryable", "unknown", "unused"]
"""What to do with a response's key.

After "retryable" the same request may run again, and after "unused" any request may.
"""
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


def stored(result: Result, *, failed: bool, message: str) -> Ending:
    return Ending("final", result, message) if failed else Ending(None, result)


def unknown(message: str) -> Ending:
    return Ending("unknown", message=message)


def judge(
    result: Result,
    *,
    failed: bool,
    message: str,
    declared: Verdict | None,
    by_status: Verdict,
    stands_if_committed: bool,
    handler_ran: bool,
    may_have_acted: bool,
) -> Ending:
    """Decide the ending for a response.

    `declared` is the user's verdict, and `by_status` the default one.

    A handler whose own writes commit has acted, so by default it does not free its key. Its answer
    is then stored if it `stands_if_committed`, and otherwise the outcome is unknown.
    """
    verdict = declared
    if verdict is None:
        verdict = by_status if handler_ran else "unused"
        if verdict in ("retryable", "unused") and may_have_acted:
            verdict = "unknown"
    if verdict not in VERDICTS:
        raise ValueError(f"classify must return None or one of {VERDICTS}, not {verdict!r}")
    if verdict == "store":
        return stored(result, failed=failed, message=message)
    if verdict == "unknown":
        return unknown(message)
    unbind = verdict == "unused" or not (handler_ran or may_have_acted)
    if_committed = None
    if declared is None and handler_ran:
        final = stored(result, failed=failed, message=message)
        if_committed = final if stands_if_committed else unknown(message)
    return Ending("retryable", None, message, unbind, if_committed)
