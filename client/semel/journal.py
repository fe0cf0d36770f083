"""A journal that saves a caller's idempotency key on disk before the request is first sent."""

import asyncio
import os
import sqlite3
import threading
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from semel import MismatchError, SemelError, _outbound
from semel._values.fingerprints import Fingerprints
from semel._values.keys import key_hash
from semel._values.payload import identify

__all__ = ["Entry", "JournalError", "KeyJournal", "ReleasedError"]

_APPLICATION_ID = int.from_bytes(b"Seml")
_FORMAT = 1
_SCHEMA = """CREATE TABLE entries (
    name TEXT PRIMARY KEY, key TEXT NOT NULL, fingerprint TEXT NOT NULL, created_at TEXT NOT NULL
)"""
# A separate table, since a client with one fingerprint fills `entries` by column position. The
# trigger also cleans up when such a client releases an entry.
_STRICT_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS strict_fingerprints (
        key TEXT PRIMARY KEY, fingerprint TEXT NOT NULL
    )""",
    """CREATE TRIGGER IF NOT EXISTS release_strict_fingerprint AFTER DELETE ON entries
    BEGIN DELETE FROM strict_fingerprints WHERE key = OLD.key; END""",
)
# The journal cannot know whether an entry that was released by hand had its answer.
_RELEASED_SCHEMA = """CREATE TABLE IF NOT EXISTS released (
    name TEXT, key TEXT NOT NULL, fingerprint TEXT, created_at TEXT NOT NULL,
    PRIMARY KEY (name, fingerprint)
)"""
_READ_RELEASED = "SELECT key, created_at FROM released WHERE name = ? AND fingerprint = ?"
_REMEMBER = "INSERT OR REPLACE INTO released SELECT * FROM entries WHERE name = ? AND key = ?"
_DELETE = "DELETE FROM entries WHERE name = ? AND key = ?"
_READ = """SELECT key, created_at, entries.fingerprint, coalesce(second.fingerprint, '')
FROM entries LEFT JOIN strict_fingerprints AS second USING (key) WHERE name = ?"""
_BUSY_SECONDS = 60

# A child forked in the middle of a transaction would inherit SQLite's belief that the file is
# locked. So connections last for one call, and a fork waits until none is open.
_in_use = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_in_use.acquire, after_in_parent=_in_use.release, after_in_child=_in_use.release
    )


class JournalError(SemelError):
    """The journal's file cannot be used. Do not send the request."""


@dataclass(frozen=True, slots=True)
class Entry:
    """An operation in the journal, with the key that every send of it must carry."""

    name: str
    key: str
    created_at: datetime
    resumed: bool
    """The entry already existed, so the request may have been sent."""


class ReleasedError(SemelError):
    """The operation was begun again after its release. `entry` has the key that it had."""

    entry: Entry


