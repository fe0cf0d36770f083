"""Connecting to Postgres with safe settings, and describing failures without the password."""

import re

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import TupleRow

from semel_server.errors import ConfigError, StoreError
from semel_server.stores.base import TIMEOUT

# libpq would wait 130 s for a host, and would accept a standby, which cannot grant.
_DEFAULTS = {
    "application_name": "semel",
    "connect_timeout": str(int(TIMEOUT)),
    "target_session_attrs": "read-write",
}
# With an unescaped "@" or "/" in it, libpq reads part of a password as the host or the database,
# and its errors would then print that part.
_STRAY_AT = re.compile(r"://[^?]*[@/][^?]*@")


def conninfo(url: str) -> str:
    """The URL as a connection string, with Semel's defaults for what it leaves unset."""
    if not _STRAY_AT.search(url):
        try:
            return make_conninfo("", **{**_DEFAULTS, **conninfo_to_dict(url)})
        except psycopg.Error:
            pass  # its message quotes the URL
    raise ConfigError(
        "store: not a valid Postgres URL; check its parameters, and percent-encode any special"
        " characters in the password"
    )


async def connect(info: str) -> psycopg.AsyncConnection[TupleRow]:
    try:
        return await psycopg.AsyncConnection.connect(
            info, autocommit=True, prepare_threshold=None, client_encoding="utf8"
        )
    except psycopg.Error as error:
        settings = conninfo_to_dict(info)
        place = f"{settings.get('host', 'localhost')}:{settings.get('port', 5432)}"
        raise StoreError(f"cannot connect to Postgres at {place}: {describe(error)}") from None


def describe(error: psycopg.Error) -> str:
    """The first line only: later ones can quote a row."""
    return str(error).partition("\n")[0]
