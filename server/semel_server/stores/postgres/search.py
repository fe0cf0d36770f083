"""Searches Postgres with a sieve, on a connection of its own so that no caller waits behind it."""

from functools import partial
from typing import Any

import psycopg

from semel_server.core.errors import StoreError
from semel_server.core.limits import SCOPE_CHARACTERS
from semel_server.stores import sieve as sieves
from semel_server.stores import sweeps
from semel_server.stores.postgres.connect import Connection, Hosts, describe
from semel_server.stores.postgres.schema import cut_off_after
from semel_server.stores.sieve import ARRAY, ARRAY_AT, SEAL_BYTES, TAG, Found, Sieve, found

# For one transaction only, so that they work behind a pooler. The first has Citus send the rest on
# to the worker.
_SETTINGS = """
    SET LOCAL citus.propagate_set_commands = 'local';
    SET LOCAL statement_timeout = {time};
    SET LOCAL idle_in_transaction_session_timeout = {time};
    SET LOCAL lock_timeout = '1s';
    SET LOCAL jit = off;
    SET LOCAL enable_indexscan = {walk};
    SET LOCAL enable_seqscan = {sweep};
    SET LOCAL enable_bitmapscan = {sweep}"""
_IDS = "SELECT id FROM {} WHERE id > %(after)s AND id < %(before)s"
# Postgres neither compresses nor moves a shorter body, so that looking into it costs nothing.
_INLINE_BYTES = 1900


class PostgresSearch:
    def __init__(self, hosts: Hosts, table: str = "semel_records") -> None:
        self._hosts = hosts
        self._select = _IDS.format(table)
        self._sweeps = sweeps.Sweeps()

    async def search(self, after: bytes, before: bytes, limit: int, sieve: Sieve) -> Found:
        try:
            connection = await self._hosts.connect()
            seconds = 2 * sweeps.SWEEP_SECONDS + self._hosts.timings.store_call
            with cut_off_after(connection, seconds, StoreError):
                async with connection:
                    await connection.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED)
                    walked = await _walk(connection, self._select, after, before, limit, sieve)
                    sweep = partial(_sweep, connection, self._select, after, before, limit, sieve)
                    return await self._sweeps.finish(walked, limit, sweep)
        except psycopg.Error as error:
            raise StoreError(f"Postgres: {describe(error)}") from None


async def _walk(
    db: Connection, select: str, after: bytes, before: bytes, limit: int, sieve: Sieve
) -> Found:
    async with db.transaction():
        await _configure(db, walk=True)
        bounds = {"after": after, "before": before, "skip": sieves.ROWS_PER_SEARCH - 1}
        sql = f"{select} ORDER BY id OFFSET %(skip)s LIMIT 1"
        row = await (await db.execute(sql.encode(), bounds)).fetchone()
        edge = row[0] if row else None
        ids = await _passing(db, select, after, edge + b"\0" if edge else before, limit, sieve)
    return found(ids, limit, edge)


async def _sweep(
    db: Connection, select: str, after: bytes, before: bytes, limit: int, sieve: Sieve
) -> Found | None:
    try:
        async with db.transaction():
            await _configure(db, walk=False)
            return found(await _passing(db, select, after, before, limit, sieve), limit, None)
    except psycopg.errors.QueryCanceled:
        return None


async def _configure(db: Connection, *, walk: bool) -> None:
    time = round(sweeps.SWEEP_SECONDS * 1000)
    await db.execute(_SETTINGS.format(time=time, walk=walk, sweep=not walk).encode())


async def _passing(
    db: Connection, select: str, after: bytes, before: bytes, limit: int, sieve: Sieve
) -> list[bytes]:
    values: dict[str, Any] = {"after": after, "before": before, "limit": limit}
    values |= {"seals": list(sieve.seals), "tags": list(sieve.tags)}
    values |= {f"ending{n}": ending for n, ending in enumerate(sieve.endings)}
    values["tails"] = list({ending[-_tail_bytes(sieve) :] for ending in sieve.endings})
    start = f"substring(body FOR {sieve.scope_at + 3 + 4 * SCOPE_CHARACTERS})"
    sql = (
        f"{select} AND CASE WHEN octet_length(body) < {_INLINE_BYTES} THEN {_rule('body', sieve)}"
        f" ELSE {_rule(start, sieve)} END ORDER BY id LIMIT %(limit)s"
    )
    return [record_id for (record_id,) in await (await db.execute(sql.encode(), values)).fetchall()]


def _tail_bytes(sieve: Sieve) -> int:
    return min(map(len, sieve.endings))


def _rule(body: str, sieve: Sieve) -> str:
    """`Sieve.passes` in SQL. Only numbers are put into its text."""
    at = sieve.scope_at
    header, first, second = (f"get_byte({body}, {at + n})" for n in range(3))

    def ends_at(end: str) -> str:
        def last(size: int) -> str:
            return f"substring({body} FROM {end} + {1 - size} FOR {size})"

        tests = [f"{last(len(it))} = %(ending{n})s" for n, it in enumerate(sieve.endings)]
        # Cutting a substring is what costs most, and one is enough to rule out nearly every row.
        return f"{last(_tail_bytes(sieve))} = ANY (%(tails)s::bytea[]) AND ({' OR '.join(tests)})"

    return f"""CASE
        WHEN octet_length({body}) < {at + 3} THEN true
        WHEN get_byte({body}, 0) <> 1 OR get_byte({body}, {ARRAY_AT}) <> {ARRAY} THEN
            substring({body} FOR {SEAL_BYTES}) <> ALL (%(seals)s::bytea[])
            OR substring({body} FROM {TAG.start + 1} FOR 2) = ANY (%(tags)s::bytea[])
        WHEN {header} >> 5 = 5 THEN {ends_at(f"{header} + {at + 1 - 0xA0}")}
        WHEN {header} = {0xD9} THEN {ends_at(f"{first} + {at + 2}")}
        WHEN {header} = {0xDA} THEN {ends_at(f"{first} * 256 + {second} + {at + 3}")}
        ELSE true END"""
