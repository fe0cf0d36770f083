"""The table of receipts, in the application's own PostgreSQL, MySQL or SQLite database.

Each function takes what `receipt=` does: a psycopg connection, a SQLAlchemy session or
connection, or a Django connection. Those that start with `a` take the async ones.
"""

from collections.abc import Callable
from typing import Any

from semel._attempt.doubt import Doubt
from semel._transport.session import BaseClient
from semel._transport.sync_async import BLOCKING, SUSPENDING, finish
from semel._values.keys import Key
from semel.model import Span
from semel.receipts import _erase, _prune
from semel.receipts._database import Database, database_for, dialect_named, sql
from semel.receipts._find import ReceiptFinder

__all__ = ["acreate_table", "aerase", "aprune", "create_table", "erase", "find", "prune", "schema"]

_SCHEMA = {
    "postgresql": ("create_table", "create_index"),
    "mysql": ("create_table",),
    "sqlite": ("create_table", "create_index"),
}


def schema(database: str = "postgresql") -> list[str]:
    """The statements that make the table in "postgresql", "mysql" or "sqlite", for a migration."""
    dialect = dialect_named(database)
    return [sql(dialect, name) for name in _SCHEMA[dialect]]


def create_table(handle: object) -> None:
    """Makes the table if it is missing. Many workers may call it at once."""
    finish(_create_table(database_for(handle, BLOCKING)))


async def acreate_table(handle: object) -> None:
    await _create_table(database_for(handle, SUSPENDING))


def find(
    connect: object,
    *,
    rebuild: Callable[[Doubt], Any] | None = None,
    otherwise: Callable[[Doubt], Any] | None = None,
) -> Callable[[Doubt], Any]:
    """Returns a `find` for `client.reconciler` that settles each key by its receipt.

    `connect` is a function that opens a connection or a session, blocking or async, which is
    closed after use. Or it is `django.db.connection`. `rebuild` gives the response of a route that
    committed and never answered. `otherwise` is asked about a key with no receipt whose work may
    have acted outside the database.
    """
    return ReceiptFinder(connect, rebuild, otherwise)


def prune(
    handle: object, *, namespace: str, older_than: Span, client: BaseClient | None = None
) -> int:
    """Deletes a namespace's old receipts in short transactions, and returns how many.

    It asks Semel, through `client` or one with the default settings. An age under the namespace's
    retention plus its tombstone is refused, and a receipt stays for as long as Semel knows its key.
    """
    return finish(_prune.prune(database_for(handle, BLOCKING), namespace, older_than, client))


async def aprune(
    handle: object, *, namespace: str, older_than: Span, client: BaseClient | None = None
) -> int:
    return await _prune.prune(database_for(handle, SUSPENDING), namespace, older_than, client)


def erase(
    handle: object,
    *,
    namespace: str,
    account: Key | None = None,
    scope: str | None = None,
    key: Key | None = None,
) -> int:
    """Erases the results in one account's receipts, under every operation. Returns how many.

    In place of `account`, give a `scope` as `semel lookup` shows it, and for one receipt its `key`.
    The receipts stay, so their work never runs again.
    """
    return finish(_erase.erase(database_for(handle, BLOCKING), namespace, account, scope, key))


async def aerase(
    handle: object,
    *,
    namespace: str,
    account: Key | None = None,
    scope: str | None = None,
    key: Key | None = None,
) -> int:
    return await _erase.erase(database_for(handle, SUSPENDING), namespace, account, scope, key)


async def _create_table(database: Database) -> None:
    async with database.transaction():
        if not await database.query("table_exists", {}):
            lock = ("lock_schema",) if database.dialect == "postgresql" else ()
            for name in (*lock, *_SCHEMA[database.dialect]):
                await database.query(name, {})
