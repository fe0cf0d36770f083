"""Requests at a fixed rate, a fifth of them retries, with and without Semel."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import uvloop

from benchmarks.drivers import RESULT_BYTES, with_semel
from benchmarks.rounds import Progress
from benchmarks.rows import CALLERS
from semel_server import loadgen
from semel_server.loadgen import Ledger, LoadResults
from tests.support.postgres import Postgres, is_on_a_timer
from tests.support.redis import Redis
from tests.support.server import SemelServer

RETRIES = 0.2
# A request that arrives while this many are unanswered counts as an error.
_MAX_IN_FLIGHT = 10_000


@dataclass
class Side:
    """Latencies are in milliseconds, from the time at which a request was due."""

    requests: int
    retries: int
    duplicates: int
    wrong_results: int
    errors: dict[str, int]
    first: dict[str, float]
    retry: dict[str, float]


@dataclass
class Scenario:
    rate: int
    seconds: float
    without: Side
    protected: Side
    # Retries of finished work, sent alone afterwards, and the statements that ran meanwhile.
    finished_retries: int
    statements: dict[str, int]
    background_statements: dict[str, int]

    @property
    def met(self) -> bool:
        side = self.protected
        return not (side.duplicates or side.wrong_results or side.errors or self.statements)


def planned_seconds(seconds: float) -> float:
    return seconds * 7 / 6


def run(rate: int, seconds: float, progress: Progress) -> Scenario:
    progress("Scenario: starting", 0)
    with (
        Postgres() as postgres,
        Redis() as redis,
        SemelServer(url := postgres.create_database(), redis.url) as server,
    ):
        return uvloop.run(
            _run(server.address, lambda: Counter(postgres.statements(url)), rate, seconds, progress)
        )


async def _run(
    address: str,
    statements: Callable[[], Counter[str]],
    rate: int,
    seconds: float,
    progress: Progress,
) -> Scenario:
    bare = Ledger(RESULT_BYTES, RETRIES)

    async def unprotected() -> bool:
        key, retry = bare.pick()
        bare.check(key, bare.work(key))
        return retry

    progress("Scenario: without Semel", 0)
    without = await arrivals(unprotected, bare, rate, seconds / 6)

    progress("Scenario: with Semel", seconds / 6)
    ledger = Ledger(RESULT_BYTES)
    async with with_semel.tasks(address, ledger) as driver:
        await loadgen.drive(driver.step, CALLERS, min(seconds, 0.5))
        ledger.retries = RETRIES
        protected = await arrivals(driver.step, ledger, rate, seconds)

        progress("Scenario: retries of finished work", seconds)
        ledger.retries = 1.0
        before = statements()
        tally = await loadgen.drive(driver.step, CALLERS, 60, loadgen.RETRY_WINDOW * 2)
        during = statements() - before
    protected.duplicates, protected.wrong_results = ledger.duplicates, ledger.wrong_results
    protected.errors = dict(Counter(protected.errors) + tally.errors)
    timed = {text: n for text, n in during.items() if is_on_a_timer(text)}
    others = {text: n for text, n in during.items() if text not in timed}
    return Scenario(rate, seconds, without, protected, len(tally.latencies), others, timed)


async def arrivals(
    step: Callable[[], Awaitable[bool]], ledger: Ledger, rate: int, seconds: float
) -> Side:
    """Start each step when it is due, whether or not earlier ones have been answered."""
    firsts, retries = LoadResults(), LoadResults()
    in_flight: set[asyncio.Task[None]] = set()

    async def request(due: float) -> None:
        try:
            retry = await step()
        except Exception as error:
            firsts.failed(error)
        else:
            (retries if retry else firsts).latencies.append(time.perf_counter() - due)

    count, start = round(rate * seconds), time.perf_counter()
    for number in range(count):
        due = start + number / rate
        while (early := due - time.perf_counter()) > 0:
            await asyncio.sleep(max(early, 0.001))  # uvloop would spin on less.
        if len(in_flight) >= _MAX_IN_FLIGHT:
            firsts.errors["Backlog"] += 1
            continue
        task = asyncio.create_task(request(due))
        in_flight.add(task)
        task.add_done_callback(in_flight.discard)
    await asyncio.gather(*in_flight)
    return Side(
        count,
        len(retries.latencies),
        ledger.duplicates,
        ledger.wrong_results,
        dict(firsts.errors),
        loadgen.milliseconds(firsts.latencies),
        loadgen.milliseconds(retries.latencies),
    )
