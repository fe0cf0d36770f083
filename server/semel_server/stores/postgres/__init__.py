"""The Postgres store."""

from semel_server.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
