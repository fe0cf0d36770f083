"""Receipts on a Django connection."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from django.db import connections, transaction

from semel.errors import ReceiptError
from semel.receipts._database import Database, Parameters, Row, not_a_handle, sql


def adapt(handle: object) -> Database:
    alias = getattr(handle, "alias", None)
    if not isinstance(alias, str):
        raise not_a_handle(handle)
    return _Django(alias)


class _Django(Database):
    suspends = False

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self.handle = self._connection = connections[alias]  # This thread's own.

    def check(self) -> None:
        connection = self._connection
        if connection.vendor != "postgresql":
            raise ReceiptError(f"receipts need PostgreSQL, not {connection.vendor}")
        manual = not (connection.commit_on_exit if self.enclosed else connection.get_autocommit())
        if manual:
            raise ReceiptError("with autocommit off, Django does not say when it commits")

    def transaction(self) -> AbstractAsyncContextManager[None]:
        return self.savepoint()

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[None]:
        with transaction.atomic(self._alias):
            yield

    async def query(self, name: str, parameters: Parameters) -> Row | None:
        return self._query(name, parameters)

    def _query(self, name: str, parameters: Parameters) -> Row | None:
        with self._connection.cursor() as cursor:
            cursor.execute(sql(name), parameters)
            row: Row | None = cursor.fetchone() if cursor.description else None
            return row

    @property
    def enclosed(self) -> bool:
        return self._connection.in_atomic_block

    def after_commit(self, name: str, parameters: Parameters, then: Callable[[Row], None]) -> None:
        def confirm() -> None:
            # The hook also runs when Postgres has turned the COMMIT of a failed transaction into
            # a rollback, and inside the transaction under captureOnCommitCallbacks.
            if not self.enclosed and (row := self._query(name, parameters)):
                then(row)

        transaction.on_commit(confirm, self._alias, robust=True)
