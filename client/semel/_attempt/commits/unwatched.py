"""Connections among a call's arguments whose drivers give no signal when they commit.

The work's success cannot wait for such a commit, so leaving writes open on one is an error.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from semel._attempt.commits.statements import connection_has_writes
from semel._attempt.commits.transactions import POSTGRES_ABORTED, POSTGRES_OPEN

Check = Callable[[], object]
"""Made as the work starts. It says afterwards whether the work left writes uncommitted."""

_MYSQL_IN_TRANSACTION = 1


def _sqlite(connection: Any) -> Check | None:
    if getattr(connection, "autocommit", None) is False:  # A commit opens the next transaction.
        return None
    before = connection.total_changes
    return lambda: connection.in_transaction and connection.total_changes != before


def _psycopg2(connection: Any) -> Check | None:
    def left_open() -> bool:
        status = connection.get_transaction_status()
        # A read opens a transaction too.
        return bool(status == POSTGRES_ABORTED) or (
            status == POSTGRES_OPEN and connection_has_writes(connection, connection)
        )

    return None if connection.get_transaction_status() else left_open


def _asyncpg(connection: Any) -> Check | None:
    return None if connection.is_in_transaction() else connection.is_in_transaction


def _mysql(connection: Any) -> Check | None:
    def is_open() -> object:  # The driver does not take this from the reply to a read.
        return connection.open and connection.server_status & _MYSQL_IN_TRANSACTION

    return None if is_open() else is_open


_DRIVERS = {
    "sqlite3": _sqlite,
    "aiosqlite": _sqlite,
    "psycopg2": _psycopg2,
    "asyncpg": _asyncpg,
    "pymysql": _mysql,
}


@lru_cache(maxsize=1024)
def _starter(kind: type) -> Callable[[Any], Check | None] | None:
    for base in kind.__mro__:
        package, name = str(base.__module__).partition(".")[0], base.__name__.lower()
        if name.endswith("objectproxy"):  # Tracing wraps connections in these.
            return lambda proxy: _start(proxy.__wrapped__)
        if (start := _DRIVERS.get(package)) is not None:
            if name in ("connection", "poolconnectionproxy"):
                return start
            if name == "cursor":
                return lambda cursor: _start(cursor.connection)
    return None


def _start(argument: object) -> Check | None:
    kind: type = type(argument)
    if start := _starter(kind):
        with suppress(Exception):  # It is closed, which the work will find out.
            return start(argument)
    return None


def checks_for(arguments: Iterable[object]) -> list[Check]:
    return list(filter(None, map(_start, arguments)))


def any_left_open(checks: list[Check]) -> bool:
    for check in checks:
        with suppress(Exception):  # The work has closed it.
            if check():
                return True
    return False
