"""Watches Django's connections for writes, commits and rollbacks."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.transaction import Atomic, TransactionManagementError, get_connection

from semel._attempt.commits import transactions
from semel._attempt.commits.handles import unwrapped
from semel._attempt.commits.statements import WRITE, SqlStep, steps_of
from semel._attempt.commits.transactions import End, open_transactions

Method = Callable[..., Any]


def install() -> None:
    if not hasattr(Atomic(None, True, False), "_from_testcase"):
        raise AttributeError("Atomic has no _from_testcase")
    for name in ("execute", "executemany", "callproc"):
        setattr(CursorWrapper, name, _statement(getattr(CursorWrapper, name), name))
    for name in ("commit", "rollback", "close"):
        setattr(BaseDatabaseWrapper, name, _ending(getattr(BaseDatabaseWrapper, name), name))
    block: Any = Atomic
    block.__exit__ = _leaving_block(block.__exit__)
    connection: Any = BaseDatabaseWrapper
    connection.set_rollback = _asking_for_rollback(connection.set_rollback)
    connection.on_commit = _deferring(connection.on_commit)


def _deferring(method: Method) -> Method:
    """Wraps `on_commit` so that registering a hook counts as a write.

    A rollback drops what the work left to a hook, such as sending a task.
    """

    @wraps(method)
    def watched(connection: BaseDatabaseWrapper, *args: Any, **kwargs: Any) -> None:
        method(connection, *args, **kwargs)
        if connection.in_atomic_block and transactions.watching(connection):
            _executed(connection, None, None, False)

    return watched


def _asking_for_rollback(method: Method) -> Method:
    @wraps(method)
    def watched(connection: BaseDatabaseWrapper, rollback: bool) -> None:
        method(connection, rollback)
        if transaction := open_transactions.get(id(connection)):
            transaction.rollback_asked = rollback

    return watched


def _leaving_block(method: Method) -> Method:
    """Wraps `Atomic.__exit__` to detect a silent rollback.

    A block in which a database error was caught rolls back, and raises nothing.
    """

    @wraps(method)
    def watched(block: Atomic, exc_type: object, exc_value: object, traceback: object) -> Any:
        connection: Any = get_connection(block.using) if open_transactions else None
        if (transaction := open_transactions.get(id(connection))) is None:
            return method(block, exc_type, exc_value, traceback)
        if connection.needs_rollback:
            transaction.silent = exc_type is None and not transaction.rollback_asked
        try:
            return method(block, exc_type, exc_value, traceback)
        finally:
            transaction.silent = False
            transaction.rollback_asked &= connection.needs_rollback

    return watched


def _statement(method: Method, name: str) -> Method:
    @wraps(method)
    def watched(cursor: CursorWrapper, *args: Any, **kwargs: Any) -> Any:
        connection: Any = cursor.db
        if not transactions.watching(connection):
            return method(cursor, *args, **kwargs)
        if _in_test_case(connection):
            transactions.in_django_tests.add(id(getattr(connection.connection, "pgconn", None)))
        try:
            value = method(cursor, *args, **kwargs)
        except Exception as error:
            transactions.failed(connection, connection.vendor, error, connection.connection)
            raise
        sql = None if name == "callproc" else args[0] if args else kwargs.get("sql")
        _executed(connection, cursor.cursor, sql, name == "executemany")
        return value

    return watched


@transactions.observer
def _executed(connection: Any, cursor: Any, sql: object, many: bool) -> None:
    vendor = connection.vendor
    if hasattr(sql, "as_string"):  # Composed with psycopg's `sql` module.
        sql = sql.as_string(unwrapped(cursor))
    steps: tuple[SqlStep, ...] = (WRITE,)
    if isinstance(sql, str):
        steps = steps_of(sql, transactions.changed_rows(cursor, vendor, many))
    if steps or id(connection) in open_transactions:
        in_transaction = _in_transaction(connection)
        transactions.executed(connection, vendor, steps, in_transaction)
        if not in_transaction:  # The savepoint that stood in for one has been released.
            transactions.ended(connection, "commit")


def _in_test_case(connection: Any) -> bool:
    return bool(connection.atomic_blocks and connection.atomic_blocks[0]._from_testcase)


def _in_transaction(connection: Any) -> bool:
    """Whether the connection is in a transaction, not counting a TestCase's own.

    Those never commit, and stand for a connection with none open.
    """
    if not _in_test_case(connection):
        return not connection.autocommit
    inner = zip(connection.atomic_blocks[1:], connection.savepoint_ids, strict=False)
    return any(savepoint and not block._from_testcase for block, savepoint in inner)


def _ending(method: Method, name: str) -> Method:
    @wraps(method)
    def watched(connection: Any, *args: Any, **kwargs: Any) -> Any:
        if transactions.in_django_tests:
            transactions.in_django_tests.discard(id(getattr(connection.connection, "pgconn", None)))
        # A block whose connection is closed ends without a commit, and raises nothing.
        end: End = "silent rollback" if connection.in_atomic_block else "rollback"
        try:
            value = method(connection, *args, **kwargs)
        except TransactionManagementError:  # It was refused, and the transaction goes on.
            raise
        except BaseException:
            transactions.ended(connection, "failed commit" if name == "commit" else end)
            raise
        transactions.ended(connection, "commit" if name == "commit" else end)
        return value

    return watched
