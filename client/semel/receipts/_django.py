"""Receipts on a Django connection."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from django.db import connections, transaction

from semel._attempt.commits.statements import refuse_commit
from semel._supported import require
from semel.errors import ReceiptError
from semel.receipts._database import (
    Database,
    Parameters,
    Row,
    changed,
    dialect_named,
    not_a_handle,
    sql,
)

require("django")


def adapt(handle: object) -> Database:
    alias = getattr(handle, "alias", None)
    if not isinstance(alias, str):
        raise not_a_handle(handle)
    return _Django(alias)


def without_commit(database: str, execute: Callable[..., Any], sql: object, *rest: object) -> Any:
    """An `execute_wrapper` that refuses a COMMIT."""
    refuse_commit(sql, database)
    return execute(sql, *rest)


class _Django(Database):
    library = "django"
    suspends = False

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self.handle = self._connection = connections[alias]  # This thread's own.
        self.dialect = dialect_named(self._connection.vendor)

    def check(self) -> None:
        connection = self._connection
        manual = not (connection.commit_on_exit if self.enclosed else connection.get_autocommit())
        if manual:
            raise ReceiptError("a receipt needs autocommit, and Django's connection has it off")

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        guard = partial(without_commit, self.dialect)
        with transaction.atomic(self._alias), self._connection.execute_wrapper(guard):
            yield

    async def query(self, name: str, parameters: Parameters) -> Sequence[Row]:
        with self._connection.cursor() as cursor:
            cursor.execute(sql(self.dialect, name), parameters or None)
            return cursor.fetchall() if cursor.description else changed(cursor.rowcount)

    @property
    def enclosed(self) -> bool:
        return self._connection.in_atomic_block
