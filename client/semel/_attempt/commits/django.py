"""Watches Django's connections."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django import VERSION
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.transaction import Atomic, TransactionManagementError, get_connection

from semel._attempt.commits import transactions
from semel._attempt.commits.statements import CALL, WRITE, steps_of

Method = Callable[..., Any]


def install() -> None:
    if VERSION >= (4, 1) and not hasattr(Atomic(None, True, False), "_from_testcase"):
        raise AttributeError("Atomic has no _from_testcase")
    for name in ("execute", "executemany", "callproc"):
        setattr(CursorWrapper, name, _statement(getattr(CursorWrapper, name), name == "callproc"))
    for name in ("commit", "rollback", "close"):
        method = getattr(BaseDatabaseWrapper, name)
        setattr(BaseDatabaseWrapper, name, _ending(method, commits=name == "commit"))
    for kind, name, wrap in (
        (Atomic, "__exit__", _leaving_block),
        (BaseDatabaseWrapper, "set_rollback", _asking_for_rollback),
        (BaseDatabaseWrapper, "on_commit", _deferring),
    ):
        setattr(kind, name, wrap(getattr(kind, name)))


def _deferring(method: Method) -> Method:
    """What the work leaves to a commit hook, such as sending a task, a rollback drops."""

    @wraps(method)
    def watched(connection: BaseDatabaseWrapper, *args: Any, **kwargs: Any) -> None:
        method(connection, *args, **kwargs)
        if connection.in_atomic_block:
            _deferred(connection)

    return watched


@transactions.observer
def _deferred(connection: Any) -> None:
    if _in_transaction(connection):
        transactions.wrote(connection)


def _asking_for_rollback(method: Method) -> Method:
    @wraps(method)
    def watched(connection: BaseDatabaseWrapper, rollback: bool) -> None:
        method(connection, rollback)
        if transaction := transactions.open_transactions.get(id(connection)):
            transaction.rollback_asked = rollback

    return watched


def _leaving_block(method: Method) -> Method:
    """A block in which a database error was caught rolls back, and raises nothing."""

    @wraps(method)
    def watched(block: Atomic, exc_type: object, exc_value: object, traceback: object) -> Any:
        connection: Any = get_connection(block.using) if transactions.open_transactions else None
        if (transaction := transactions.open_transactions.get(id(connection))) is None:
            return method(block, exc_type, exc_value, traceback)
        if connection.needs_rollback:
            transaction.unnoticed = exc_type is None and not transaction.rollback_asked
        try:
            return method(block, exc_type, exc_value, traceback)
        finally:
            transaction.unnoticed = False
            transaction.rollback_asked &= connection.needs_rollback

    return watched


def _statement(method: Method, is_procedure: bool) -> Method:
    @wraps(method)
    def watched(cursor: CursorWrapper, *args: Any, **kwargs: Any) -> Any:
        connection = cursor.db
        if connection.autocommit or not transactions.watching(connection):
            return method(cursor, *args, **kwargs)
        _note_test_case(connection)
        try:
            value = method(cursor, *args, **kwargs)
        except Exception as error:
            _failed(connection, error)
            raise
        _executed(connection, None if is_procedure else args[0] if args else kwargs.get("sql"))
        return value

    return watched


@transactions.observer
def _note_test_case(connection: Any) -> None:
    if connection.vendor == "postgresql" and _in_test_case(connection):
        transactions.in_django_tests.add(connection.connection)


@transactions.observer
def _failed(connection: Any, error: Exception) -> None:
    transactions.failed(connection, connection.vendor, error, connection.connection)


@transactions.observer
def _executed(connection: Any, sql: object) -> None:
    postgres, in_transaction = connection.vendor == "postgresql", _in_transaction(connection)
    steps = steps_of(sql) if isinstance(sql, str) else (CALL if postgres else WRITE,)
    in_doubt = transactions.executed(connection, steps, in_transaction)
    if not in_transaction:  # The savepoint that stood in for one has been released.
        transactions.ended(connection, committed=True)
    elif in_doubt and postgres:
        transactions.settle_doubt(connection, connection.connection, connection.connection)


@transactions.observer
def _leave_test_case(connection: Any) -> None:
    if connection.connection is not None:
        transactions.in_django_tests.discard(connection.connection)


def _in_test_case(connection: Any) -> bool:
    blocks = getattr(connection, "atomic_blocks", None)  # Django has had them since 4.1.
    return bool(blocks and blocks[0]._from_testcase)


def _in_transaction(connection: Any) -> bool:
    """A TestCase's own transactions never commit, and stand for a connection with none open."""
    if not _in_test_case(connection):
        return True
    inner = zip(connection.atomic_blocks[1:], connection.savepoint_ids, strict=False)
    return any(savepoint and not block._from_testcase for block, savepoint in inner)


def _ending(method: Method, *, commits: bool) -> Method:
    @wraps(method)
    def watched(connection: BaseDatabaseWrapper, *args: Any, **kwargs: Any) -> Any:
        try:
            value = method(connection, *args, **kwargs)
        except TransactionManagementError:  # It was refused, and the transaction goes on.
            raise
        except BaseException:
            transactions.ended(connection, committed=False)
            raise
        if transactions.in_django_tests and connection.vendor == "postgresql":
            _leave_test_case(connection)
        transactions.ended(connection, committed=commits)
        return value

    return watched
