"""Where records are kept. Only this package imports database drivers."""

import socket
from pathlib import Path

from semel_server.core.errors import ConfigError
from semel_server.core.timings import Timings
from semel_server.stores import urls
from semel_server.stores.base import Store
from semel_server.stores.postgres import PostgresStore, connect
from semel_server.stores.postgres.shard import PostgresShard
from semel_server.stores.postgres.shard_pool import SharedPool
from semel_server.stores.redis.store import RedisStore
from semel_server.stores.shards import split_shard_url
from semel_server.stores.sqlite import SqliteStore

# The connections of each database that has shards, by its URL.
SharedPools = dict[str, SharedPool]


def is_postgres(url: str) -> bool:
    return url.startswith(("postgresql://", "postgres://"))


def store_for(url: str, timings: Timings, pools: SharedPools | None = None) -> Store:
    """The store that a URL names, not yet opened. Shards given the same `pools` share them."""
    database, schema = split_shard_url(url)
    if schema:
        if not is_postgres(url):
            raise ConfigError("shards: only a namespace on Postgres can have more than one")
        pools = {} if pools is None else pools
        if database not in pools or not pools[database].shards:
            pools[database] = SharedPool(connect.Hosts(database, timings))
        return PostgresShard(pools[database], schema)
    if is_postgres(url):
        return PostgresStore(connect.Hosts(url, timings))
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
    """Where a URL leads, whatever its password, and from any directory or machine."""
    database, schema = split_shard_url(url)
    if schema:
        return f"{address_of(database)} {schema}"
    if path := sqlite_path(url):
        return f"sqlite://{socket.gethostname()}{path}"
    if url.startswith("postgres"):
        return connect.address_of(url)
    return urls.split(url).place
