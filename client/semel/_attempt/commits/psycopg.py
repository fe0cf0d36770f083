"""Watches psycopg 3's connections, blocking and async."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from semel._attempt.commits import transactions
from semel._attempt.commits.statements import CALL, Step, postgres_has_writes, steps_of
from semel._transport.sync_async import BLOCKING, SUSPENDING, Driver, finish

Method = Callable[..., Any]
Around = Callable[..., AbstractContextManager[None]]


def install() -> None:
    for cursor in (psycopg.Cursor, psycopg.AsyncCursor):
        for name in ("execute", "executemany"):
            setattr(cursor, name, _statement(getattr(cursor, name)))
        for name in ("copy", "stream"):
            setattr(cursor, name, _streamed_statement(getattr(cursor, name)))
    for connection in (psycopg.Connection, psycopg.AsyncConnection):
        for name in ("commit", "tpc_commit", "rollback", "tpc_rollback", "close"):
            _surround(connection, name, partial(_ending, commits=name.endswith("commit")))
    for block, prefix in ((psycopg.Transaction, "__"), (psycopg.AsyncTransaction, "__a")):
        _surround(block, prefix + "enter__", _entering_block)
        _surround(block, prefix + "exit__", _leaving_block)


def _watching(connection: object) -> bool:
    return transactions.watching(connection) and connection not in transactions.in_django_tests


def _in_transaction(connection: Any, *, executed: bool = True) -> bool:
    status = connection.pgconn.transaction_status
    if status == TransactionStatus.INTRANS or (executed and status != TransactionStatus.ACTIVE):
        return bool(status == TransactionStatus.INTRANS)
    # A statement that is yet to run, or is in a pipeline, has not changed the status.
    return not connection.autocommit or connection._num_transactions > 0


def _steps(cursor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Step, ...]:
    query = args[0] if args else kwargs.get("query", kwargs.get("statement"))
    if isinstance(query, psycopg.sql.Composable):
        query = query.as_bytes(cursor)
    if isinstance(query, bytes):
        query = query.decode(errors="replace")
    return steps_of(query) if isinstance(query, str) else (CALL,)


def _statement(method: Method) -> Method:
    @wraps(method)
    def watched(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        value = method(cursor, *args, **kwargs)
        if _watching(cursor.connection):
            finish(_executed(BLOCKING, cursor, _steps(cursor, args, kwargs)))
        return value

    @wraps(method)
    async def watched_async(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        value = await method(cursor, *args, **kwargs)
        if _watching(cursor.connection):
            await _executed(SUSPENDING, cursor, _steps(cursor, args, kwargs))
        return value

    return watched_async if inspect.iscoroutinefunction(method) else watched


async def _executed(driver: Driver, cursor: Any, steps: tuple[Step, ...]) -> None:
    connection = cursor.connection
    if cursor.statusmessage == "ROLLBACK" and (open_ := _transaction(connection)):
        open_.aborted = True  # So that a COMMIT with this answer is not believed.
    if transactions.executed(connection, steps, _in_transaction(connection)):
        kind = psycopg.AsyncCursor if driver.suspends else psycopg.Cursor
        probe = kind(connection, row_factory=tuple_row)
        if await postgres_has_writes(driver, probe.execute, probe):
            transactions.wrote(connection)


def _streamed_statement(method: Method) -> Method:
    @wraps(method)
    def watched(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        if _watching(connection := cursor.connection):
            opens = _in_transaction(connection, executed=False)
            transactions.executed(connection, _steps(cursor, args, kwargs), opens)
        return method(cursor, *args, **kwargs)

    return watched


def _surround(kind: type, name: str, around: Around) -> None:
    """Runs a method inside `around`, if its connection has an attempt's writes."""
    method = getattr(kind, name)

    @wraps(method)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not transactions.open_transactions:
            return method(self, *args, **kwargs)
        with around(self, *args):
            return method(self, *args, **kwargs)

    @wraps(method)
    async def watched_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not transactions.open_transactions:
            return await method(self, *args, **kwargs)
        with around(self, *args):
            return await method(self, *args, **kwargs)

    setattr(kind, name, watched_async if inspect.iscoroutinefunction(method) else watched)


def _transaction(connection: Any) -> transactions.OpenTransaction | None:
    return transactions.open_transactions.get(id(connection))


@contextmanager
def _ending(connection: Any, *_: object, commits: bool) -> Iterator[None]:
    commits = commits and connection.pgconn.transaction_status != TransactionStatus.INERROR
    try:
        yield
    except BaseException:
        # Inside a block the call is refused, and the transaction goes on.
        if connection.pgconn.transaction_status != TransactionStatus.INTRANS:
            transactions.ended(connection, committed=False)
        raise
    transactions.ended(connection, committed=commits)


@contextmanager
def _entering_block(block: Any) -> Iterator[None]:
    yield
    if transaction := _transaction(block.connection):
        transaction.apply(Step("savepoint", str(id(block))))


@contextmanager
def _leaving_block(block: Any, error_type: object, *_: object) -> Iterator[None]:
    keeps = error_type is None and not block.force_rollback
    if block._outer_transaction or block.connection.closed:
        with _ending(block.connection, commits=keeps and not block.connection.closed):
            yield
        return
    yield
    if transaction := _transaction(block.connection):
        if not keeps:
            transaction.apply(Step("rollback to", str(id(block))))
        transaction.apply(Step("release", str(id(block))))
