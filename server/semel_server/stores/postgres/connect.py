"""Connecting to Postgres with safe settings, and describing failures without the password."""

import asyncio
import os
import re

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq.abc import PGconn, PGresult
from psycopg.rows import TupleRow

from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.timings import Timings
from semel_server.stores import urls

_DESCRIBE_BACKEND = b"SELECT current_setting('transaction_read_only'), pg_backend_pid()"
_PER_HOST = ("host", "hostaddr", "port")
# The settings that choose a store, and the variables from which libpq fills them in.
_CHOOSING = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "port": "PGPORT",
    "dbname": "PGDATABASE",
    "user": "PGUSER",
    "options": "PGOPTIONS",
    "service": "PGSERVICE",
}


class Connection(psycopg.AsyncConnection[TupleRow]):
    direct = False
    """No pooler stands in between, so what one statement prepares is there for the next."""


class Hosts:
    """The servers that a URL names. `current` is the position of the last one that accepted."""

    def __init__(self, url: str, timings: Timings) -> None:
        self.timings = timings
        try:
            self._hosts = _settings_by_host(url, timings)
        except (psycopg.Error, ValueError):
            # Their messages quote the URL.
            raise ConfigError(
                "store: not a valid Postgres URL; check its ports and parameters, and"
                " percent-encode any special characters in the password"
            ) from None
        self.current = self._first = 0

    def __len__(self) -> int:
        return len(self._hosts)

    def pass_over(self, host: int) -> None:
        """Try a host that has failed after the others, so that a frozen one delays nobody."""
        self._first = (host + 1) % len(self._hosts)

    async def connect(self, *, standby_too: bool = False) -> Connection:
        """A connection to a primary, whatever the URL allows: a standby's reads are stale."""
        failures = []
        hosts = list(enumerate(self._hosts))
        for host, settings in hosts[self._first :] + hosts[: self._first]:
            try:
                connection = await _connect(settings, standby_too, self.timings.store_call)
            except (psycopg.Error, UnicodeError) as error:
                place = settings.get("host") or settings.get("hostaddr") or "localhost"
                failures.append(f"{place}:{settings.get('port') or 5432}: {describe(error)}")
            else:
                self.current = self._first = host
                return connection
        raise StoreError(f"cannot connect to Postgres at {'; or at '.join(failures)}")


async def _connect(settings: dict[str, str], standby_too: bool, seconds: float) -> Connection:
    # libpq's own test for a primary trusts a value sent at login, which PgBouncer caches.
    connection = await Connection.connect(
        make_conninfo("", **settings),
        target_session_attrs="any",
        client_encoding="utf8",
        autocommit=True,
        prepare_threshold=None,
    )
    try:
        backend = await ask(connection.pgconn, _DESCRIBE_BACKEND, seconds)
        if backend.get_value(0, 0) == b"on" and not standby_too:
            raise psycopg.OperationalError("it is a standby, or read-only")
    except BaseException:
        connection.pgconn.finish()
        raise
    # A pooler makes up the process id that it gives at login.
    connection.direct = int(backend.get_value(0, 1) or 0) == connection.pgconn.backend_pid
    return connection


async def ask(pgconn: PGconn, sql: bytes, seconds: float) -> PGresult:
    """Runs a query within a time limit. A cursor would go on waiting for a frozen server."""
    loop, socket, readable = asyncio.get_running_loop(), pgconn.socket, asyncio.Event()
    pgconn.send_query(sql)
    loop.add_reader(socket, readable.set)
    results = []
    try:
        async with asyncio.timeout(seconds):
            while True:
                if pgconn.is_busy():
                    await readable.wait()
                    readable.clear()
                    pgconn.consume_input()
                elif (result := pgconn.get_result()) is not None:
                    results.append(result)
                else:
                    break
    except TimeoutError:
        raise psycopg.OperationalError(f"no answer in {seconds:g} s") from None
    finally:
        loop.remove_reader(socket)
    if not results[-1].ntuples:
        raise psycopg.OperationalError(results[-1].get_error_message())
    return results[-1]


def address_of(url: str) -> str:
    """The settings that choose the database and its schema. The URL must be a valid one."""
    hosts = [
        [settings.get(name) or os.environ.get(variable, "") for name, variable in _CHOOSING.items()]
        for settings in _settings_by_host(url, Timings())
    ]
    return ascii(sorted(hosts))


def describe(error: Exception) -> str:
    """The first line only: later ones can quote a row."""
    return str(error).partition("\n")[0]


def _settings_by_host(url: str, timings: Timings) -> list[dict[str, str]]:
    # libpq ends a login at its first "@" or "/", and would print the rest as a host or a database.
    parts = urls.split(url)
    hosts, _, database = parts.place.partition("/")
    given = conninfo_to_dict(f"postgresql://{hosts.replace(' ', '')}/{database}?{parts.query}")
    login = {"user": parts.user, "password": parts.password}
    settings = {
        "fallback_application_name": "semel",
        # libpq would wait 130 s for a host.
        "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT") or str(int(timings.store_call)),
        **{name: value for name, value in login.items() if value},
        **{name: str(value) for name, value in given.items()},
    }
    if "\0" in "".join(settings.values()) or not re.fullmatch(r"[0-9,]*", settings.get("port", "")):
        raise ValueError
    lists = {name: settings[name].split(",") for name in _PER_HOST if name in settings}
    if len(lists.get("port", ())) == 1:
        del lists["port"]  # one port serves every host
    rows = zip(*lists.values(), strict=True)
    return [settings | dict(zip(lists, row, strict=True)) for row in rows] or [settings]
