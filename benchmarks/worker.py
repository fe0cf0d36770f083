"""The callers' process: `python -m benchmarks.worker SYSTEM DRIVER ADDRESS`.

Each line of input names a method of Worker and its arguments, and gets one line of JSON back.
"""

import asyncio
import importlib
import inspect
import json
import sys
from contextlib import AsyncExitStack
from typing import Any

import uvloop

from benchmarks.drivers import RESULT_BYTES, Driver
from semel_server import loadgen
from semel_server.loadgen import RETRY_WINDOW, Ledger

_PATIENCE = 60
# Callers that make the keys to replay, however few will replay them.
_STOCKERS = 16


class Worker:
    def __init__(self, runner: asyncio.Runner, driver: Driver, ledger: Ledger) -> None:
        self._runner = runner
        self._driver = driver
        self._ledger = ledger

    def warm(self, callers: int, replay: bool, seconds: float) -> None:
        if replay and self._ledger.keys < RETRY_WINDOW:
            self._drive(_STOCKERS, False, _PATIENCE, RETRY_WINDOW - self._ledger.keys)
        # A few calls for every caller, however slow, so that pools have opened their connections.
        self._drive(callers, replay, _PATIENCE, 3 * callers // self._driver.units)
        self._drive(callers, replay, seconds)

    def measure(self, callers: int, replay: bool, seconds: float) -> dict[str, float]:
        units = self._driver.units
        while True:  # On a busy machine, a very short turn can be over before its first call.
            tally = self._drive(callers, replay, seconds, loadgen.MAX_CALLS // units)
            if tally.latencies:
                break
        latency = loadgen.milliseconds(tally.latencies)
        return {
            "calls": len(tally.latencies) * units,
            "rate": tally.rate * units,
            "p50_ms": latency["p50"],
            "p99_ms": latency["p99"],
        }

    def keys(self) -> int:
        return self._ledger.keys

    def verify(self, everyones_keys: int = 0) -> None:
        """Retry some keys, then insist that each key ran once and always got the same result."""
        driver, ledger = self._driver, self._ledger
        if not driver.protected:
            return
        self._drive(1, True, _PATIENCE, max(1, 50 // driver.units))
        keys, runs = ledger.keys, ledger.runs
        if driver.runs:
            keys, runs = everyones_keys, self._runner.run(driver.runs())
        if runs != keys or ledger.duplicates or ledger.wrong_results:
            raise RuntimeError(
                f"{keys} keys led to {runs} runs and {ledger.wrong_results} wrong results"
            )

    def _drive(
        self, callers: int, replay: bool, seconds: float, limit: int = loadgen.MAX_CALLS
    ) -> "loadgen.LoadResults":
        self._ledger.retries = float(replay)
        step = self._driver.step
        if inspect.iscoroutinefunction(step):
            tally = self._runner.run(loadgen.drive(step, callers, seconds, limit))
        else:
            tally = loadgen.drive_threads(step, callers, seconds, limit)
        if tally.errors:
            raise RuntimeError(f"calls failed: {dict(tally.errors)}, such as {tally.examples}")
        return tally


def main(system: str, driver_name: str, address: str) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # A peer's own output must not pass for a reply.
    opener = getattr(importlib.import_module(f"benchmarks.drivers.with_{system}"), driver_name)
    ledger, stack = Ledger(RESULT_BYTES), AsyncExitStack()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        driver: Driver = runner.run(stack.enter_async_context(opener(address, ledger)))
        worker = Worker(runner, driver, ledger)
        try:
            for line in sys.stdin:
                request: list[Any] = json.loads(line)
                reply = getattr(worker, request[0])(*request[1:])
                print(json.dumps(reply), file=replies, flush=True)
        finally:
            runner.run(stack.aclose())


if __name__ == "__main__":
    main(*sys.argv[1:])
