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
        try:
            value = method(cursor, *args, **kwargs)
        except Exception as error:
            transactions.failed(connection, connection.vendor, error)
            raise
        sql = args[0] if args else kwargs.get("sql")
        postgres = connection.vendor == "postgresql"
        is_text = isinstance(sql, str) and not is_procedure
        steps = steps_of(str(sql)) if is_text else (CALL if postgres else WRITE,)
        if transactions.executed(connection, steps, True) and postgres:
            with connection.connection.cursor() as probe:
                if finish(postgres_has_writes(BLOCKING, probe.execute, probe)):
                    transactions.wrote(connection)
        return value

    return watched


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
        transactions.ended(connection, committed=commits)
        return value

    return watched
