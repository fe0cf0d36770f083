"""Finds one server's peak, offers it five times that, and reports how much useful work is left.

Useful work is a key that was claimed and then completed.
"""

import argparse
import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import psutil
import uvloop

from tests.faults.load import Load
from tests.faults.stream_load import StreamLoad
from tests.support.postgres import Postgres
from tests.support.redis import Redis
from tests.support.server import SemelServer

CONFIG = "[namespaces.loud]\n[namespaces.quiet]\n"
LEAST_SHARE = 0.9
# Keys a second, in lone calls.
QUIET_RATE = 20
# In seconds. Counting starts once the queue has had time to fill.
WARM_UP = 2
FILLING = 12

# Takes the address, the namespace and the operations in a request.
NewLoad = Callable[[str, str, int], Load | StreamLoad]


async def peak(server: SemelServer, new_load: NewLoad, size: int, seconds: float) -> float:
    """The most keys a second that callers get when they wait for their answers."""
    rates = []
    for callers in (32, 256) if size == 1 else (max(1000 // size, 2), max(4000 // size, 4)):
        async with new_load(server.address, "loud", size) as load:
            load.keep_busy(callers)
            await asyncio.sleep(WARM_UP)
            load.completes.clear()
            started = time.monotonic()
            await asyncio.sleep(seconds)
            rates.append(load.completes["OK"] / (time.monotonic() - started))
    return max(rates)


async def measure(
    server: SemelServer, new_load: NewLoad, size: int, factor: float, seconds: float
) -> bool:
    capacity = await peak(server, new_load, size, seconds / 3)
    async with (
        new_load(server.address, "loud", size) as loud,
        new_load(server.address, "quiet", 1) as quiet,
    ):
        offers = [
            asyncio.create_task(loud.offer(capacity * factor)),
            asyncio.create_task(quiet.offer(QUIET_RATE)),
        ]
        await asyncio.sleep(FILLING)
        for counter in (loud.claims, loud.completes, quiet.claims):
            counter.clear()
        process = psutil.Process(server.pid)
        process.cpu_percent()
        started = time.monotonic()
        slowest_probe, memory = await asyncio.to_thread(_watch, server, seconds)
        elapsed, busy = time.monotonic() - started, process.cpu_percent()
        for offer in offers:
            offer.cancel()
    useful, answered = loud.completes["OK"] / elapsed, loud.claims.total() / elapsed
    print(
        f"{size} operations a request\n"
        f"  peak             {capacity:,.0f} keys/s\n"
        f"  Claims answered  {answered:,.0f} a second, {answered / capacity:.1f} times the peak\n"
        f"  useful           {useful:,.0f} keys/s, {useful / capacity:.0%} of the peak\n"
        f"  Claims           {_shares(loud.claims)}\n"
        f"  Completes        {_shares(loud.completes)}\n"
        f"  other namespace  {_shares(quiet.claims)}\n"
        f"  slowest probe    {slowest_probe * 1000:.0f} ms\n"
        f"  server's CPU     {busy:.0f}% of a core\n"
        f"  most memory      {memory / 1e6:.0f} MB",
        flush=True,
    )
    return useful >= LEAST_SHARE * capacity


def _watch(server: SemelServer, seconds: float) -> tuple[float, int]:
    slowest, memory = 0.0, 0
    ends = time.monotonic() + seconds
    while (asked := time.monotonic()) < ends:
        assert server.get("/readyz")[0] == 200
        slowest = max(slowest, time.monotonic() - asked)
        memory = max(memory, psutil.Process(server.pid).memory_info().rss)
        time.sleep(0.5)
    return slowest, memory


def _shares(counts: Counter[str]) -> str:
    return ", ".join(f"{n / counts.total():.1%} {name}" for name, n in (+counts).most_common())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.faults.overload", description=__doc__)
    option = parser.add_argument
    option(
        "--sizes",
        type=int,
        nargs="+",
        default=[500, 100],
        choices=range(1, 501),
        metavar="N",
        help="operations a request, up to 500",
    )
    option("--streams", type=int, default=4, help="0 sends Batches, or unary calls for size 1")
    option("--factor", type=float, default=5, help="how many times the peak to offer")
    option("--seconds", type=float, default=20, help="how long to count under overload")
    arguments = parser.parse_args()
    new_load = partial(StreamLoad, streams=arguments.streams) if arguments.streams else Load
    kept_up = []
    for size in arguments.sizes:
        with (
            Postgres({"shared_preload_libraries": ""}) as postgres,
            Redis() as redis,
            SemelServer(postgres.url(), redis.url, config=CONFIG) as server,
        ):
            measuring = measure(server, new_load, size, arguments.factor, arguments.seconds)
            kept_up.append(uvloop.run(measuring))
    return 0 if all(kept_up) else 1


if __name__ == "__main__":
    sys.exit(main())
