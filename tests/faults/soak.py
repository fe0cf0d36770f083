"""Loads one server for a long time with short retention, and fails if anything keeps growing."""

import argparse
import asyncio
import statistics
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import uvloop

from tests.faults.history import Recorder
from tests.faults.load import Load
from tests.faults.sender import Sender
from tests.faults.workload import NAMESPACES, Workload
from tests.support import janitor
from tests.support.postgres import Postgres
from tests.support.redis import Redis
from tests.support.server import SemelServer

CONFIG = "".join(
    f'[namespaces.{name}]\nretention = "15s"\ntombstone = "15s"\n' for name in [*NAMESPACES, "bulk"]
)
MOST_MEMORY = 250e6
# How much the last third of the run may exceed the middle third.
MOST_GROWTH = 0.1
SAMPLES = 90
# Visits a second by callers that compete, wait, renew, fail and vanish.
MIXED_RATE = 100


class Sample(NamedTuple):
    memory: int
    rows: int
    table_bytes: int


def problems(samples: Sequence[Sample]) -> list[str]:
    """The first third is for filling up. Medians pass over the saw-tooth that vacuuming makes."""
    third = len(samples) // 3
    found = []
    for name, values in zip(Sample._fields, zip(*samples, strict=True), strict=True):
        middle, last = (statistics.median(part) for part in (values[third:-third], values[-third:]))
        if last > middle * (1 + MOST_GROWTH):
            found.append(f"{name} kept growing, from {middle:,.0f} to {last:,.0f}")
    if (memory := max(sample.memory for sample in samples)) > MOST_MEMORY:
        found.append(f"memory reached {memory / 1e6:.0f} MB")
    return found


def _sample(server: SemelServer, postgres: Postgres) -> Sample:
    ((rows, size),) = postgres.sql(
        "SELECT count(*), pg_total_relation_size('semel_records') FROM semel_records"
    )
    return Sample(psutil.Process(server.pid).memory_info().rss, rows, size)


async def soak(server: SemelServer, postgres: Postgres, rate: float, seconds: float) -> list[str]:
    recorder = Recorder(janitor.scratch_directory("soak") / "history.jsonl")
    sender = Sender([server.address], recorder)
    started, stop, samples = time.monotonic(), asyncio.Event(), []
    mixed = Workload(sender, "soak", MIXED_RATE, started, holds=False)
    print(f"{'seconds':>8}{'operations':>12}{'memory MB':>11}{'rows':>10}{'table MB':>10}")
    async with asyncio.TaskGroup() as group:
        group.create_task(mixed.run(stop))
        completed = 0
        for number in range(1, SAMPLES + 1):
            async with Load(server.address, "bulk", 50) as bulk:
                offering = group.create_task(bulk.offer(rate))
                await asyncio.sleep(started + seconds * number / SAMPLES - time.monotonic())
                samples.append(sample := await asyncio.to_thread(_sample, server, postgres))
                # Whatever is in flight is abandoned, with its connections.
                offering.cancel()
            completed += bulk.completes["OK"]
            print(
                f"{time.monotonic() - started:8.0f}{2 * completed + recorder.answered:12,}"
                f"{sample.memory / 1e6:11.1f}{sample.rows:10,}{sample.table_bytes / 1e6:10.1f}",
                flush=True,
            )
        stop.set()
    await sender.close()
    recorder.close()
    found = problems(samples)
    if completed < rate * seconds * 0.8:
        found.append(f"only {completed:,} keys were completed: the load was not carried")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.faults.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=900, help="default: 15 minutes")
    parser.add_argument("--rate", type=float, default=1000, help="new keys a second")
    arguments = parser.parse_args()
    with (
        Postgres() as postgres,
        Redis() as redis,
        SemelServer(postgres.url(), redis.url, config=CONFIG) as server,
    ):
        found = uvloop.run(soak(server, postgres, arguments.rate, arguments.seconds))
    print("\n".join(found) or "Memory and the table levelled off.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
