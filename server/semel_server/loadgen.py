"""Makes load and checks what comes back, for `semel bench` and the benchmarks.

It imports only the standard library, because the benchmarks also run it in their peers'
environment.
"""

import asyncio
import itertools
import math
import random
import threading
import time
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from zlib import crc32

MAX_CALLS = 10_000_000
RETRY_WINDOW = 2_000

# Odd, so that multiplying by it scatters key numbers without repeating one.
_SCATTER = 0x9E3779B97F4A7C15F39CC061


def random_result(size: int) -> str:
    """Text whose JSON form, with its quotes, takes `size` bytes."""
    return random.randbytes(size // 2).hex()[: size - 2]


class Ledger:
    """Hands out keys, does the work, and notices a second run or a changed result.

    A share `retries` of the keys repeat one of the last RETRY_WINDOW, finished or not. A key ends
    with its number, so a few bytes for each are enough.
    """

    def __init__(self, result_size: int, retries: float = 0.0) -> None:
        self.retries = retries
        self.runs = 0
        self.duplicates = 0
        self.wrong_results = 0
        self._result_size = result_size
        self._salt = random.SystemRandom().getrandbits(96)
        self._lock = threading.Lock()
        self._ran = bytearray()
        self._checksums = array("q")

    @property
    def keys(self) -> int:
        return len(self._ran)

    def pick(self) -> tuple[str, bool]:
        """The next key, and whether it is a retry."""
        with self._lock:
            number = len(self._ran)
            retry = number > 0 and random.random() < self.retries
            if retry:
                number -= 1 + int(random.random() * min(number, RETRY_WINDOW))
            else:
                self._ran.append(False)
                self._checksums.append(-1)
        return f"{(number * _SCATTER + self._salt) % 2**96:024x}{number:08x}", retry

    def work(self, key: str) -> str:
        """Count a run. Each run has a result of its own."""
        number = int(key[-8:], 16)
        result = random_result(self._result_size)
        with self._lock:
            self.runs += 1
            if self._ran[number]:
                self.duplicates += 1
            else:
                self._ran[number] = True
                self._checksums[number] = crc32(result.encode())
        return result

    def check(self, key: str, result: str) -> None:
        """Compare an answer with the key's first result, or first answer if it ran elsewhere."""
        number = int(key[-8:], 16)
        checksum = crc32(result.encode())
        with self._lock:
            if self._checksums[number] < 0:
                self._checksums[number] = checksum
            elif self._checksums[number] != checksum:
                self.wrong_results += 1


@dataclass
class LoadResults:
    """The latencies of the calls that succeeded, and the others by error."""

    seconds: float = 0.0
    latencies: "array[float]" = field(default_factory=lambda: array("d"))
    errors: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    def failed(self, error: Exception) -> None:
        self.errors[type(error).__name__] += 1
        self.examples.setdefault(type(error).__name__, str(error))


def milliseconds(latencies: Iterable[float]) -> dict[str, float]:
    """The mean and the nearest-rank percentiles. Empty if there are no latencies."""
    ordered = sorted(latencies)
    if not ordered:
        return {}
    ranks = {"p50": 500, "p90": 900, "p99": 990, "p99.9": 999, "max": 1000}
    return {"mean": 1000 * math.fsum(ordered) / len(ordered)} | {
        name: 1000 * ordered[math.ceil(len(ordered) * permille / 1000) - 1]
        for name, permille in ranks.items()
    }


async def drive(
    step: Callable[[], Awaitable[object]], callers: int, seconds: float, limit: int = MAX_CALLS
) -> LoadResults:
    """Have each caller repeat `step` until time is up or `limit` steps have begun."""
    tally, tickets, start = LoadResults(), itertools.count(), time.perf_counter()

    async def caller() -> None:
        for began in _turns(tickets, limit, start + seconds):
            try:
                await step()
            except Exception as error:
                tally.failed(error)
                await asyncio.sleep(0)  # A step that fails at once must not hold the loop.
            else:
                tally.latencies.append(time.perf_counter() - began)

    await asyncio.gather(*(caller() for _ in range(callers)))
    tally.seconds = time.perf_counter() - start
    return tally


def drive_threads(
    step: Callable[[], object], callers: int, seconds: float, limit: int = MAX_CALLS
) -> LoadResults:
    """`drive` for blocking code, with a thread for each caller."""
    tally, tickets, lock = LoadResults(), itertools.count(), threading.Lock()
    starts: list[float] = []
    # Starting a thread is slow once others are busy, so the clock waits for all of them.
    ready = threading.Barrier(callers, lambda: starts.append(time.perf_counter()))

    def caller() -> None:
        ready.wait()
        for began in _turns(tickets, limit, starts[0] + seconds):
            try:
                step()
            except Exception as error:
                with lock:
                    tally.failed(error)
            else:
                tally.latencies.append(time.perf_counter() - began)

    with ThreadPoolExecutor(callers) as pool:
        for future in [pool.submit(caller) for _ in range(callers)]:
            future.result()
    tally.seconds = time.perf_counter() - starts[0]
    return tally


def _turns(tickets: Iterator[int], limit: int, deadline: float) -> Iterator[float]:
    """The start time of each of one caller's steps."""
    while (now := time.perf_counter()) < deadline and next(tickets) < limit:
        yield now
