"""Watches psycopg 3's connections, blocking and async.

A transaction is known by its `pgconn`, which a tracer's proxy shares with the real connection.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.transaction import BaseTransaction

from semel._attempt.commits import transactions
from semel._attempt.commits.statements import WRITE, SqlStep, refuse_commit, steps_of
from semel._attempt.commits.transactions import End, open_transactions

Method = Callable[..., Any]

_OPEN = (TransactionStatus.INTRANS, TransactionStatus.INERROR)

awaiting_receipt: list[object] = []
"""The `pgconn`s that must not be sent a COMMIT. psycopg has no hook of its own for this."""


def install() -> None:
    # The class says which methods are async. One that tracing has wrapped may not look it.
    for cursor, connection, suspends in (
        (psycopg.Cursor, psycopg.Connection, False),
        (psycopg.AsyncCursor, psycopg.AsyncConnection, True),
    ):
        for name in ("execute", "executemany"):
            setattr(cursor, name, _statement(getattr(cursor, name), suspends, name))
        for name in ("copy", "stream"):
            setattr(cursor, name, _statement(getattr(cursor, name), False, "stream"))
        for name in ("commit", "tpc_commit", "rollback", "tpc_rollback", "close"):
            end: End = "commit" if name.endswith("commit") else "rollback"
            setattr(connection, name, _ending(getattr(connection, name), suspends, end))
    # Not `__exit__`, which a block that is open already has looked up and would never call.
    block: Any = BaseTransaction
    block._enter_gen = _entering_block(block._enter_gen)
    block._exit_gen = _leaving_block(block._exit_gen, psycopg.Pipeline._sync_gen)


def _watching(pgconn: object) -> bool:
    return transactions.watching(pgconn) and id(pgconn) not in transactions.in_django_tests


def _statement(method: Method, suspends: bool, name: str) -> Method:
    @wraps(method)
    def watched(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        if awaiting_receipt and cursor.connection.pgconn in awaiting_receipt:
            refuse_commit(_text(cursor, args, kwargs), "postgresql")
        try:
            value = method(cursor, *args, **kwargs)
        except BaseException:
            _failed(cursor.connection.pgconn)
            raise
        if _watching(pgconn := cursor.connection.pgconn):
            _executed(pgconn, cursor, name, args, kwargs)
        return value

    @wraps(method)
    async def watched_async(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        if awaiting_receipt and cursor.connection.pgconn in awaiting_receipt:
            refuse_commit(_text(cursor, args, kwargs), "postgresql")
        try:
            value = await method(cursor, *args, **kwargs)
        except BaseException:
            _failed(cursor.connection.pgconn)
            raise
        if _watching(pgconn := cursor.connection.pgconn):
            _executed(pgconn, cursor, name, args, kwargs)
        return value

    return watched_async if suspends else watched


def _text(cursor: Any, args: Any, kwargs: Any) -> str | None:
    query = args[0] if args else kwargs.get("query", kwargs.get("statement"))
    if isinstance(query, str):
        return query
    if isinstance(query, psycopg.sql.Composable):
        query = query.as_bytes(cursor)
    return query.decode(errors="replace") if isinstance(query, bytes) else None


@transactions.observer
def _executed(pgconn: Any, cursor: Any, name: str, args: Any, kwargs: Any) -> None:
    query = _text(cursor, args, kwargs)
    # A statement that is yet to be streamed, or is in a pipeline, has no status or count yet.
    queued = name == "stream" or pgconn.pipeline_status
    rows = cursor.rowcount if name == "execute" and not queued else -1
    if not (steps := (WRITE,) if query is None else steps_of(query, rows)):
        return
    in_transaction = pgconn.transaction_status == TransactionStatus.INTRANS
    if queued:
        in_transaction |= (
            not cursor.connection.autocommit or cursor.connection._num_transactions > 0
        )
    elif cursor.statusmessage == "ROLLBACK" and (transaction := open_transactions.get(id(pgconn))):
        transaction.aborted = True  # So that a COMMIT with this answer is not believed.
    transactions.executed(pgconn, "postgresql", steps, in_transaction)


def _failed(pgconn: Any, end: End = "failed commit") -> None:
    """Reports the transaction as ended if the connection is no longer in it.

    A COMMIT statement that fails ends the transaction, and so does a broken connection.
    """
    if pgconn.transaction_status in (TransactionStatus.IDLE, TransactionStatus.UNKNOWN):
        transactions.ended(pgconn, end)


def _ending(method: Method, suspends: bool, end: End) -> Method:
    @wraps(method)
    def watched(connection: Any, *args: Any, **kwargs: Any) -> Any:
        with _ends(connection.pgconn, end):
            return method(connection, *args, **kwargs)

    @wraps(method)
    async def watched_async(connection: Any, *args: Any, **kwargs: Any) -> Any:
        with _ends(connection.pgconn, end):
            return await method(connection, *args, **kwargs)

    return watched_async if suspends else watched


@contextmanager
def _ends(pgconn: Any, end: End) -> Iterator[None]:
    """Surrounds a call that may end the transaction, and reports the end if it does.

    Releasing a savepoint does not end it, and nor does a call that psycopg refuses.
    """
    if transaction := open_transactions.get(id(pgconn)):
        transaction.aborted = pgconn.transaction_status == TransactionStatus.INERROR
    try:
        yield
    except BaseException:
        end = "failed commit" if end == "commit" else end
        raise
    finally:
        if transaction and pgconn.transaction_status not in _OPEN:
            transaction.ended(end)


def _entering_block(method: Method) -> Method:
    @wraps(method)
    def watched(block: Any, *args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        value = yield from method(block, *args, **kwargs)
        _mark(block.pgconn, "savepoint", block)
        return value

    return watched


def _leaving_block(method: Method, sync: Method) -> Method:
    @wraps(method)
    def watched(block: Any, error_type: object, *args: Any) -> Generator[Any, Any, Any]:
        if id(pgconn := block.pgconn) not in open_transactions:
            return (yield from method(block, error_type, *args))
        if error_type is None and not block.force_rollback:
            with _ends(pgconn, "commit"):
                value = yield from method(block, error_type, *args)
                # The COMMIT is only queued. psycopg's own next step is to wait for it.
                if pgconn.pipeline_status:
                    yield from sync(block.connection._pipeline)
        else:
            try:
                value = yield from method(block, error_type, *args)
            finally:
                _mark(pgconn, "rollback to", block)
                _failed(pgconn, "rollback")
        _mark(pgconn, "release", block)
        return value

    return watched


def _mark(pgconn: object, kind: Any, block: object) -> None:
    if transaction := open_transactions.get(id(pgconn)):
        transaction.apply(SqlStep(kind, str(id(block))))
