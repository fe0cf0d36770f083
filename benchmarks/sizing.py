"""Measures the space that keys take: `python -m benchmarks.sizing [RECORDS]`.

It sends Claim and Complete through a real server, and prints the figures of the sizing page.
"""

import argparse
import os
import uuid
from typing import LiteralString

import semel
from benchmarks.fill import filled
from semel.fingerprint import value_fingerprint
from tests.support.postgres import Postgres
from tests.support.redis import Redis
from tests.support.server import SemelServer
from tests.support.waiting import eventually

RESULT_BYTES = 256
BATCH = 100
# Autovacuum visits the table whenever a twentieth of it is dead, but it cannot keep that pace in
# so short a run. So it is off, and VACUUM follows each twentieth of the traffic.
ROUNDS = 20
POSTGRES = {"autovacuum": "off", "checkpoint_timeout": "1h", "max_wal_size": "10GB"}
QUIET = ["--log-level", "warning"]

_FIRST_CALL = "WAL of a first call, pages already changed"
_AFTER_A_CHECKPOINT = "WAL of a first call, just after a checkpoint"
_WHOLE_LIFE = "WAL of a first call and its tombstone"


def first_calls(client: semel.Client, count: int) -> None:
    """Claim and complete new UUID keys, with results that do not compress."""
    for done in range(0, count, BATCH):
        keys = [str(uuid.uuid4()) for _ in range(min(BATCH, count - done))]
        claims, completes = client.batch(), client.batch()
        for key in keys:
            claims.claim(key, scope="charge", fingerprint=value_fingerprint(key))
        for key, claim in zip(keys, claims.send(), strict=True):
            result = semel.Result(body=os.urandom(RESULT_BYTES))
            completes.complete(key, claim.token, result, scope="charge")
        for reply in completes.send():
            if isinstance(reply, Exception):
                raise reply


class Database:
    def __init__(self, postgres: Postgres, url: str = "") -> None:
        self.url = url or postgres.create_database()
        self._postgres = postgres

    def run(self, sql: LiteralString) -> None:
        self._postgres.sql(sql, url=self.url)

    def number(self, sql: LiteralString) -> int:
        return int(self._postgres.sql(sql, url=self.url)[0][0])

    def wal(self) -> int:
        return self.number("SELECT pg_current_wal_insert_lsn() - '0/0'")

    def sizes(self, what: str) -> dict[str, float]:
        rows = self.number("SELECT count(*) FROM semel_records")
        table = self.number("SELECT pg_table_size('semel_records')")
        indexes = self.number("SELECT pg_indexes_size('semel_records')")
        return {f"{what}, table": table / rows, f"{what}, indexes": indexes / rows}


def records(postgres: Postgres, count: int) -> dict[str, float]:
    database = Database(postgres)
    with (
        Redis() as redis,
        SemelServer(database.url, redis.url, flags=QUIET) as server,
        semel.Client(server.address) as client,
    ):
        wal, memory = database.wal(), _memory(redis)
        for _ in range(ROUNDS):
            first_calls(client, count // ROUNDS)
            database.run("VACUUM semel_records")
        sizes = database.sizes("Postgres record")
        sizes[_FIRST_CALL] = (database.wal() - wal) / count
        sizes["Redis copy"] = (_memory(redis) - memory) / _keys(redis)
        sizes[_AFTER_A_CHECKPOINT] = _wal_after_a_checkpoint(database, client)
    return sizes


def large_table(count: int) -> dict[str, float]:
    """In a large table, new keys seldom share a page of any index."""
    with (
        filled(count) as postgres,
        SemelServer(postgres.start().url(), flags=QUIET) as server,
        semel.Client(server.address) as client,
    ):
        wal = _wal_after_a_checkpoint(Database(postgres, postgres.url()), client)
    return {f"{_AFTER_A_CHECKPOINT}, among {count:,} records": wal}


def _wal_after_a_checkpoint(database: Database, client: semel.Client) -> float:
    database.run("CHECKPOINT")
    wal = database.wal()
    first_calls(client, BATCH)
    return (database.wal() - wal) / BATCH


def tombstones(postgres: Postgres, count: int) -> dict[str, float]:
    database = Database(postgres)
    config = '[namespaces.default]\nretention = "1s"'
    unreaped = f"SELECT count(*) FROM semel_records WHERE length(body) > {RESULT_BYTES}"
    with (
        SemelServer(database.url, config=config, flags=QUIET) as server,
        semel.Client(server.address) as client,
    ):
        wal = database.wal()
        for _ in range(ROUNDS):
            first_calls(client, count // ROUNDS)
            eventually(lambda: not database.number(unreaped), 120, what="the reaper")
            database.run("VACUUM semel_records")
    life = {_WHOLE_LIFE: (database.wal() - wal) / count}
    return database.sizes("Postgres tombstone") | life


def redis_store(count: int) -> dict[str, float]:
    with (
        Redis() as redis,
        SemelServer(redis.url, flags=QUIET) as server,
        semel.Client(server.address) as client,
    ):
        memory = _memory(redis)
        first_calls(client, count)
        return {"Record in the Redis store": (_memory(redis) - memory) / count}


def _memory(redis: Redis) -> int:
    return int(redis.client.info("memory")["used_memory"])


def _keys(redis: Redis) -> int:
    return int(redis.client.dbsize())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=int, nargs="?", default=100_000)
    count = max(parser.parse_args().records // ROUNDS, 1) * ROUNDS
    with Postgres(POSTGRES) as postgres:
        sizes = records(postgres, count) | tombstones(postgres, count) | redis_store(count)
    sizes |= large_table(20 * count)
    sizes["WAL of a tombstone"] = sizes.pop(_WHOLE_LIFE) - sizes[_FIRST_CALL]
    print(f"| Of {count:,} keys, each | Bytes |\n|---|---:|")
    for name, size in sorted(sizes.items()):
        print(f"| {name} | {size:,.0f} |")


if __name__ == "__main__":
    main()
