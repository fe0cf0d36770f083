"""Receipts on a psycopg 3 connection."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from semel._transport.sync_async import BLOCKING, SUSPENDING
from semel.errors import ReceiptError
from semel.receipts._database import Database, Parameters, Row, not_a_handle, sql


def adapt(handle: object) -> Database:
    if not isinstance(handle, psycopg.Connection | psycopg.AsyncConnection):
        raise not_a_handle(handle)
    return _Psycopg(handle)


class _Psycopg(Database):
    dialect = "postgresql"

    def __init__(self, connection: Any) -> None:
        self.handle = self._connection = connection
        self.suspends = isinstance(connection, psycopg.AsyncConnection)
        self._invoke = (SUSPENDING if self.suspends else BLOCKING).invoke

    def _in_transaction(self) -> bool:
        return self._connection.info.transaction_status in (
            TransactionStatus.INTRANS,
            TransactionStatus.INERROR,
            TransactionStatus.ACTIVE,
        )

    def check(self) -> None:
        connection = self._connection
        # psycopg has no public way to tell a block from a transaction that it began by itself.
        if self._in_transaction() and (connection.autocommit or connection._num_transactions):
            raise ReceiptError(
                "the connection is inside a transaction block, and psycopg does not say when "
                "that commits: call the function outside the block, and it commits its own"
            )

    @asynccontextmanager
    async def transaction(self, *, flush_on_commit: bool = False) -> AsyncIterator[None]:
        async with self._block():
            yield
        if self._in_transaction():  # An earlier statement had begun one, so that was a savepoint.
            await self._invoke(self._connection.commit)

    @asynccontextmanager
    async def _block(self) -> AsyncIterator[None]:
        if self.suspends:
            async with self._connection.transaction():
                yield
        else:
            with self._connection.transaction():
                yield

    def asks_for_rollback(self, error: BaseException) -> bool:
        return isinstance(error, psycopg.Rollback)

    async def query(self, name: str, parameters: Parameters) -> Sequence[Row]:
        # The connection's own factories may make other rows, or expect other placeholders.
        kind = psycopg.AsyncCursor if self.suspends else psycopg.Cursor
        cursor = kind(self._connection, row_factory=tuple_row)
        await self._invoke(cursor.execute, sql(self.dialect, name), parameters)
        # In a pipeline, the cursor cannot yet say if rows follow.
        if name.startswith(("create_", "replace_")):
            return []
        rows: Sequence[Row] = await self._invoke(cursor.fetchall)
        return rows
