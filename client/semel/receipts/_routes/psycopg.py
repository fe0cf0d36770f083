"""Adds the receipt to a route's commit on a psycopg connection.

psycopg has no events, so the two methods that commit are wrapped, on that one connection and for as
long as the route runs.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from semel._attempt.commits.psycopg import awaiting_receipt
from semel._transport.sync_async import finish
from semel.receipts._database import Database
from semel.receipts._psycopg import PsycopgDatabase
from semel.receipts._routes import RouteHandle, Write


def adapt(database: PsycopgDatabase) -> RouteHandle:
    return _PsycopgRoute(database)


class _PsycopgRoute(RouteHandle):
    database: PsycopgDatabase
    _connection: Any
    _write: Write
    _has_savepoint = False
    _blocks = 0
    """How many of the route's `transaction()` blocks are open."""

    def __init__(self, database: PsycopgDatabase) -> None:
        super().__init__(database)
        self._connection = database.handle
        self._invoke = database.invoke
        self._own_commit = self._connection.commit
        self._own_transaction = self._connection.transaction
        self._replaced: dict[str, object] | None = None
        self._login: dict[str, Any] = {}
        self._until_commit = ExitStack()

    @asynccontextmanager
    async def trial(self, *, writes: bool) -> AsyncIterator[Database]:
        if writes or not (self._connection.autocommit or self.database.in_transaction()):
            async with self.database.block(force_rollback=True):
                yield self.database
        else:
            yield self.database

    async def start(self, before_commit: Write) -> None:
        connection, suspends = self._connection, self.database.suspends
        self._write = before_commit
        if connection.autocommit:
            await self._set_autocommit(False)
            self.autocommitted = True
        elif self.database.in_transaction():
            await self._invoke(connection.execute, "SAVEPOINT semel_route")
            self._has_savepoint = True
        wrappers = {
            "commit": self._route_commits if suspends else lambda: finish(self._route_commits()),
            "transaction": self._async_block if suspends else self._blocking_block,
        }
        attributes = vars(connection)
        self._replaced = {name: attributes[name] for name in wrappers if name in attributes}
        attributes.update(wrappers)
        awaiting_receipt.append(connection.pgconn)
        self._until_commit.callback(awaiting_receipt.remove, connection.pgconn)

    def stop(self) -> None:
        if self._replaced is not None:
            attributes = vars(self._connection)
            del attributes["commit"], attributes["transaction"]
            attributes.update(self._replaced)
            self._replaced = None
        self._until_commit.close()

    async def _route_commits(self) -> None:
        if self.committed or self._blocks:  # Inside a block, psycopg refuses.
            await self._invoke(self._own_commit)
            return
        try:
            await self._carry()
        except Exception:
            await self._invoke(self._connection.rollback)
            raise
        await self._invoke(self._own_commit)
        await self._note_commit()

    async def _carry(self) -> None:
        """Writes the receipt into the transaction, and saves the login for `commit_apart`."""
        if not self.failed:
            info = self._connection.info
            self._login = {**info.get_parameters(), "password": info.password or None}
            await self._write(self.database)

    async def _note_commit(self) -> None:
        self.committed = True
        self._until_commit.close()
        await self._restore_autocommit()

    @asynccontextmanager
    async def _async_block(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        outermost = not (self.committed or self._blocks)
        # Inside a transaction a block is only a savepoint.
        commits = outermost and not self.database.in_transaction()
        succeeded = False
        self._blocks += 1
        try:
            async with self.database.entered(self._own_transaction(*args, **kwargs)) as block:
                yield block
                succeeded = not (block.force_rollback or self.failed)
                if commits and succeeded:
                    await self._carry()
        finally:
            self._blocks -= 1
        if commits and succeeded:
            await self._note_commit()
        elif outermost and succeeded and self.autocommitted:  # That transaction is Semel's.
            await self._route_commits()

    @contextmanager
    def _blocking_block(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        block = self._async_block(*args, **kwargs)
        value = finish(block.__aenter__())
        try:
            yield value
        except BaseException as error:
            if not finish(block.__aexit__(type(error), error, error.__traceback__)):
                raise
        else:
            finish(block.__aexit__(None, None, None))

    @property
    def failed(self) -> bool:
        return bool(self._connection.info.transaction_status == TransactionStatus.INERROR)

    async def commit(self, write: Write) -> None:
        await write(self.database)
        await self._invoke(self._own_commit)
        await self._restore_autocommit()

    async def rollback(self) -> None:
        connection = self._connection
        has_savepoint, self._has_savepoint = self._has_savepoint, False
        if has_savepoint and self.database.in_transaction():
            try:
                await self._invoke(connection.execute, "ROLLBACK TO SAVEPOINT semel_route")
                return
            except psycopg.errors.InvalidSavepointSpecification:
                pass  # The route has rolled back, and begun again.
        await self._invoke(connection.rollback)
        await self._restore_autocommit()

    async def _restore_autocommit(self) -> None:
        if self.autocommitted:
            await self._set_autocommit(True)

    async def _set_autocommit(self, value: bool) -> None:
        if self.database.suspends:
            await self._connection.set_autocommit(value)
        else:
            self._connection.autocommit = value

    async def commit_apart(self, write: Write) -> None:
        if not self._login:  # Postgres turned the route's commit into a rollback.
            return
        kind = psycopg.AsyncConnection if self.database.suspends else psycopg.Connection
        login = {"connect_timeout": 5, **self._login}
        connection = await self._invoke(kind.connect, autocommit=True, **login)
        try:
            await write(PsycopgDatabase(connection))
        finally:
            await self._invoke(connection.close)
