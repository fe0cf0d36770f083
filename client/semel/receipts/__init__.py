"""The table of receipts, in the application's own PostgreSQL database.

Each function takes what `receipt=` does: a psycopg connection, a SQLAlchemy session or
connection, or a Django connection. Those that start with `a` take the async ones.
"""

from semel._transport import wire
from semel._transport.sync_async import BLOCKING, SUSPENDING, finish
from semel.model import Span
from semel.receipts._database import Database, database_for, sql

__all__ = ["acreate_table", "aprune", "create_table", "prune", "schema"]

_PRUNE_BATCH = 5000


def schema() -> list[str]:
    """The statements that make the table, for a migration tool."""
    return [sql("create_table"), sql("create_index")]


def create_table(handle: object) -> None:
    """Makes the table if it is missing. Many workers may call it at once."""
    finish(_create_table(database_for(handle, BLOCKING)))


async def acreate_table(handle: object) -> None:
    await _create_table(database_for(handle, SUSPENDING))


def prune(handle: object, *, namespace: str, older_than: Span) -> int:
    """Deletes a namespace's old receipts in short transactions, and returns how many.

    `older_than` should exceed the namespace's retention plus its tombstone.
    """
    return finish(_prune(database_for(handle, BLOCKING), namespace, older_than))


async def aprune(handle: object, *, namespace: str, older_than: Span) -> int:
    return await _prune(database_for(handle, SUSPENDING), namespace, older_than)


async def _create_table(database: Database) -> None:
    async with database.transaction():
        if not await database.query("table_exists", {}):
            for name in ("lock_schema", "create_table", "create_index"):
                await database.query(name, {})


async def _prune(database: Database, namespace: str, older_than: Span) -> int:
    parameters = {
        "namespace": namespace or "default",
        "seconds": float(wire.seconds("older_than", older_than)),
        "limit": _PRUNE_BATCH,
    }
    total = 0
    while True:
        async with database.transaction():
            row = await database.query("prune", parameters)
        count: int = row[0] if row else 0
        total += count
        if count < _PRUNE_BATCH:
            return total
