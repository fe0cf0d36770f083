"""Receipts on a psycopg 3 connection."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from semel._attempt.commits.handles import unwrapped
from semel._attempt.commits.psycopg import awaiting_receipt
from semel._supported import require
from semel._transport.sync_async import BLOCKING, SUSPENDING
from semel.errors import ReceiptError
from semel.receipts._database import Database, Parameters, Row, not_a_handle, sql

require("psycopg")


def adapt(handle: object) -> Database:
    if not isinstance(handle, psycopg.Connection | psycopg.AsyncConnection):
        raise not_a_handle(handle)
    return PsycopgDatabase(handle)


class PsycopgDatabase(Database):
    library = "psycopg"
    dialect = "postgresql"

    def __init__(self, connection: Any) -> None:
        self.handle = self._connection = unwrapped(connection)
        self.suspends = isinstance(self.handle, psycopg.AsyncConnection)
        self.invoke = (SUSPENDING if self.suspends else BLOCKING).invoke

    def in_transaction(self) -> bool:
        return self._connection.info.transaction_status in (
            TransactionStatus.INTRANS,
            TransactionStatus.INERROR,
            TransactionStatus.ACTIVE,
        )

    def check(self) -> None:
        connection = self._connection
        # psycopg has no public way to tell a block from a transaction that it began by itself.
        if self.in_transaction() and (connection.autocommit or connection._num_transactions):
            raise ReceiptError(
                "the connection is inside a transaction block: call the function outside the "
                "block, and it commits its own"
            )

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        pgconn = self._connection.pgconn
        async with self.block():
            awaiting_receipt.append(pgconn)
            try:
                yield
            finally:
                awaiting_receipt.remove(pgconn)
        if self.in_transaction():  # An earlier statement had begun one, so that was a savepoint.
            await self.invoke(self._connection.commit)

    def block(self, *, force_rollback: bool = False) -> AbstractAsyncContextManager[Any]:
        return self.entered(self._connection.transaction(force_rollback=force_rollback))

    @asynccontextmanager
    async def entered(self, block: Any) -> AsyncIterator[Any]:
        """Enters one of the connection's context managers, blocking or async."""
        if self.suspends:
            async with block as value:
                yield value
        else:
            with block as value:
                yield value

    def asks_for_rollback(self, error: BaseException) -> bool:
        return isinstance(error, psycopg.Rollback)

    async def query(self, name: str, parameters: Parameters) -> Sequence[Row]:
        # The connection's own factories may make other rows, or expect other placeholders.
        kind = psycopg.AsyncCursor if self.suspends else psycopg.Cursor
        cursor = kind(self._connection, row_factory=tuple_row)
        await self.invoke(cursor.execute, sql(self.dialect, name), parameters)
        # In a pipeline, the cursor cannot yet say if rows follow.
        if name.startswith(("create_", "replace_", "delete")):
            return []
        rows: Sequence[Row] = await self.invoke(cursor.fetchall)
        return rows
