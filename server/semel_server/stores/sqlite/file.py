"""The file under the SQLite store, which may be deleted or replaced while it is open."""

import contextlib
import fcntl
import os
import sqlite3
import time
from pathlib import Path

from semel_server.core.errors import StoreError
from semel_server.core.timings import Timings
from semel_server.stores import migrations
from semel_server.stores.base import GoneError, Opened, OutageError

_PACKAGE = "semel_server.stores.sqlite"
# fullfsync matters on macOS, whose plain fsync does not reach the disk.
_PRAGMAS = ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON", "secure_delete = ON")
_OPEN_TRIES = 20
_OPEN_PAUSE = 0.05


class DatabaseFile:
    """Keeps `SqliteStore`'s connection on the file that the path names. One thread uses it.

    SQLite itself goes on with a file that has lost its name, where no other process can see it.
    """

    def __init__(self, path: Path, timings: Timings) -> None:
        self._path = path
        self._timings = timings
        self._db: sqlite3.Connection | None = None
        # The database and its two companions, and their inodes when it was opened.
        self._names: list[str] = []
        self._inodes: list[int] = []
        self._directory: int | None = None

    @property
    def incarnation(self) -> str:
        return str(self._inodes[0])

    def open(self) -> Opened:
        """Create the file if there is none, and bring its schema up to date."""
        self._disconnect()
        created = not self._path.exists()
        if created:
            # Only then: closing any descriptor of a file drops this process's locks on it.
            self._path.touch(0o600)  # it holds results and tokens
        alone = self._join_directory()
        # Two processes that switch a new file to WAL together fail without waiting.
        deadline = time.monotonic() + 2 * self._timings.store_call
        while True:
            try:
                self._connect(migrate=True)
                return Opened(created, alone)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
                if time.monotonic() > deadline:
                    raise OutageError(f"store: cannot open {self._path}: {error}") from None
                time.sleep(_OPEN_PAUSE)

    def close(self) -> None:
        self._disconnect()
        if self._directory is not None:
            os.close(self._directory)
            self._directory = None

    def connection(self, *, follow: bool = False) -> sqlite3.Connection:
        """The open connection. Raises StoreError if the file was deleted or replaced.

        With `follow`, it connects to the file that is now at the path instead.
        """
        if self._db is not None and self._current_inodes() == self._inodes:
            return self._db
        self._disconnect()
        if not follow:
            raise StoreError(f"{self._path} was deleted or replaced")
        if not self._path.exists():
            raise GoneError(f"there is no store at {self._path}")
        return self._connect(migrate=False)

    def _connect(self, *, migrate: bool) -> sqlite3.Connection:
        real = self._path.resolve()
        db = sqlite3.connect(
            f"{real.as_uri()}?mode=rw", self._timings.store_call, isolation_level=None, uri=True
        )
        try:
            if not migrate:
                # This fails on a file that is still being copied, before anything is written to it.
                db.execute("SELECT 1 FROM semel_notes")
            _prepare(db)
        except BaseException:
            db.close()
            raise
        self._names = [str(self._path), f"{real}-wal", f"{real}-shm"]
        self._db, self._inodes = db, self._current_inodes()
        return db

    def _disconnect(self) -> None:
        if self._db is None:
            return
        db, self._db = self._db, None
        with contextlib.closing(db):
            inodes = self._current_inodes()
            if inodes[0] == self._inodes[0]:
                return
            # The log belongs to the old file. Left in place, it would be played into the new one.
            with contextlib.suppress(sqlite3.Error):
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            for name, old in zip(self._names[1:], self._inodes[1:], strict=True):
                if _inode(name) == old:
                    Path(name).unlink(missing_ok=True)

    def _current_inodes(self) -> list[int]:
        return [_inode(name) for name in self._names]

    def _join_directory(self) -> bool:
        """Hold a shared lock that outlasts the file. Returns whether nobody else held one."""
        if self._directory is None:
            self._directory = os.open(self._path.parent, os.O_RDONLY)
        alone = _lock(self._directory, fcntl.LOCK_EX)
        # Another server may be asking the same just now. Any other program is not waited for.
        for _ in range(_OPEN_TRIES):
            if _lock(self._directory, fcntl.LOCK_SH):
                break
            time.sleep(_OPEN_PAUSE)
        return alone


def _lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _inode(name: str) -> int:
    try:
        return os.stat(name).st_ino
    except FileNotFoundError:
        return 0


def _prepare(db: sqlite3.Connection) -> None:
    for pragma in _PRAGMAS:
        db.execute(f"PRAGMA {pragma}")
    with db:
        db.execute("BEGIN IMMEDIATE")
        (applied,) = db.execute("PRAGMA user_version").fetchone()
        for number, script in migrations.pending(_PACKAGE, applied):
            _run(db, script)
            if number != migrations.MARKS:  # that one can be run again
                db.execute(f"PRAGMA user_version = {number}")


def _run(db: sqlite3.Connection, script: str) -> None:
    """Run a script's statements. `executescript` would commit first, and so give up the lock."""
    for statement in script.split(";\n"):
        db.execute(statement)
