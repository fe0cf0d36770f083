"""A private Postgres cluster."""

import signal
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, LiteralString, Self
from urllib.parse import urlsplit

import psycopg

from tests.support.daemon import Daemon, run
from tests.support.ports import HOST, free_port
from tests.support.programs import program
from tests.support.waiting import eventually

_DEFAULTS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "max_connections": 300,
    "shared_preload_libraries": "pg_stat_statements",
    # Keeps the segments in the data directory, so that a killed cluster leaves none behind.
    "dynamic_shared_memory_type": "mmap",
}
_ON_A_TIMER = (
    "semel_due(",
    "semel_read_notes(",
    "semel_put_note(",
    "semel_lacking(",
    "semel_marks",
)


def is_on_a_timer(statement: str) -> bool:
    """Whether a server runs this statement by its clock, whatever callers do."""
    return any(name in statement for name in _ON_A_TIMER)


class Postgres(Daemon):
    """Trusts the user `postgres`. Durability settings are Postgres's own defaults."""

    stop_signal = signal.SIGINT
    refuses_root = True

    def __init__(
        self, settings: Mapping[str, object] | None = None, *, primary: "Postgres | None" = None
    ) -> None:
        super().__init__("postgres")
        self.port = free_port()
        self.address = f"{HOST}:{self.port}"
        self.settings = {**_DEFAULTS, **(settings or {})}
        self.data = self.directory / "data"
        self._primary = primary

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://postgres@{self.address}/{database}"

    def create_database(self) -> str:
        """Make an empty database and return its URL."""
        name = f"test_{uuid.uuid4().hex}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url: str) -> None:
        self.sql(f"DROP DATABASE {_database(url)} WITH (FORCE)")

    def sql(
        self, query: LiteralString, params: Sequence[object] | None = None, *, url: str = ""
    ) -> list[tuple[Any, ...]]:
        """Run a statement, in the database of `url` if one is given, and return its rows."""
        target = self.url(_database(url)) if url else self.url()
        with psycopg.connect(target, autocommit=True, connect_timeout=10) as connection:
            cursor = connection.execute(query, params)
            return cursor.fetchall() if cursor.description else []

    def statements(self, url: str) -> dict[str, int]:
        """How often each statement has run in the database of `url`. It does not lag."""
        self.sql("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
        rows = self.sql(
            "SELECT query, sum(calls)::bigint FROM pg_stat_statements"
            " JOIN pg_database ON oid = dbid WHERE datname = %s GROUP BY query",
            [_database(url)],
        )
        return dict(rows)

    def statement_count(self, url: str) -> int:
        return sum(self.statements(url).values())

    def dump(self, url: str) -> Path:
        """Back up the database of `url`, and return the file."""
        file = self.directory / f"{uuid.uuid4().hex}.dump"
        run(_binary("pg_dump"), "-Fc", "-Z0", "--no-sync", "-f", file, self.url(_database(url)))
        return file

    def restore(self, dump: Path, url: str) -> None:
        """Load a backup into the database of `url`, in place of the tables that it has."""
        options = ["--clean", "--if-exists", "--single-transaction"]
        run(_binary("pg_restore"), *options, "-d", self.url(_database(url)), dump)

    def rename_into_place(self, other: str, url: str) -> None:
        """Give the database of `other` the name in `url`. The one that had it is put aside."""
        name, aside = _database(url), f"test_{uuid.uuid4().hex}"
        self.sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        for source, target in ((name, aside), (_database(other), name)):
            ending = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
            self.sql(ending, [source])
            self.sql(f"ALTER DATABASE {source} RENAME TO {target}")

    def crash(self) -> None:
        """Kill every process with no checkpoint. The next start recovers from the WAL."""
        self.kill()

    def standby(self, *, synchronous: bool = True) -> "Postgres":
        """Start a streaming standby, which the caller must close."""
        standby = Postgres(self.settings, primary=self).start()
        if synchronous:
            self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
            self.sql("SELECT pg_reload_conf()")
        streaming = (
            "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming' AND sync_state = %s"
        )
        state = "sync" if synchronous else "async"
        eventually(lambda: self.sql(streaming, [state]), what="the standby to stream")
        return standby

    def catch_up(self) -> None:
        """Wait until this standby has all that its primary has written so far."""
        assert self._primary is not None
        ((written,),) = self._primary.sql("SELECT pg_current_wal_lsn()::text")
        replayed = "SELECT 1 WHERE pg_last_wal_replay_lsn() >= %s::pg_lsn"
        eventually(lambda: self.sql(replayed, [written]), what="the standby to catch up")

    def promote(self) -> None:
        """Make this standby a primary that commits on its own."""
        self.sql("ALTER SYSTEM RESET synchronous_standby_names")
        self.sql("SELECT pg_reload_conf()")
        assert self.sql("SELECT pg_promote()") == [(True,)]

    def start(self, *, wait: bool = True) -> Self:
        if not self.data.exists():
            self._create_data()
        if not self.running:
            # After a crash this names a process id that something else may have by now.
            (self.data / "postmaster.pid").unlink(missing_ok=True)
        return super().start(wait=wait)

    def close(self) -> None:
        if self.running:
            # Unlike SIGKILL, an immediate shutdown frees the System V memory segment.
            self.thaw()
            self.send_signal(signal.SIGQUIT)
            with suppress(subprocess.TimeoutExpired):
                self.wait(10)
        super().close()

    def command(self) -> list[str | Path]:
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        return [_binary("postgres"), "-D", self.data, "-p", str(self.port), *settings]

    def ready(self) -> bool:
        try:
            return bool(self.sql("SELECT 1"))
        except psycopg.OperationalError:
            return False

    def _create_data(self) -> None:
        if self._primary is None:
            tool, arguments = (
                "initdb",
                ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C"],
            )
        else:
            tool, arguments = "pg_basebackup", ["-d", self._primary.url(), "-R", "-c", "fast"]
        command = [_binary(tool), "-D", str(self.data), "--no-sync", *arguments]
        run(*self.as_user, *command, cwd=self.directory)


def _binary(name: str) -> str:
    """Take every tool from the server's own directory, so that their versions agree."""
    return str(Path(program("postgres")).resolve().with_name(name))


def _database(url: str) -> str:
    return urlsplit(url).path.lstrip("/")
