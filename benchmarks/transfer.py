"""Measures export and import: `python -m benchmarks.transfer [RECORDS...]`.

For each size it pipes `semel export` into `semel import`, from SQLite to Postgres and back, and
checks that the last file has the rows of the first. Times include starting both commands.
"""

import argparse
import asyncio
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.stacks import PLAIN_POSTGRES
from semel_server.core import rules
from semel_server.core.commands import Actor, Claim, Finish, Policy
from semel_server.core.limits import FOREVER, MIB, MILLISECOND, SECOND
from semel_server.core.record import Result, record_id
from semel_server.core.timings import Timings
from semel_server.engine.decider import write_of
from semel_server.stores import store_for
from semel_server.stores.base import Write
from tests.support.postgres import Postgres

RESULT_BYTES = 256
_SEMEL = [sys.executable, "-m", "semel_server"]
_BATCH = 10_000


def finished_row(key: str, now: int) -> Write:
    named = record_id("default", "charge", key), Policy("default"), "charge", key, Actor("a", "b")
    token = os.urandom(16).hex()
    started, _ = rules.decide(None, Claim(*named, f"v1:{os.urandom(32).hex()}", token, SECOND), now)
    finish = Finish(*named, token, Result(body=os.urandom(RESULT_BYTES)))
    finished, _ = rules.decide(started, finish, now)
    assert finished is not None
    return write_of(named[0], 0, finished)


async def fill(url: str, records: int) -> None:
    store = store_for(url, Timings(store_call=60))
    await store.open()
    now, _ = await store.notes()
    for start in range(0, records, _BATCH):
        # Each has its own time, so the index of deadlines is filled out of order, as in real use.
        numbers = range(start, min(start + _BATCH, records))
        rows = [finished_row(f"order-{n:030}", now - n * MILLISECOND) for n in numbers]
        await store.write(sorted(rows, key=lambda row: row.id), now, FOREVER)
    await store.close()


def move(source: str, target: str) -> tuple[float, list[int]]:
    """The seconds that it took, and the most memory that export and import were seen to hold."""
    started = time.monotonic()
    exporter = psutil.Popen([*_SEMEL, "export", "--store", source], stdout=subprocess.PIPE)
    importer = psutil.Popen([*_SEMEL, "import", "--store", target, "-"], stdin=exporter.stdout)
    exporter.stdout.close()
    peaks = [0, 0]
    while importer.poll() is None:
        for position, process in enumerate((exporter, importer)):
            with suppress(psutil.NoSuchProcess):
                peaks[position] = max(peaks[position], process.memory_info().rss)
        time.sleep(0.05)
    if exporter.wait() or importer.wait():
        raise RuntimeError("the move failed")
    return time.monotonic() - started, peaks


def digest(path: Path) -> bytes:
    whole = sha256()
    with closing(sqlite3.connect(path)) as db:
        for row in db.execute("SELECT id, reap_at, open, body FROM semel_records ORDER BY id"):
            whole.update(repr(row).encode())
    return whole.digest()


def measure(records: int) -> None:
    with TemporaryDirectory() as directory, Postgres(PLAIN_POSTGRES) as postgres:
        first, last = Path(directory, "first.db"), Path(directory, "last.db")
        asyncio.run(fill(f"sqlite:///{first}", records))
        for name, source, target in (
            ("SQLite to Postgres", f"sqlite:///{first}", postgres.url()),
            ("Postgres to SQLite", postgres.url(), f"sqlite:///{last}"),
        ):
            seconds, (exporting, importing) = move(source, target)
            print(
                f"{records:,} records, {name}: {records / seconds:,.0f} a second;"
                f" export held {exporting / MIB:.0f} MiB and import {importing / MIB:.0f} MiB",
                flush=True,
            )
        if digest(first) != digest(last):
            raise RuntimeError("the rows changed on the way")
        print(f"{records:,} records came back unchanged.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=int, nargs="*", default=[100_000, 1_000_000])
    for records in parser.parse_args().records:
        measure(records)


if __name__ == "__main__":
    main()
