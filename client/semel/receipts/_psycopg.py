"""Receipts on a psycopg 3 connection."""

from collections.abc import AsyncIterator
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
    async def transaction(self) -> AsyncIterator[None]:
        async with self.savepoint():
            yield
        if self._in_transaction():  # An earlier statement had begun one, so that was a savepoint.
            await self._invoke(self._connection.commit)

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[None]:
        # The block swallows a psycopg.Rollback, which must not pass for a commit.
        finished = False
        if self.suspends:
            async with self._connection.transaction():
                yield
                finished = True
        else:
            with self._connection.transaction():
                yield
                finished = True
        if not finished:
            raise ReceiptError("the work rolled its transaction back")

    async def query(self, name: str, parameters: Parameters) -> Row | None:
        # The connection's own factories may make other rows, or expect other placeholders.
        kind = psycopg.AsyncCursor if self.suspends else psycopg.Cursor
        cursor = kind(self._connection, row_factory=tuple_row)
        await self._invoke(cursor.execute, sql(name), parameters)
        if name.startswith("create_"):  # In a pipeline, the cursor cannot yet say if rows follow.
            return None
        row: Row | None = await self._invoke(cursor.fetchone)
        return row