class KeyJournal:
    """Idempotency keys in a SQLite file, which threads and processes on one machine may share."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, so that a later chdir cannot lead to an empty journal and to fresh keys.
        self.path = Path(path).expanduser().absolute()
        with self._transaction(create=True) as db:
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                db.execute(_SCHEMA)
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {_FORMAT}")
            if db.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
                raise JournalError(f"{self.path} is another program's database, not a key journal")
            (found,) = db.execute("PRAGMA user_version").fetchone()
            if found != _FORMAT:
                raise JournalError(f"{self.path} has format {found}, which needs a newer Semel")
            for statement in (*_STRICT_SCHEMA, _RELEASED_SCHEMA):
                db.execute(statement)

    def begin(self, name: str, payload: object, *, ignore_fields: Sequence[str] = ()) -> Entry:
        """Return the key for the operation that you call `name`, once it is safely on disk.

        Until `release`, the same name gives the same key, and MismatchError for another payload.
        After it, the same name and payload raise ReleasedError.
        """
        if not isinstance(name, str) or not name:
            raise ValueError("name must be a string that is not empty, such as 'pay-invoice-1234'")
        fingerprints = identify("payload", payload, ignore_fields)
        with self._transaction() as db:
            added = db.execute(
                "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?)",
                (name, str(uuid.uuid4()), fingerprints.basic, datetime.now(UTC).isoformat()),
            ).rowcount
            key, created_at, *saved = db.execute(_READ, (name,)).fetchone()
            if added:
                _refuse_released(db, name, fingerprints.basic)
                db.execute(
                    "INSERT INTO strict_fingerprints VALUES (?, ?)", (key, fingerprints.strict)
                )
        if not fingerprints.matches(Fingerprints(*saved)):
            raise MismatchError(
                f"{name!r} was begun with another payload, which may have been sent with the key "
                f"whose hash is {key_hash(key)}. Find out what happened to it, and release it, "
                "before you change it."
            )
        return Entry(name, key, datetime.fromisoformat(created_at), resumed=not added)

    def release(self, entry: Entry) -> None:
        """Take a settled operation out of `pending`. Its name and payload never get a second key.

        Releasing twice is harmless, even if the name has a new key by then.
        """
        with self._transaction() as db:
            db.execute(_REMEMBER, (entry.name, entry.key))
            db.execute(_DELETE, (entry.name, entry.key))

    @contextmanager
    def sending(
        self, name: str, payload: object, *, ignore_fields: Sequence[str] = ()
    ) -> Iterator[Entry]:
        """`begin`, for a block that makes one call through `semel.httpx` or `semel.outbound`.

        The call carries the entry's key. The entry is forgotten if the call succeeded and the
        block then ended without an exception.
        """
        _refuse_inside_work()
        entry = self.begin(name, payload, ignore_fields=ignore_fields)
        with _block(entry) as block:
            yield entry
        if block.succeeded:
            self._forget(entry)

    @asynccontextmanager
    async def asending(
        self, name: str, payload: object, *, ignore_fields: Sequence[str] = ()
    ) -> AsyncIterator[Entry]:
        """`sending` for async code. It waits for the disk on a thread."""
        _refuse_inside_work()
        entry = await asyncio.to_thread(self.begin, name, payload, ignore_fields=ignore_fields)
        with _block(entry) as block:
            yield entry
        if block.succeeded:
            await asyncio.to_thread(self._forget, entry)

    def pending(self) -> list[Entry]:
        """Return the entries that were begun and not released, oldest first."""
        with self._transaction() as db:
            rows = db.execute("SELECT name, key, created_at FROM entries ORDER BY rowid").fetchall()
        return [Entry(name, key, datetime.fromisoformat(at), True) for name, key, at in rows]

    def _forget(self, entry: Entry) -> None:
        with self._transaction() as db:
            db.execute(_DELETE, (entry.name, entry.key))

    @contextmanager
    def _transaction(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        uri = f"{self.path.as_uri()}?mode={'rwc' if create else 'rw'}"
        connect = partial(
            sqlite3.connect, uri, timeout=_BUSY_SECONDS, isolation_level=None, uri=True
        )
        try:
            with (
                _in_use,
                closing(connect()) as db,
            ):
                # EXTRA also syncs the directory, without which a power cut can undo a commit.
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("PRAGMA fullfsync = ON")
                db.execute("BEGIN IMMEDIATE")
                yield db
                db.execute("COMMIT")
        except sqlite3.Error as error:
            raise JournalError(f"cannot use the key journal {self.path}: {error}") from error


def _refuse_released(db: sqlite3.Connection, name: str, fingerprint: str) -> None:
    if row := db.execute(_READ_RELEASED, (name, fingerprint)).fetchone():
        key, created_at = row
        error = ReleasedError(
            f"{name!r} was released, and a new key could make it happen twice. If it is not "
            "settled, send it with this error's entry.key. Give a new operation a new name."
        )
        error.entry = Entry(name, key, datetime.fromisoformat(created_at), resumed=True)
        raise error


def _refuse_inside_work() -> None:
    if _outbound.enclosing_work() is not None:
        raise RuntimeError(
            "protected work may run again after the journal has released its key, or on another "
            "machine. Drop sending(): a call made here carries a downstream key by itself"
        )


@contextmanager
def _block(entry: Entry) -> Iterator[_outbound.JournalBlock]:
    block = _outbound.JournalBlock(entry.key)
    outer = _outbound.journal_block.set(block)
    try:
        yield block
    finally:
        block.open = False  # For tasks that were started in the block, and outlive it.
        _outbound.journal_block.reset(outer)
