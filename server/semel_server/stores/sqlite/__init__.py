"""The embedded store."""

from semel_server.stores.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
