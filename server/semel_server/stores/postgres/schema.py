"""Bringing a database's schema up to date."""

import contextlib
import re
import socket
from collections.abc import Callable, Iterator

import psycopg

from semel_server.core.errors import ConfigError, StoreError
from semel_server.stores import migrations
from semel_server.stores.base import OutageError
from semel_server.stores.postgres.connect import Connection, Hosts, describe
from semel_server.stores.watchdog import Watchdog

_PACKAGE = "semel_server.stores.postgres"
# Failures to connect that waiting will not mend. libpq gives them no code, only these words.
_MISTAKE = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|permission denied"
    r"|not permitted|no such (database|user)|certificate|does not support SSL|invalid .*value"
    r"|unsupported startup parameter|unrecognized configuration|codec"
)
# A transaction's lock, not a session's, so that it works behind a pooler. The number is "semel".
_LOCK = "SELECT pg_advisory_xact_lock(495622645100)"
# So that an attempt that was given up neither waits for a lock nor keeps one.
_LIMITS = (
    "SELECT set_config(name, %s, true)"
    " FROM unnest('{lock_timeout,idle_in_transaction_session_timeout}'::text[]) name"
)
# Opening may take as long as this many calls to the store.
_CALLS_TO_OPEN = 5
_LEDGER = (
    "CREATE TABLE IF NOT EXISTS semel_migrations"
    " (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
)
_MARKS_IN_LEDGER = -1
_LACKING = (
    "SELECT string_agg(privilege || ' on ' || name, ', ')"
    " FROM unnest('{semel_records,semel_notes,semel_marks}'::text[]) name,"
    " unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege"
    " WHERE NOT has_table_privilege(to_regclass(name), privilege)"
)


async def lacking_rights(connection: Connection) -> str:
    """What the role may not do to the tables that exist, and would need to."""
    ((lacking,),) = await (await connection.execute(_LACKING)).fetchall()
    return f"the role lacks {lacking}" if lacking else ""


async def pending(connection: Connection) -> list[tuple[int, str]]:
    """The number and SQL of each migration that the database still needs."""
    applied = 0
    cursor = await connection.execute("SELECT to_regclass('semel_migrations') IS NOT NULL")
    if await cursor.fetchone() == (True,):
        cursor = await connection.execute("SELECT version FROM semel_migrations")
        rows = await cursor.fetchall()
        applied = max(
            [migrations.MARKS if n == _MARKS_IN_LEDGER else n for (n,) in rows], default=0
        )
    return migrations.pending(_PACKAGE, applied)


async def migrate(hosts: Hosts) -> bool:
    """Apply what is pending in one transaction. Returns whether that created the store.

    Servers that start together take turns.
    """
    try:
        connection = await hosts.connect()
    except StoreError as error:
        kind = ConfigError if _MISTAKE.search(str(error)) else OutageError
        raise kind(f"store: {error}") from None
    seconds = _CALLS_TO_OPEN * hosts.timings.store_call
    try:
        with cut_off_after(connection, seconds, _outage):
            async with connection:
                await connection.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED)
                async with connection.transaction():
                    await connection.execute(_LIMITS, [f"{seconds * 900:.0f}ms"])
                    return await _apply_pending(connection)
    except psycopg.Error as error:
        passing = psycopg.OperationalError, psycopg.errors.IdleInTransactionSessionTimeout
        kind = OutageError if isinstance(error, passing) else ConfigError
        raise kind(f"store: cannot migrate the schema: {describe(error)}") from None


async def _apply_pending(connection: Connection) -> bool:
    if lacking := await lacking_rights(connection):
        raise ConfigError(f"store: {lacking}")
    # Checked first, so that a role without the right to create tables can serve.
    if not await pending(connection):
        return False
    await connection.execute(_LOCK)
    await connection.execute(_LEDGER)
    scripts = dict(await pending(connection))
    for number, sql in scripts.items():
        await connection.execute(sql.encode())
        recorded = _MARKS_IN_LEDGER if number == migrations.MARKS else number
        await connection.execute("INSERT INTO semel_migrations VALUES (%s)", [recorded])
    await connection.execute("SELECT semel_commit_durably()")
    return 1 in scripts


def _outage(cause: str) -> OutageError:
    return OutageError(f"store: {cause}")


@contextlib.contextmanager
def cut_off_after(
    connection: Connection, seconds: float, error: Callable[[str], Exception]
) -> Iterator[None]:
    """Cuts the socket, because a cursor that is cancelled goes on waiting for a frozen server."""

    def cut() -> None:
        with contextlib.suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)

    with socket.socket(fileno=socket.dup(connection.fileno())) as line:
        watchdog = Watchdog(seconds, cut)
        try:
            yield
        except psycopg.Error:
            if watchdog.expired:
                raise error(f"Postgres: no answer in {seconds:g} s") from None
            raise
        finally:
            watchdog.cancel()
