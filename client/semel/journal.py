"""The caller's half of the contract: a key is on disk before the request is first sent."""

import os
import sqlite3
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from semel import MismatchError, SemelError
from semel._values.keys import key_hash
from semel._values.payload import fingerprint_value

__all__ = ["Entry", "JournalError", "KeyJournal"]

_APPLICATION_ID = int.from_bytes(b"Seml")
_FORMAT = 1
_SCHEMA = """CREATE TABLE entries (
    name TEXT PRIMARY KEY, key TEXT NOT NULL, fingerprint TEXT NOT NULL, created_at TEXT NOT NULL
)"""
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
    name: str
    key: str
    created_at: datetime
    resumed: bool
    """The entry already existed, so the request may have been sent."""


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

    def begin(self, name: str, payload: object, *, ignore_fields: Sequence[str] = ()) -> Entry:
        """Return the key for the operation that you call `name`, once it is safely on disk.

        Until `release`, the same name gives the same key, and MismatchError for another payload.
        """
        if not isinstance(name, str) or not name:
            raise ValueError("name must be a string that is not empty, such as 'pay-invoice-1234'")
        fingerprint = fingerprint_value("payload", payload, ignore_fields)
        with self._transaction() as db:
            added = db.execute(
                "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?)",
                (name, str(uuid.uuid4()), fingerprint, datetime.now(UTC).isoformat()),
            ).rowcount
            key, saved, created_at = db.execute(
                "SELECT key, fingerprint, created_at FROM entries WHERE name = ?", (name,)
            ).fetchone()
        if saved != fingerprint:
            raise MismatchError(
                f"{name!r} was begun with another payload, which may have been sent with the key "
                f"whose hash is {key_hash(key)}. Find out what happened to it, and release it, "
                "before you change it."
            )
        return Entry(name, key, datetime.fromisoformat(created_at), resumed=not added)

    def release(self, entry: Entry) -> None:
        """Forget the key. Call it only when nothing will make you send this operation again.

        Releasing twice is harmless, even if the name has a new key by then.
        """
        with self._transaction() as db:
            db.execute("DELETE FROM entries WHERE name = ? AND key = ?", (entry.name, entry.key))

    def pending(self) -> list[Entry]:
        """Return the entries that were begun and not released, oldest first."""
        with self._transaction() as db:
            rows = db.execute("SELECT name, key, created_at FROM entries ORDER BY rowid").fetchall()
        return [Entry(name, key, datetime.fromisoformat(at), True) for name, key, at in rows]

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
