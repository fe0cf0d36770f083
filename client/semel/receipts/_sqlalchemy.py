"""Receipts on a SQLAlchemy 2 session or connection, blocking or async."""

import logging
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any

from sqlalchemy import Connection, Engine, TextClause, event, text
from sqlalchemy.exc import SQLAlchemyError, UnboundExecutionError
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

from semel._attempt.commits.sqlalchemy import autocommits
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

log = logging.getLogger("semel")

_WAITING = "semel.after_commit"


def adapt(handle: Any) -> Database:
    if hasattr(handle, "session_factory"):  # A scoped session.
        handle = handle()
    inner = getattr(handle, "sync_session", None) or getattr(handle, "sync_connection", handle)
    if not isinstance(inner, Session | Connection):
        raise not_a_handle(handle)
    return _SQLAlchemy(inner, None if inner is handle else handle)


@cache
def _statement(dialect: str, name: str) -> TextClause:
    statement = re.sub(r"%\((\w+)\)s", r":\1", sql(dialect, name))
    if dialect == "mysql":  # aiomysql cannot bind bytes beside PyMySQL 1.2, so they go as hex.
        statement = re.sub(r":(id|after|result)\b", r"UNHEX(:\1)", statement)
    return text(statement)


class _SQLAlchemy(Database):
    """Works on the blocking object. An async handle runs those steps through its `run_sync`."""

    def __init__(self, handle: Session | Connection, async_handle: Any) -> None:
        self.handle = self._handle = handle
        self._async_handle = async_handle
        self.suspends = async_handle is not None
        self.dialect = dialect_named(self._bind().dialect.name)

    async def _run(self, step: Callable[[], Any]) -> Any:
        return await self._async_handle.run_sync(lambda _: step()) if self.suspends else step()

    def _bind(self) -> Engine | Connection:
        try:
            return self._handle.get_bind() if isinstance(self._handle, Session) else self._handle
        except UnboundExecutionError:
            raise ReceiptError(
                "the session has no default engine: give it bind=, with the work's database"
            ) from None

    def check(self) -> None:
        if isinstance(self._handle, Connection) and self._handle.in_transaction():
            raise ReceiptError(
                "the connection is in a transaction, and SQLAlchemy does not say when that has "
                "committed: pass a Session, or a connection fresh from engine.connect()"
            )

    def _in_block(self) -> bool:
        """The caller began the session's transaction, or a savepoint, and will end it."""
        session = self._handle
        if not isinstance(session, Session) or (root := session.get_transaction()) is None:
            return False
        explicit = root.origin is not SessionTransactionOrigin.AUTOBEGIN
        return explicit or session.in_nested_transaction()

    @property
    def enclosed(self) -> bool:
        # A session that is bound to a connection can "commit" inside that one's transaction.
        bind = self._bind()
        return self._in_block() or (isinstance(bind, Connection) and bind.in_transaction())

    def _begin(self) -> tuple[Any, Connection]:
        handle = self._handle
        if handle.in_transaction():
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
        if autocommits(connection):
            raise ReceiptError("the engine is in AUTOCOMMIT mode, so it has no transactions")
        # SQLite's driver begins only at a write, and a savepoint before that commits on its own.
        if self.dialect == "sqlite":
            driver: Any = connection.connection.driver_connection
            if not driver.in_transaction:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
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

    @asynccontextmanager
    async def transaction(self, *, flush_on_commit: bool = False) -> AsyncIterator[None]:
        handle = self._handle
        in_block = self._in_block()
        began, connection = await self._run(self._begin)
        guards: list[tuple[Session | Connection, str]] = [(connection, "commit")]
        if isinstance(handle, Session):
            guards.append((handle, "before_commit"))
        for guard in guards:
            event.listen(*guard, self._refuse_commit)
        softened = flush_on_commit and isinstance(handle, Session) and "commit" not in vars(handle)
        if softened:
            vars(handle)["commit"] = partial(_flush, handle)
        try:
            try:
                yield
            finally:
                if softened:
                    del vars(handle)["commit"]
                for guard in guards:
                    event.remove(*guard, self._refuse_commit)
            if not began.is_active:
                raise ReceiptError("the work ended the transaction that its receipt belongs to")
            await self._run(began.commit)
        except BaseException:
            # Once the work has ended our transaction, what it did next is in another one.
            ours = began in (handle.get_transaction(), handle.get_nested_transaction())
            await self._run(began.rollback if ours else handle.rollback)
            raise
        if not in_block and handle.in_transaction():
            try:
                await self._run(handle.commit)
            except BaseException:
                await self._run(handle.rollback)
                raise

    async def query(self, name: str, parameters: Parameters) -> Sequence[Row]:
        def step() -> Sequence[Row]:
            if isinstance(self._handle, Session):
                self._handle.flush()  # The work's rows go before its receipt.
            return self._rows(self._handle, name, parameters)

        rows: Sequence[Row] = await self._run(step)
        return rows

    def _rows(self, handle: Session | Connection, name: str, parameters: Parameters) -> list[Row]:
        if self.dialect == "mysql":
            parameters = {n: v.hex() if type(v) is bytes else v for n, v in parameters.items()}
        result: Any = handle.execute(_statement(self.dialect, name), parameters)
        return list(result) if result.returns_rows else changed(result.rowcount)

    def after_commit(self, name: str, parameters: Parameters, then: Callable[[Row], None]) -> None:
        session = self._handle
        assert isinstance(session, Session)
        engine = self._bind().engine

        def confirm() -> None:
            # Only another connection can tell a commit from a savepoint that was rolled back.
            with engine.connect() as connection:
                rows = self._rows(connection, name, parameters)
            if rows:
                then(rows[0])

        if _WAITING not in session.info:
            event.listen(session, "after_transaction_end", _transaction_ended)
        session.info.setdefault(_WAITING, []).append(confirm)


def _flush(session: Any) -> None:
    """Stands in for `commit`, so that the work's rows commit with the receipt."""
    session.flush()
    if session.expire_on_commit:
        session.expire_all()


def _transaction_ended(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        waiting, session.info[_WAITING] = session.info[_WAITING], []
        for confirm in waiting:
            try:
                confirm()
            except SQLAlchemyError as error:
                log.warning("A receipt could not be read back, so a retry will do it: %s", error)
