"""Watches psycopg 3's connections, blocking and async."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg.transaction import BaseTransaction

from semel._attempt.commits import transactions
from semel._attempt.commits.statements import CALL, Step, postgres_has_writes, steps_of
from semel._transport.sync_async import BLOCKING, SUSPENDING, Driver, finish

Method = Callable[..., Any]


def install() -> None:
    # The class says which methods are async. One that tracing has wrapped may not look it.
    for cursor, connection, suspends in (
        (psycopg.Cursor, psycopg.Connection, False),
        (psycopg.AsyncCursor, psycopg.AsyncConnection, True),
    ):
        for name in ("execute", "executemany"):
            setattr(cursor, name, _statement(getattr(cursor, name), suspends))
        for name in ("copy", "stream"):
            setattr(cursor, name, _streamed_statement(getattr(cursor, name)))
        for name in ("commit", "tpc_commit", "rollback", "tpc_rollback", "close"):
            method = getattr(connection, name)
            setattr(connection, name, _ending(method, suspends, commits=name.endswith("commit")))
    # Not `__exit__`, which a block that is open already has looked up and would never call.
    block: Any = BaseTransaction
    block._enter_gen = _entering_block(block._enter_gen)
    block._exit_gen = _leaving_block(block._exit_gen, psycopg.Pipeline._sync_gen)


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


def _statement(method: Method, suspends: bool) -> Method:
    @wraps(method)
    def watched(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            value = method(cursor, *args, **kwargs)
        except BaseException:
            _failed(cursor.connection)
            raise
        if _watching(cursor.connection):
            finish(_executed(BLOCKING, cursor, args, kwargs))
        return value

    @wraps(method)
    async def watched_async(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            value = await method(cursor, *args, **kwargs)
        except BaseException:
            _failed(cursor.connection)
            raise
        if _watching(cursor.connection):
            await _executed(SUSPENDING, cursor, args, kwargs)
        return value

    return watched_async if suspends else watched


async def _executed(
    driver: Driver, cursor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    connection = cursor.connection
    try:
        if (transaction := _transaction(connection)) and cursor.statusmessage == "ROLLBACK":
            transaction.aborted = True  # So that a COMMIT with this answer is not believed.
        steps = _steps(cursor, args, kwargs)
        if transactions.executed(connection, steps, _in_transaction(connection)):
            kind = psycopg.AsyncCursor if driver.suspends else psycopg.Cursor
            probe = kind(connection, row_factory=tuple_row)
            # In a pipeline, asking would take the errors of the application's queued statements.
            pipelined = connection.pgconn.pipeline_status
            if pipelined or await postgres_has_writes(driver, probe, connection):
                transactions.wrote(connection)
    except Exception as error:
        transactions.lost_sight(connection, error)


@transactions.observer
def _failed(connection: Any) -> None:
    """A COMMIT statement that fails ends the transaction, and so does a broken connection."""
    over = (TransactionStatus.IDLE, TransactionStatus.UNKNOWN)
    if _transaction(connection) and connection.pgconn.transaction_status in over:
        transactions.ended(connection, committed=False)


def _streamed_statement(method: Method) -> Method:
    @wraps(method)
    def watched(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        if _watching(cursor.connection):
            _will_stream(cursor.connection, cursor, args, kwargs)
        return method(cursor, *args, **kwargs)

    return watched


@transactions.observer
def _will_stream(
    connection: Any, cursor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    opens = _in_transaction(connection, executed=False)
    transactions.executed(connection, _steps(cursor, args, kwargs), opens)


def _transaction(connection: Any) -> transactions.OpenTransaction | None:
    return transactions.open_transactions.get(id(connection))


def _ending(method: Method, suspends: bool, *, commits: bool) -> Method:
    @wraps(method)
    def watched(connection: Any, *args: Any, **kwargs: Any) -> Any:
        if not _transaction(connection):
            return method(connection, *args, **kwargs)
        with _ends(connection, commits):
            return method(connection, *args, **kwargs)

    @wraps(method)
    async def watched_async(connection: Any, *args: Any, **kwargs: Any) -> Any:
        if not _transaction(connection):
            return await method(connection, *args, **kwargs)
        with _ends(connection, commits):
            return await method(connection, *args, **kwargs)

    return watched_async if suspends else watched


@contextmanager
def _ends(connection: Any, commits: bool) -> Iterator[None]:
    """Surrounds what may end the transaction. Releasing a savepoint, or a refusal, does not."""
    pgconn = connection.pgconn
    if transaction := _transaction(connection):
        transaction.aborted = pgconn.transaction_status == TransactionStatus.INERROR
    try:
        yield
    except BaseException:
        commits = False
        raise
    finally:
        if pgconn.transaction_status not in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
            transactions.ended(connection, committed=commits)


def _entering_block(method: Method) -> Method:
    @wraps(method)
    def watched(block: Any, *args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        value = yield from method(block, *args, **kwargs)
        _mark(block.connection, "savepoint", block)
        return value

    return watched


def _leaving_block(method: Method, sync: Method) -> Method:
    @wraps(method)
    def watched(block: Any, error_type: object, *args: Any) -> Generator[Any, Any, Any]:
        connection = block.connection
        if not _transaction(connection):
            return (yield from method(block, error_type, *args))
        if error_type is None and not block.force_rollback:
            with _ends(connection, commits=True):
                value = yield from method(block, error_type, *args)
                # The COMMIT is only queued. psycopg's own next step is to wait for it.
                if connection.pgconn.pipeline_status:
                    yield from sync(connection._pipeline)
        else:
            try:
                value = yield from method(block, error_type, *args)
            finally:
                _mark(connection, "rollback to", block)
                _failed(connection)
        _mark(connection, "release", block)
        return value

    return watched


@transactions.observer
def _mark(connection: Any, kind: Any, block: object) -> None:
    if transaction := _transaction(connection):
        transaction.apply(Step(kind, str(id(block))))
