"""Where records are kept. Only this package imports database drivers."""

from semel_server.errors import ConfigError
from semel_server.stores.base import Store
from semel_server.stores.postgres import PostgresStore
from semel_server.stores.redis.store import RedisStore
from semel_server.stores.sqlite import SqliteStore


def store_for(url: str) -> Store:
    """The store that a URL names, not yet opened."""
    if url.startswith(("postgresql://", "postgres://")):
        return PostgresStore(url)
    if url.startswith("sqlite:///"):
        if "?" in url or "\0" in url:
            raise ConfigError("store: an SQLite URL takes a path alone, with no parameters or NUL")
        return SqliteStore(url.removeprefix("sqlite:///"))
    if url.startswith("redis"):
        return RedisStore(url)
    raise ConfigError("store: the URL must start with postgresql://, sqlite:/// or redis://")
