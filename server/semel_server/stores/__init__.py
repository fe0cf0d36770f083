"""Where records are kept. Only this package imports database drivers."""

import contextlib
import os
import socket
from pathlib import Path

from semel_server.core.errors import ConfigError
from semel_server.core.timings import Timings
from semel_server.stores.base import Store
from semel_server.stores.postgres import PostgresStore
from semel_server.stores.redis.store import RedisStore
from semel_server.stores.sqlite import SqliteStore


def store_for(url: str, timings: Timings) -> Store:
    """The store that a URL names, not yet opened."""
    if url.startswith(("postgresql://", "postgres://")):
        return PostgresStore(url, timings)
    if url.startswith("sqlite:///"):
        if "?" in url or "\0" in url:
            raise ConfigError("store: an SQLite URL takes a path alone, with no parameters or NUL")
        return SqliteStore(url.removeprefix("sqlite:///"), timings)
    if url.startswith("redis"):
        return RedisStore(url, timings)
    raise ConfigError("store: the URL must start with postgresql://, sqlite:/// or redis://")


def sqlite_path(url: str) -> Path | None:
    """The file that a URL names, if it names one."""
    store = store_for(url, Timings()) if url.startswith("sqlite:") else None
    return store.path if isinstance(store, SqliteStore) else None


def address_of(url: str) -> str:
    """The URL, made to mean the same from any directory and, for a file, on any machine."""
    path = sqlite_path(url)
    return url if path is None else f"sqlite://{socket.gethostname()}{path}"


def vantage() -> str:
    """All besides a URL that decides where it leads from here: `localhost` is not one place.

    libpq fills in what a URL leaves out from the user's name and from variables such as PGHOST.
    """
    facts: list[object] = [socket.gethostname(), os.getuid()]
    facts += sorted(item for item in os.environ.items() if item[0].startswith("PG"))
    # Machines and containers can share a name. Linux tells them apart.
    with contextlib.suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text("ascii"))
        facts.append(Path("/proc/self/ns/net").readlink())
    return ascii(facts)
