"""Connecting to Postgres with safe settings, and describing failures without the password."""

import re

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import TupleRow

from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.timings import Timings
from semel_server.stores import urls

Connection = psycopg.AsyncConnection[TupleRow]

_PER_HOST = ("host", "hostaddr", "port")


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

    async def connect(self, target: str = "read-write") -> Connection:
        """A connection to a primary, whatever the URL allows: a standby's reads are stale."""
        failures = []
        hosts = list(enumerate(self._hosts))
        for host, settings in hosts[self._first :] + hosts[: self._first]:
            try:
                connection = await psycopg.AsyncConnection.connect(
                    make_conninfo("", **settings),
                    target_session_attrs=target,
                    client_encoding="utf8",
                    autocommit=True,
                    prepare_threshold=None,
                )
            except (psycopg.Error, UnicodeError) as error:
                place = settings.get("host") or settings.get("hostaddr") or "localhost"
                failures.append(f"{place}:{settings.get('port') or 5432}: {describe(error)}")
            else:
                self.current = self._first = host
                return connection
        raise StoreError(f"cannot connect to Postgres at {'; or at '.join(failures)}")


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
        "application_name": "semel",
        "connect_timeout": str(int(timings.store_call)),  # libpq would wait 130 s for a host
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
