"""The load loop, and the ledger that judges what comes back."""

import asyncio
import json
import threading
import time

import pytest

from benchmarks import scenario
from semel_server import loadgen
from semel_server.loadgen import Ledger


def test_percentiles_are_by_nearest_rank():
    found = loadgen.milliseconds(n / 1000 for n in range(1000, 0, -1))
    assert found == pytest.approx(
        {"mean": 500.5, "p50": 500, "p90": 900, "p99": 990, "p99.9": 999, "max": 1000}
    )
    assert set(loadgen.milliseconds([0.002]).values()) == {2}
    assert loadgen.milliseconds([]) == {}


@pytest.mark.parametrize("size", [16, 255, 256])
def test_a_result_has_the_size_asked_for(size):
    assert len(json.dumps(loadgen.random_result(size))) == size


def test_retries_repeat_recent_keys_and_nothing_else_does():
    ledger = Ledger(16)
    keys = [ledger.pick()[0] for _ in range(2 * loadgen.RETRY_WINDOW)]
    assert len(set(keys)) == len(keys) == ledger.keys
    assert Ledger(16).pick()[0] != keys[0]
    ledger.retries = 1
    again = {ledger.pick() for _ in range(500)}
    assert again <= {(key, True) for key in keys[-loadgen.RETRY_WINDOW :]}


def test_a_second_run_and_its_result_are_both_caught():
    ledger = Ledger(256)
    key, _ = ledger.pick()
    ledger.check(key, ledger.work(key))
    assert (ledger.runs, ledger.duplicates, ledger.wrong_results) == (1, 0, 0)
    ledger.check(key, ledger.work(key))
    assert (ledger.runs, ledger.duplicates, ledger.wrong_results) == (2, 1, 1)


def test_work_done_elsewhere_is_held_to_its_first_answer():
    ledger = Ledger(256)
    key, _ = ledger.pick()
    for answer in ("first", "first", "second"):
        ledger.check(key, answer)
    assert ledger.wrong_results == 1


async def test_tasks_overlap_and_stop_at_the_limit():
    together = asyncio.Barrier(4)

    async def step():
        if await together.wait() == 0:
            raise ValueError("no")

    tally = await loadgen.drive(step, 4, 600, limit=12)
    assert (len(tally.latencies), tally.errors) == (9, {"ValueError": 3})
    assert tally.examples == {"ValueError": "no"}


def test_threads_overlap_and_stop_at_the_limit():
    together = threading.Barrier(4, timeout=60)

    def step():
        if together.wait() == 0:
            raise ValueError("no")

    tally = loadgen.drive_threads(step, 4, 600, limit=12)
    assert (len(tally.latencies), tally.errors) == (9, {"ValueError": 3})


async def test_a_stall_counts_against_the_requests_that_were_due_during_it():
    stalls = [0.3]

    async def step():
        if stalls:
            time.sleep(stalls.pop())
        return False

    side = await scenario.arrivals(step, Ledger(16), rate=100, seconds=0.1)
    assert side.requests == 10
    assert side.first["p50"] >= 200  # A floor that the sleep sets, however fast the machine.
