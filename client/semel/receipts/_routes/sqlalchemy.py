"""Adds the receipt to a route's commit on a SQLAlchemy session or connection.

SQLAlchemy's public events show the commits.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from sqlalchemy import Connection, event
from sqlalchemy.exc import InvalidRequestError
from sqlalchemy.orm import Session

from semel._attempt.commits.statements import refuse_commit
from semel._attempt.commits.transactions import POSTGRES_ABORTED
from semel._transport.sync_async import finish
from semel.receipts._database import Database
from semel.receipts._routes import RouteHandle, Write
from semel.receipts._sqlalchemy import IN_ROUTE, SQLAlchemyDatabase, begin_on_sqlite, transactional

T = TypeVar("T")


def adapt(database: SQLAlchemyDatabase) -> RouteHandle:
    kind = _SessionRoute if isinstance(database.handle, Session) else _ConnectionRoute
    return kind(database)


class _ConnectionRoute(RouteHandle):
    """The route handle for a `Connection`, which is not in a transaction when the route starts."""

    database: SQLAlchemyDatabase
    _write: Write

    def __init__(self, database: SQLAlchemyDatabase) -> None:
        super().__init__(database)
        self._handle: Any = database.handle
        self._listeners: list[tuple[object, str, Callable[..., None]]] = []
        self._connection: Connection | None = None

    def run(self, step: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Runs a step, which is blocking code, in a greenlet if the handle is async."""
        if self.database.suspends:
            return self.database.run_sync(lambda: finish(step))
        return step

    def _connect(self) -> Connection:
        return transactional(self._handle)

    @asynccontextmanager
    async def trial(self, *, writes: bool) -> AsyncIterator[Database]:
        handle, undo = self._handle, None
        try:
            if not handle.in_transaction():
                undo = handle.begin().close  # A session's rollback would expire its objects.
            connection = self._connect()
            if writes and undo is None:
                begin_on_sqlite(connection)
                undo = connection.begin_nested().rollback
            yield SQLAlchemyDatabase(connection)
        finally:
            if undo is not None:
                undo()

    async def start(self, before_commit: Write) -> None:
        self._write = before_commit
        self._follow(self._handle)

    def _follow(self, connection: Connection) -> None:
        if connection is not self._connection:
            self._connection = connection
            self._listen(connection, "commit", self._connection_commits)
            self._listen(connection, "savepoint", self._makes_savepoint)
            self._listen(connection, "before_cursor_execute", self._before_statement)

    def _listen(self, target: object, name: str, listener: Callable[..., None]) -> None:
        event.listen(target, name, listener)
        self._listeners.append((target, name, listener))

    def stop(self) -> None:
        while self._listeners:
            event.remove(*self._listeners.pop())

    def _makes_savepoint(self, connection: Connection, name: object) -> None:
        if not self.committed:
            begin_on_sqlite(connection)

    def _before_statement(self, connection: object, cursor: object, sql: str, *_: object) -> None:
        if not self.committed:
            refuse_commit(sql, self.database.dialect)

    def _connection_commits(self, connection: Connection) -> None:
        # No event says whether this commit succeeds, so each one carries the receipt.
        if not self.failed:
            try:
                finish(self._write(SQLAlchemyDatabase(connection)))
            except BaseException:
                # SQLAlchemy takes a failed commit for a rollback, and leaves the writes pending.
                with suppress(Exception):
                    connection.connection.rollback()
                raise
        self.committed = True

    @property
    def failed(self) -> bool:
        connection = self._connection
        if connection is None or connection.closed or connection.invalidated:
            return False
        info = getattr(connection.connection.driver_connection, "info", None)
        return getattr(info, "transaction_status", None) == POSTGRES_ABORTED

    async def commit(self, write: Write) -> None:
        await write(SQLAlchemyDatabase(self._connect()))
        self._handle.commit()

    async def rollback(self) -> None:
        self._handle.rollback()

    async def commit_apart(self, write: Write) -> None:
        bind = self.database.bind()
        if bind is not self._handle and isinstance(bind, Connection) and bind.in_transaction():
            # A test suite's transaction, which no other connection can see into.
            return await write(SQLAlchemyDatabase(bind))
        with bind.engine.begin() as connection:
            await write(SQLAlchemyDatabase(connection))


class _SessionRoute(_ConnectionRoute):
    """The route handle for a `Session`, in which a dependency may have begun a transaction."""

    _callers: object = None
    """The transaction that a dependency began, and will end."""
    _savepoint: Any = None
    """Keeps what a dependency wrote out of the route's rollback."""
    _committing = False

    def _connect(self) -> Connection:
        return transactional(self._handle.connection())

    async def start(self, before_commit: Write) -> None:
        session = self._handle
        self._write = before_commit
        if session.in_transaction():
            self._callers = session.get_transaction() if self.database.in_block() else None
            self._follow(self._connect())
            self._savepoint = session.begin_nested()
            session.connection()  # A savepoint is sent only when its connection is asked for.
        self._listen(session, "after_begin", self._began)
        self._listen(session, "before_commit", self._session_commits)
        self._listen(session, "after_commit", self._session_committed)
        self._listen(session, "after_transaction_end", self._ended)
        session.info[IN_ROUTE] = True

    def stop(self) -> None:
        super().stop()
        self._handle.info.pop(IN_ROUTE, None)

    def _began(self, session: Session, transaction: object, connection: Connection) -> None:
        # A session may have other engines too, whose databases have no receipts.
        if not self.committed and connection.engine is self.database.bind().engine:
            self._follow(connection)

    def _session_commits(self, session: Session) -> None:
        if not (self.committed or session.in_nested_transaction() or self.failed):
            session.flush()
            finish(self._write(SQLAlchemyDatabase(self._connect())))
            self._committing = True

    def _connection_commits(self, connection: Connection) -> None:
        """Catches a commit that bypasses the session, as `session.connection().commit()` does."""
        if not (self.committed or self._committing):
            super()._connection_commits(connection)

    def _session_committed(self, session: Session) -> None:
        if not session.in_nested_transaction():
            self.committed = True
            session.info.pop(IN_ROUTE, None)

    def _ended(self, session: Session, transaction: Any) -> None:
        self._committing &= transaction.parent is not None
        if transaction is self._savepoint:
            self._savepoint = None

    async def flush(self) -> None:
        if not (self.committed or self.failed):
            self._handle.flush()

    @property
    def failed(self) -> bool:
        return not self._handle.is_active or super().failed

    @property
    def enclosed(self) -> bool:
        return self._callers is not None and self._callers is self._handle.get_transaction()

    async def commit(self, write: Write) -> None:
        session = self._handle
        if not session.in_transaction():
            try:
                session.begin()
            except InvalidRequestError:  # The route has ended the `with` block that it runs in.
                return await self.commit_apart(write)
        session.flush()
        await write(SQLAlchemyDatabase(self._connect()))
        if not self.enclosed:
            # The route's own commit has left its objects as it wants them.
            expires = session.expire_on_commit
            session.expire_on_commit = expires and not self.committed
            try:
                session.commit()
            finally:
                session.expire_on_commit = expires
        elif self._savepoint is not None:
            savepoint, self._savepoint = self._savepoint, None
            savepoint.commit()

    async def rollback(self) -> None:
        savepoint, self._savepoint = self._savepoint, None
        if savepoint is not None:
            with suppress(InvalidRequestError):  # A commit that failed has released it.
                return savepoint.rollback()  # type: ignore[no-any-return]
        self._handle.rollback()
