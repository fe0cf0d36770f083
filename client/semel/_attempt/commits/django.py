"""Watches Django's connections."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.transaction import TransactionManagementError

from semel._attempt.commits import transactions
from semel._attempt.commits.statements import CALL, WRITE, postgres_has_writes, steps_of
from semel._transport.sync_async import BLOCKING, finish

Method = Callable[..., Any]


def install() -> None:
    for name in ("execute", "executemany", "callproc"):
        setattr(CursorWrapper, name, _statement(getattr(CursorWrapper, name), name == "callproc"))
    for name in ("commit", "rollback", "close"):
        method = getattr(BaseDatabaseWrapper, name)
        setattr(BaseDatabaseWrapper, name, _ending(method, commits=name == "commit"))


def _statement(method: Method, is_procedure: bool) -> Method:
    @wraps(method)
    def watched(cursor: CursorWrapper, *args: Any, **kwargs: Any) -> Any:
        connection = cursor.db
        if connection.autocommit or not transactions.watching(connection):
            return method(cursor, *args, **kwargs)
        postgres = connection.vendor == "postgresql"
        in_transaction = _in_transaction(connection, postgres)
        try:
            value = method(cursor, *args, **kwargs)
        except Exception as error:
            transactions.failed(connection, connection.vendor, error)
            raise
        sql = args[0] if args else kwargs.get("sql")
        is_text = isinstance(sql, str) and not is_procedure
        steps = steps_of(str(sql)) if is_text else (CALL if postgres else WRITE,)
        in_doubt = transactions.executed(connection, steps, in_transaction)
        if not in_transaction:  # The savepoint that stood in for one has been released.
            transactions.ended(connection, committed=True)
        elif in_doubt and postgres and not transactions.watched_below(connection.connection):
            with connection.connection.cursor() as probe:
                if finish(postgres_has_writes(BLOCKING, probe.execute, probe)):
                    transactions.wrote(connection)
        return value

    return watched


def _in_transaction(connection: Any, postgres: bool) -> bool:
    """A TestCase's own transactions never commit, and stand for a connection with none open."""
    blocks = getattr(connection, "atomic_blocks", [])  # Django has had them since 4.1.
    in_test = bool(blocks) and blocks[0]._from_testcase
    if postgres and in_test:
        transactions.in_django_tests.add(connection.connection)
    inner = zip(blocks[1:], connection.savepoint_ids, strict=False)
    return not in_test or any(savepoint and not block._from_testcase for block, savepoint in inner)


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
        if connection.vendor == "postgresql" and connection.connection is not None:
            transactions.in_django_tests.discard(connection.connection)
        transactions.ended(connection, committed=commits)
        return value

    return watched
