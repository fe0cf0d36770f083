"""The store interface on one SQLite file, which several processes on a machine may share."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.timings import Timings
from semel_server.stores import migrations
from semel_server.stores.base import PAGE_BYTES, Page, Row, Write

T = TypeVar("T")

_SELECT = "SELECT id, version, CAST(body AS BLOB) FROM semel_records"
_INSERT = "INSERT INTO semel_records VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
_GUARD = "WHERE id = ? AND version = ?"
_REPLACE = f"UPDATE semel_records SET version = ?, reap_at = ?, open = ?, body = ? {_GUARD}"
_DELETE = f"DELETE FROM semel_records {_GUARD}"
# fullfsync matters on macOS, whose plain fsync does not reach the disk.
_PRAGMAS = ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON", "secure_delete = ON")
_OPEN_TRIES = 20


def _system_time() -> int:
    return time.time_ns() // 1000


class SqliteStore:
    """Runs every call on one thread. `clock` gives the store's time in microseconds."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        timings: Timings,
        clock: Callable[[], int] = _system_time,
    ):
        self._timings = timings
        if path in ("", ":memory:"):
            raise ConfigError("store: SQLite needs a file, as in sqlite:///semel.db")
        try:
            self.path = Path(path).expanduser().absolute()
        except RuntimeError:
            raise ConfigError(f"store: cannot find the home directory in {path}") from None
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, "semel-sqlite")
        self._db: sqlite3.Connection

    async def open(self) -> None:
        try:
            await self._call(self._open)
        except (StoreError, OSError) as error:
            raise ConfigError(f"store: cannot open {self.path}: {error}") from None

    def check(self) -> None:
        """Raise StoreError unless the file is a store. It creates and changes nothing."""
        try:
            with closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)) as db:
                db.execute("SELECT 1 FROM semel_records LIMIT 1")
        except sqlite3.Error as error:
            raise StoreError(f"there is no store at {self.path}: {error}") from None

    async def close(self) -> None:
        await self._call(self._db.close)
        self._thread.shutdown()

    async def read(self, ids: Sequence[bytes]) -> Page:
        marks = ",".join("?" * len(ids))
        return await self._select(f"{_SELECT} WHERE id IN ({marks}) ORDER BY id", ids)

    async def write(
        self, writes: Sequence[Write], version: int, deadline: int
    ) -> tuple[int, set[bytes]]:
        def commit() -> tuple[int, set[bytes]]:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                now = self._clock()
                return now, {w.id for w in writes if now > deadline or not self._apply(w, version)}

        return await self._call(commit)

    async def scan(self, after: bytes, before: bytes, limit: int, *, open_only: bool) -> Page:
        source = "INDEXED BY semel_records_open WHERE open AND" if open_only else "WHERE"
        sql = f"{_SELECT} {source} id > ? AND id < ? ORDER BY id LIMIT ?"
        return await self._select(sql, (after, before, limit))

    async def due(self, limit: int) -> Page:
        sql = f"{_SELECT} WHERE reap_at <= ? ORDER BY reap_at LIMIT ?"
        return await self._select(sql, (self._clock(), limit))

    async def notes(self) -> tuple[int, dict[str, str]]:
        sql = "SELECT name, value FROM semel_notes"
        return await self._call(lambda: (self._clock(), dict(self._db.execute(sql))))

    async def put_note(self, name: str, value: str, expected: str | None) -> bool:
        params: tuple[str, ...]
        if expected is None:
            sql = "INSERT INTO semel_notes VALUES (?, ?) ON CONFLICT DO NOTHING"
            params = (name, value)
        else:
            sql = "UPDATE semel_notes SET value = ? WHERE name = ? AND value = ?"
            params = (value, name, expected)
        return await self._call(lambda: self._db.execute(sql, params).rowcount == 1)

    async def _call(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            raise StoreError(f"SQLite: {error}") from None

    async def _select(self, sql: str, params: Sequence[bytes | int]) -> Page:
        return await self._call(lambda: _page(self._clock(), self._db.execute(sql, params)))

    def _apply(self, write: Write, version: int) -> bool:
        row = (version, write.reap_at, write.open, write.body)
        if not write.expected:
            cursor = self._db.execute(_INSERT, (write.id, *row))
        elif write.body is None:
            cursor = self._db.execute(_DELETE, (write.id, write.expected))
        else:
            cursor = self._db.execute(_REPLACE, (*row, write.id, write.expected))
        return cursor.rowcount == 1

    def _open(self) -> None:
        self.path.touch(0o600)  # it holds results and tokens
        self._db = sqlite3.connect(
            self.path, timeout=self._timings.store_call, isolation_level=None
        )
        # Two processes that switch a new file to WAL together fail without waiting.
        for tries_left in reversed(range(_OPEN_TRIES)):
            try:
                return self._migrate()
            except sqlite3.OperationalError as error:
                if not tries_left or error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
                time.sleep(0.05)

    def _migrate(self) -> None:
        for pragma in _PRAGMAS:
            self._db.execute(f"PRAGMA {pragma}")
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            (applied,) = self._db.execute("PRAGMA user_version").fetchone()
            for number, script in migrations.pending("semel_server.stores.sqlite", applied):
                # Not executescript, which would commit first and so give up the lock.
                for statement in script.split(";\n"):
                    self._db.execute(statement)
                self._db.execute(f"PRAGMA user_version = {number}")


def _page(now: int, found: Iterable[tuple[bytes, int, bytes]]) -> Page:
    rows: dict[bytes, Row] = {}
    size = 0
    for record_id, version, body in found:
        rows[record_id] = Row(version, body)
        size += len(body)
        if size > PAGE_BYTES:
            break
    return Page(now, rows, size > PAGE_BYTES)
