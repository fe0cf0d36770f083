"""Stores that can go back. Each has a `url`, and a `save` that gives a way back to that moment."""

import shutil
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Protocol

from semel_server.trust import losses
from semel_server.trust.marks import CommitMarks
from tests.support.postgres import Postgres
from tests.support.redis import Redis

GoBack = Callable[[], None]


class Fallible(Protocol):
    url: str

    def save(self) -> GoBack: ...


class StaleStandby:
    """The primary crashes, and a standby that had stopped following is promoted."""

    def __init__(self, stack: ExitStack) -> None:
        self._primary = stack.enter_context(Postgres({"fsync": "off"}))
        self._standby = self._primary.standby(synchronous=False)
        stack.callback(self._standby.close)
        hosts = f"{self._primary.address},{self._standby.address}"
        self.url = f"postgresql://postgres@{hosts}/postgres"

    def save(self) -> GoBack:
        self._standby.catch_up()
        self._standby.stop()
        return self._go_back

    def _go_back(self) -> None:
        self._primary.crash()
        self._standby.start().promote()


class RestoredDump:
    """A dump is loaded over the live tables, and no connection breaks."""

    def __init__(self, postgres: Postgres) -> None:
        self._postgres = postgres
        self.url = postgres.create_database()

    def save(self) -> GoBack:
        dump = self._postgres.dump(self.url)
        return lambda: self._postgres.restore(dump, self.url)


class RenamedDump(RestoredDump):
    """A dump is loaded into another database, which then takes the name."""

    def save(self) -> GoBack:
        other = self._postgres.create_database()
        self._postgres.restore(self._postgres.dump(self.url), other)
        return lambda: self._postgres.rename_into_place(other, self.url)


class RedisSnapshot:
    """The Redis store is killed, and starts from its last snapshot."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self.url = redis.url

    def save(self) -> GoBack:
        self._redis.client.save()
        return self._go_back

    def _go_back(self) -> None:
        self._redis.kill()
        self._redis.start()


class SqliteBackup:
    """`mv backup semel.db`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.url = f"sqlite:///{path}"

    def save(self) -> GoBack:
        backup = self._path.with_name("backup")
        with closing(sqlite3.connect(self._path)) as db, closing(sqlite3.connect(backup)) as copy:
            db.backup(copy)

        def go_back() -> None:
            shutil.move(backup, self._path)

        return go_back


def no_check_for_lost_writes(patch: Callable[..., None] = setattr) -> None:
    """A mutant: servers in this process keep no evidence, and trust whatever store they find."""
    patch(losses, "find_missing", lambda *_: (None, ()))
    patch(CommitMarks, "held", property(lambda _: []))
