"""Receipts on a SQLAlchemy 2 session or connection, blocking or async."""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

from semel._supported import require

require("sqlalchemy receipts")  # First, since SQLAlchemy 1.4 lacks some of these names.

# ruff: noqa: E402
from sqlalchemy import Connection, Engine, TextClause, event, text
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransactionOrigin

from semel._attempt.commits.sqlalchemy import autocommits
from semel._attempt.commits.statements import refuse_commit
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

IN_ROUTE = "semel.in_route"
"""A key in `session.info`, set while a route has the session and Semel may yet commit it."""


def adapt(handle: Any) -> Database:
    if hasattr(handle, "session_factory"):  # A scoped session.
        handle = handle()
    inner = getattr(handle, "sync_session", None) or getattr(handle, "sync_connection", handle)
    if not isinstance(inner, Session | Connection):
        raise not_a_handle(handle)
    return SQLAlchemyDatabase(inner, None if inner is handle else handle)


@cache
def _statement(dialect: str, name: str) -> TextClause:
    statement = re.sub(r"%\((\w+)\)s", r":\1", sql(dialect, name))
    if dialect == "mysql":  # aiomysql cannot bind bytes beside PyMySQL 1.2, so they go as hex.
        statement = re.sub(r":(id\d*|after|result|own)\b", r"UNHEX(:\1)", statement)
    return text(statement)


class SQLAlchemyDatabase(Database):
    """Runs receipts' SQL on a blocking session or connection, or on an async one by `run_sync`."""

    library = "sqlalchemy"

    def __init__(self, handle: Session | Connection, async_handle: Any = None) -> None:
        self.handle = self._handle = handle
        self._async_handle = async_handle
        self.suspends = async_handle is not None
        self.dialect = dialect_named(self.bind().dialect.name)

    async def run_sync(self, step: Callable[[], Any]) -> Any:
        return await self._async_handle.run_sync(lambda _: step()) if self.suspends else step()

    def bind(self) -> Engine | Connection:
        try:
            return self._handle.get_bind() if isinstance(self._handle, Session) else self._handle
        except UnboundExecutionError:
            raise ReceiptError(
                "the session has no default engine: give it bind=, with the work's database"
            ) from None

    def check(self) -> None:
        if isinstance(self._handle, Connection) and self._handle.in_transaction():
            raise ReceiptError(
                "the connection is in a transaction: pass a Session, or a connection fresh from "
                "engine.connect()"
            )

    def in_block(self) -> bool:
        """Whether the caller began the session's transaction, or a savepoint, and will end it."""
        session = self._handle
        if not isinstance(session, Session):
            return False
        if IN_ROUTE in session.info:
            return True
        if (root := session.get_transaction()) is None:
            return False
        explicit = root.origin is not SessionTransactionOrigin.AUTOBEGIN
        return explicit or session.in_nested_transaction()

    @property
    def enclosed(self) -> bool:
        # A session that is bound to a connection can "commit" inside that one's transaction.
        bind = self.bind()
        return self.in_block() or (isinstance(bind, Connection) and bind.in_transaction())

    def _begin(self) -> tuple[Any, Connection]:
        handle = self._handle
        if handle.in_transaction() or self.in_block():
            connection = self._transactional_connection()
            return handle.begin_nested(), connection
        began = handle.begin()
        try:
            return began, self._transactional_connection()
        except BaseException:
            began.rollback()
            raise

    def _transactional_connection(self) -> Connection:
        handle = self._handle
        connection = handle.connection() if isinstance(handle, Session) else handle
        begin_on_sqlite(transactional(connection))
        return connection

    def _refuse_commit(self, handle: Session | Connection) -> None:
        if isinstance(handle, Connection):
            # SQLAlchemy takes a failed commit for a rollback, and would leave the writes pending.
            handle.connection.rollback()
        elif handle.in_nested_transaction():
            return
        raise ReceiptError(
            "work that has a receipt must not commit: use flush(), and it is committed "
            "with the receipt when the function returns"
        )

    def _before_statement(self, connection: object, cursor: object, sql: str, *_: object) -> None:
        refuse_commit(sql, self.dialect)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        handle = self._handle
        in_block = self.in_block()
        began, connection = await self.run_sync(self._begin)
        guards: list[tuple[Session | Connection, str, Callable[..., None]]] = [
            (connection, "commit", self._refuse_commit),
            (connection, "before_cursor_execute", self._before_statement),
        ]
        if isinstance(handle, Session):
            guards.append((handle, "before_commit", self._refuse_commit))
        for guard in guards:
            event.listen(*guard)
        try:
            try:
                yield
            finally:
                for guard in guards:
                    event.remove(*guard)
            if not began.is_active:
                raise ReceiptError("the work ended the transaction that its receipt belongs to")
            await self.run_sync(began.commit)
        except BaseException:
            # Once the work has ended our transaction, what it did next is in another one.
            ours = began in (handle.get_transaction(), handle.get_nested_transaction())
            await self.run_sync(began.rollback if ours else handle.rollback)
            raise
        if not in_block and handle.in_transaction():
            try:
                await self.run_sync(handle.commit)
            except BaseException:
                await self.run_sync(handle.rollback)
                raise

    async def query(self, name: str, parameters: Parameters) -> Sequence[Row]:
        def step() -> Sequence[Row]:
            if isinstance(self._handle, Session):
                self._handle.flush()  # The work's rows go before its receipt.
            result: Any = self._handle.execute(_statement(self.dialect, name), parameters)
            return list(result) if result.returns_rows else changed(result.rowcount)

        if self.dialect == "mysql":
            parameters = {n: v.hex() if type(v) is bytes else v for n, v in parameters.items()}
        rows: Sequence[Row] = await self.run_sync(step)
        return rows


def transactional(connection: Connection) -> Connection:
    if autocommits(connection):
        raise ReceiptError("the engine is in AUTOCOMMIT mode, so it has no transactions")
    return connection


def begin_on_sqlite(connection: Connection) -> None:
    """Begins a transaction on SQLite, if the driver has not yet.

    SQLite's driver begins only at a write, and a savepoint before that commits on its own.
    """
    if connection.dialect.name == "sqlite":
        driver: Any = connection.connection.driver_connection
        if not driver.in_transaction:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
