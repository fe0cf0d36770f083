"""Measures what telemetry and the admin calls cost: python -m tests.ops.measure [ROWS]."""

import logging
import os
import statistics
import sys
import time

import psutil
import psycopg

from semel._transport.endpoint import Endpoint
from semel.v1 import idempotency_pb2 as pb
from semel_server.core import rules
from semel_server.core.commands import Actor, Claim, Finish, Policy
from semel_server.core.record import Result, record_id
from semel_server.engine.decider import write_of
from semel_server.service.survey import REST
from semel_server.telemetry.logs import LogWriter
from semel_server.telemetry.recorder import TelemetryRecorder
from tests.ops.helpers import Api
from tests.support.postgres import Postgres
from tests.support.server import SemelServer

NOW = time.time_ns() // 1000
POLICY = Policy("default", hold=True)
ACTOR = Actor("checkout", "host")
RESULT = Result(body=b"x" * 100)
HELD = 10_000


def claim_of(key):
    return Claim(record_id("default", "", key), POLICY, "", key, ACTOR, "f", "token", 1)


def finished(claim, record):
    return rules.decide(record, Finish(claim.id, POLICY, "", "", ACTOR, "token", RESULT), NOW)[0]


def telemetry():
    claim = claim_of("key")
    record, miss = rules.decide(None, claim, NOW)
    _, hit = rules.decide(finished(claim, record), claim, NOW)
    for name, answer in (("grant", miss), ("replay", hit)):
        costs = []
        for _ in range(9):
            with open(os.devnull, "wb") as sink:
                writer = LogWriter(sink.fileno(), logging.INFO)
                recorder = TelemetryRecorder(["default"], writer)
                started = time.process_time()
                for _ in range(50_000):
                    recorder.decided(claim, answer)
                writer.close()
                costs.append((time.process_time() - started) / 50_000 * 1e6)
                assert not writer.dropped
        print(f"counting and logging a {name}: {statistics.median(costs):.1f} µs of CPU")


def fill(url, rows):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE UNLOGGED TABLE staged (LIKE semel_records)")
        with connection.cursor().copy("COPY staged FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["int8", "int8", "bool", "bytea", "bytea"])
            for number in range(rows):
                claim = claim_of(f"key-{number}")
                record, _ = rules.decide(None, claim, NOW)
                row = write_of(claim.id, 0, finished(claim, record) if number >= HELD else record)
                copy.write_row((1, row.reap_at, row.open, row.id, row.body))
        connection.execute("INSERT INTO semel_records SELECT * FROM staged")
        connection.execute("VACUUM (ANALYZE) semel_records")


def admin(rows):
    with Postgres({"shared_buffers": "512MB", "max_wal_size": "4GB"}) as postgres:
        server = SemelServer(postgres.url())
        with server, Endpoint(server.address).open() as channel:
            fill(postgres.url(), rows)
            api = Api(channel)
            process = psutil.Process(server.pid)
            for name, call in {
                "List, one key across scopes": lambda: api.list(key="key-7"),
                "List, 100 held": lambda: api.list(held=True),
                "List, the oldest 100 held": lambda: api.list(held=True, oldest_first=True),
                "List, 100 completed": lambda: api.list(state=pb.STATE_COMPLETED),
                "List, a full page with no match": lambda: api.list(scope="nobody"),
                "Stats": api.stats,
            }.items():
                times, before = [], sum(process.cpu_times()[:2])
                for _ in range(21):
                    # As a person would call, and so with no rest owed.
                    time.sleep(REST * times[-1] if times else 0)
                    started = time.monotonic()
                    reply = call()
                    times.append(time.monotonic() - started)
                cpu = (sum(process.cpu_times()[:2]) - before) / len(times)
                print(
                    f"{name}: {statistics.median(times) * 1e3:.0f} ms, {cpu * 1e3:.0f} ms of the"
                    f" server's CPU, rows read: {getattr(reply, 'rows_read', '-')}"
                )
            print(f"Stats says {reply.completed:,} completed and {reply.held.count:,} held")


if __name__ == "__main__":
    telemetry()
    admin(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
