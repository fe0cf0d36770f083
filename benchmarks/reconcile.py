"""How long reconcilers take to settle many held keys: `python -m benchmarks.reconcile`."""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import semel
from benchmarks.stacks import PLAIN_POSTGRES
from tests.support.postgres import Postgres
from tests.support.server import SemelServer

PROVIDER_SECONDS = 0.05
# The aim is 10,000 keys in a minute.
KEYS_A_SECOND = 10_000 / 60


def hold(client: semel.Client, operation: str, keys: list[str]) -> None:
    batch = client.batch()
    for key in keys:
        batch.claim(
            key,
            operation=operation,
            scope="",
            fingerprint="f",
            on_unknown="hold",
            lease=600,
            labels={"order": key},
        )
    for key, grant in zip(keys, batch.send(), strict=True):
        batch.fail(key, grant.token, "unknown", operation=operation)
    assert not any(batch.send())


def reconcile(address: str, operation: str) -> int:
    """One round, with the default settings. Returns how many keys the provider was asked about."""
    asked = []

    def find(doubt: semel.Doubt) -> object:
        asked.append(doubt.key)
        time.sleep(PROVIDER_SECONDS)
        return {"charge": doubt.labels["order"]}

    with semel.Client(address) as client:
        client.reconciler(operation, find, older_than=0).run_once()
    return len(asked)


def measure(address: str, count: int, reconcilers: int) -> bool:
    """Prints one line, and returns whether every key was settled in time."""
    operation, keys = f"charge-{reconcilers}", [str(number) for number in range(count)]
    spawn = multiprocessing.get_context("spawn")
    with (
        semel.Client(address, timeout=120) as client,
        ProcessPoolExecutor(reconcilers, spawn) as pool,
    ):
        list(pool.map(reconcile, [address] * reconcilers, ["warm-up"] * reconcilers))
        hold(client, operation, keys)
        began = time.perf_counter()
        asked = list(pool.map(reconcile, [address] * reconcilers, [operation] * reconcilers))
        seconds = time.perf_counter() - began
        batch = client.batch()
        for key in keys:
            batch.lookup(key, operation=operation)
        settled = sum(
            record.result is not None and record.result.json() == {"charge": key}
            for key, record in zip(keys, batch.send(), strict=True)
        )
    print(
        f"{reconcilers} at once: {settled:,} of {count:,} keys settled in {seconds:.1f} s, "
        f"with {' + '.join(f'{each:,}' for each in asked)} questions"
    )
    return settled == count and seconds <= count / KEYS_A_SECOND


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10_000)
    count = parser.parse_args().keys
    with Postgres(PLAIN_POSTGRES) as postgres, SemelServer(postgres.url()) as server:
        in_time = [measure(server.address, count, reconcilers) for reconcilers in (1, 3)]
    sys.exit(not all(in_time))


if __name__ == "__main__":
    main()
