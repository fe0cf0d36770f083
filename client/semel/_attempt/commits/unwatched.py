"""Detects uncommitted writes on connections whose drivers give no signal when they commit.

Only the connections among a call's arguments are checked. The work's success cannot wait for such a
commit, so returning with writes open on one is an error. That holds in the caller's transaction
too, where only SQLite can tell the work's writes from the caller's.
"""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

from semel._attempt.commits.handles import lineage, unwrapped
from semel._attempt.commits.transactions import POSTGRES_ABORTED, POSTGRES_OPEN

Check = Callable[[], object]
"""A function, made as work starts, that says later whether it left writes uncommitted."""

_MYSQL_IN_TRANSACTION = 1
# psycopg2 shows no statements, and a read opens a transaction too. Only a write takes these locks.
_WRITE_LOCKS = """SELECT FROM pg_locks LEFT JOIN pg_class ON pg_class.oid = relation
    WHERE pid = pg_backend_pid() AND locktype = 'relation' AND relkind IS DISTINCT FROM 'S'
    AND mode NOT IN ('AccessShareLock', 'RowShareLock')"""


def _sqlite(connection: Any) -> Check | None:
    if getattr(connection, "autocommit", None) is False:  # A commit opens the next transaction.
        return None
    before = connection.total_changes
    return lambda: connection.in_transaction and connection.total_changes != before


def _psycopg2(connection: Any) -> Check:
    def left_open() -> bool:
        if (status := connection.get_transaction_status()) != POSTGRES_OPEN:
            return bool(status == POSTGRES_ABORTED)
        with closing(connection.cursor()) as cursor:
            cursor.execute(_WRITE_LOCKS)
            return bool(cursor.rowcount)

    return left_open


def _asyncpg(connection: Any) -> Check:
    return lambda: connection.is_in_transaction()


def _mysql(connection: Any) -> Check:
    # The driver does not take the status from the reply to a read.
    return lambda: connection.open and connection.server_status & _MYSQL_IN_TRANSACTION


def _cursor(cursor: Any) -> Check | None:
    return _start(cursor.connection)


_STARTS = {
    "sqlite3.Connection": _sqlite,
    "aiosqlite.Connection": _sqlite,
    "psycopg2.connection": _psycopg2,
    "asyncpg.Connection": _asyncpg,
    "asyncpg.PoolConnectionProxy": _asyncpg,
    "pymysql.Connection": _mysql,
    "sqlite3.Cursor": _cursor,
    "psycopg2.cursor": _cursor,
    "pymysql.Cursor": _cursor,
}


def _start(argument: object) -> Check | None:
    for known in lineage(handle := unwrapped(argument)).intersection(_STARTS):
        with suppress(Exception):  # It is closed, which the work will find out.
            return _STARTS[known](handle)
    return None


def checks_for(arguments: Iterable[object]) -> list[Check]:
    return list(filter(None, map(_start, arguments)))


def any_left_open(checks: list[Check]) -> bool:
    for check in checks:
        with suppress(Exception):  # The work has closed it.
            if check():
                return True
    return False
