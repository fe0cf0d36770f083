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
from semel_server.stores.base import (
    INCARNATION,
    PAGE_BYTES,
    STANDING,
    Mark,
    Opened,
    Page,
    Proof,
    ProofError,
    Row,
    Write,
)
from semel_server.stores.sieve import Found, Sieve
from semel_server.stores.sqlite.file import DatabaseFile
from semel_server.stores.sqlite.search import SqliteSearch

T = TypeVar("T")

_SELECT = "SELECT id, version, CAST(body AS BLOB) FROM semel_records"
_INSERT = "INSERT INTO semel_records VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
_GUARD = "WHERE id = ? AND version = ?"
_REPLACE = f"UPDATE semel_records SET version = ?, reap_at = ?, open = ?, body = ? {_GUARD}"
_DELETE = f"DELETE FROM semel_records {_GUARD}"
_NOTES = "SELECT name, value FROM semel_notes"
_NOTE = "SELECT value FROM semel_notes WHERE name = ?"
_HOLDS = "SELECT 1 FROM semel_marks WHERE writer = ? AND sequence >= ?"
_MARK = "REPLACE INTO semel_marks VALUES (?, ?, ?)"


def _system_time() -> int:
    return time.time_ns() // 1000


class SqliteStore:
    """A store in one SQLite file. Every call but a search runs on one thread.

    `clock` gives the store's time in microseconds.
    """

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
        self._expected = ""
        self._file = DatabaseFile(self.path, timings)
        self._search = SqliteSearch(self.path)

    async def open(self) -> Opened:
        try:
            return await self._on_thread(self._file.open)
        except StoreError as error:
            raise ConfigError(f"store: cannot open {self.path}: {error}") from None

    def check(self) -> None:
        """Raise StoreError unless the file is a store. It creates and changes nothing."""
        try:
            with closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)) as db:
                db.execute("SELECT 1 FROM semel_records LIMIT 1")
        except sqlite3.Error as error:
            raise StoreError(f"there is no store at {self.path}: {error}") from None

    async def close(self) -> None:
        await self._on_thread(self._file.close)
        self._thread.shutdown()

    def expect(self, incarnation: str) -> None:
        self._expected = incarnation

    async def read(self, ids: Sequence[bytes]) -> Page:
        slots = ",".join("?" * len(ids))
        sql = f"{_SELECT} WHERE id IN ({slots}) ORDER BY id"

        def read(db: sqlite3.Connection) -> Page:
            if self._expected not in ("", self._file.incarnation):
                raise ProofError
            return _page(self._clock(), db.execute(sql, ids))

        return await self._call(read)

    async def write(
        self, writes: Sequence[Write], version: int, deadline: int, proof: Proof | None = None
    ) -> tuple[int, set[bytes]]:
        def commit(db: sqlite3.Connection) -> tuple[int, set[bytes]]:
            with db:
                db.execute("BEGIN IMMEDIATE")
                if proof is not None:
                    _prove(db, self._file.incarnation, proof)
                now = self._clock()
                lost = {w.id for w in writes if now > deadline or not _apply(db, w, version)}
                if proof is not None and (len(lost) < len(writes) or not writes):
                    db.execute(_MARK, proof.mark)
            # Again, because a commit to a file that has just lost its name is worth nothing.
            self._file.connection()
            return now, lost

        return await self._call(commit)

    async def mark(self, proof: Proof) -> None:
        await self.write([], 0, 0, proof)

    async def lacking(self, marks: Sequence[Mark]) -> list[Mark]:
        return await self._call(lambda db: _lacking(db, marks))

    async def latest_marks(self, before: int, limit: int) -> list[Mark]:
        sql = "SELECT * FROM semel_marks WHERE at > 0 AND at < ? ORDER BY at DESC LIMIT ?"
        return await self._call(lambda db: [Mark(*row) for row in db.execute(sql, (before, limit))])

    async def forget_marks(self, below: int) -> None:
        sql = "DELETE FROM semel_marks WHERE writer < ?"
        await self._call(lambda db: db.execute(sql, (below,)).rowcount)

    async def scan(self, after: bytes, before: bytes, limit: int, *, open_only: bool) -> Page:
        source = "INDEXED BY semel_records_open WHERE open AND" if open_only else "WHERE"
        sql = f"{_SELECT} {source} id > ? AND id < ? ORDER BY id LIMIT ?"
        return await self._select(sql, (after, before, limit))

    async def search(self, after: bytes, before: bytes, limit: int, sieve: Sieve) -> Found:
        return await self._search.search(after, before, limit, sieve)

    async def due(self, limit: int) -> Page:
        sql = f"{_SELECT} WHERE reap_at <= ? ORDER BY reap_at LIMIT ?"
        return await self._select(sql, (self._clock(), limit))

    async def notes(self) -> tuple[int, dict[str, str]]:
        """Read the time and the notes.

        The server's heartbeat calls this, so it alone follows the path to another file.
        """

        def read() -> tuple[int, dict[str, str]]:
            found = self._file.connection(follow=True).execute(_NOTES)
            return self._clock(), dict(found) | {INCARNATION: self._file.incarnation}

        return await self._on_thread(read)

    async def put_note(self, name: str, value: str, expected: str | None) -> bool:
        params: tuple[str, ...]
        if expected is None:
            sql = "INSERT INTO semel_notes VALUES (?, ?) ON CONFLICT DO NOTHING"
            params = (name, value)
        else:
            sql = "UPDATE semel_notes SET value = ? WHERE name = ? AND value = ?"
            params = (value, name, expected)
        return await self._call(lambda db: db.execute(sql, params).rowcount == 1)

    async def _call(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await self._on_thread(lambda: work(self._file.connection()))

    async def _on_thread(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"SQLite: {error}") from None

    async def _select(self, sql: str, params: Sequence[bytes | int]) -> Page:
        return await self._call(lambda db: _page(self._clock(), db.execute(sql, params)))


def _prove(db: sqlite3.Connection, incarnation: str, proof: Proof) -> None:
    (standing,) = db.execute(_NOTE, (STANDING,)).fetchone() or ("",)
    if (incarnation, standing) != (proof.incarnation, proof.standing) or _lacking(db, proof.held):
        raise ProofError


def _lacking(db: sqlite3.Connection, marks: Sequence[Mark]) -> list[Mark]:
    return [mark for mark in marks if not db.execute(_HOLDS, mark[:2]).fetchone()]


def _apply(db: sqlite3.Connection, write: Write, version: int) -> bool:
    row = (version, write.reap_at, write.open, write.body)
    if not write.expected:
        cursor = db.execute(_INSERT, (write.id, *row))
    elif write.body is None:
        cursor = db.execute(_DELETE, (write.id, write.expected))
    else:
        cursor = db.execute(_REPLACE, (*row, write.id, write.expected))
    return cursor.rowcount == 1


def _page(now: int, found: Iterable[tuple[bytes, int, bytes]]) -> Page:
    rows: dict[bytes, Row] = {}
    size = 0
    for record_id, version, body in found:
        rows[record_id] = Row(version, body)
        size += len(body)
        if size > PAGE_BYTES:
            break
    return Page(now, rows, size > PAGE_BYTES)
