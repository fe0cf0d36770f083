"""Searches an SQLite file with a sieve, on a connection and a thread that no caller waits for."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from semel_server.core.errors import StoreError
from semel_server.stores import sieve as sieves
from semel_server.stores import sweeps
from semel_server.stores.sieve import ARRAY, ARRAY_AT, SEAL_BYTES, TAG, Found, Sieve, found

T = TypeVar("T")

_IDS = "SELECT id FROM semel_records {} WHERE id > ? AND id < ?"
_EDGE = f"{_IDS.format('')} ORDER BY id LIMIT 1 OFFSET ?"
# How many of SQLite's instructions pass between looks at the clock.
_STEPS = 200_000


class SqliteSearch:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._sweeps = sweeps.Sweeps()

    async def search(self, after: bytes, before: bytes, limit: int, sieve: Sieve) -> Found:
        walked = await self._read(partial(_walk, after, before, limit, sieve))
        sweep = partial(_sweep, after, before, limit, sieve)
        return await self._sweeps.finish(walked, limit, lambda: self._read(sweep))

    async def _read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def run() -> T:
            with closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True)) as db:
                return work(db)

        try:
            return await asyncio.to_thread(run)
        except sqlite3.Error as error:
            raise StoreError(f"SQLite: {error}") from None


def _walk(after: bytes, before: bytes, limit: int, sieve: Sieve, db: sqlite3.Connection) -> Found:
    (edge,) = db.execute(_EDGE, (after, before, sieves.ROWS_PER_SEARCH - 1)).fetchone() or (None,)
    sql = f"{_IDS.format('')} AND {_rule(sieve)} ORDER BY id LIMIT ?"
    rows = db.execute(sql, (after, edge + b"\0" if edge else before, limit))
    return found((record_id for (record_id,) in rows), limit, edge)


def _sweep(
    after: bytes, before: bytes, limit: int, sieve: Sieve, db: sqlite3.Connection
) -> Found | None:
    deadline = time.monotonic() + sweeps.SWEEP_SECONDS
    db.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS)
    sql = f"{_IDS.format('NOT INDEXED')} AND {_rule(sieve)} ORDER BY id LIMIT ?"
    try:
        return found((it for (it,) in db.execute(sql, (after, before, limit))), limit, None)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_INTERRUPT:
            raise
        return None


def _rule(sieve: Sieve) -> str:
    """`Sieve.passes` in SQL. Only numbers and hex digits are put into its text."""
    at = sieve.scope_at
    header = f"substr(body, {at + 1}, 1)"
    # SQLite has no function for a byte's value, so the byte is looked up among them all.
    first, second = (
        f"(instr({_blob(bytes(range(256)))}, substr(body, {at + n}, 1)) - 1)" for n in (2, 3)
    )
    short = f"instr({_blob(bytes(range(0xA0, 0xC0)))}, {header})"

    def ends_at(end: str) -> str:
        return " OR ".join(
            f"substr(body, {end} + {1 - len(it)}, {len(it)}) = {_blob(it)}" for it in sieve.endings
        )

    return f"""CASE
        WHEN length(body) < {at + 3} THEN 1
        WHEN substr(body, 1, 1) <> x'01' OR substr(body, {ARRAY_AT + 1}, 1) <> x'{ARRAY:x}' THEN
            substr(body, 1, {SEAL_BYTES}) NOT IN ({", ".join(map(_blob, sieve.seals))})
            OR substr(body, {TAG.start + 1}, 2) IN ({", ".join(map(_blob, sieve.tags))})
        WHEN {header} BETWEEN x'a0' AND x'bf' THEN {ends_at(f"{short} + {at}")}
        WHEN {header} = x'd9' THEN {ends_at(f"{first} + {at + 2}")}
        WHEN {header} = x'da' THEN {ends_at(f"{first} * 256 + {second} + {at + 3}")}
        ELSE 1 END"""


def _blob(value: bytes) -> str:
    return f"x'{value.hex()}'"
