"""Bringing a database's schema up to date."""

import contextlib
import re
import socket
from collections.abc import Callable, Iterator
from importlib.resources import files
from typing import LiteralString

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
# Version 0.2 runs on a store that has these migrations, but refuses any number above 1.
_IN_LEDGER = {migrations.MARKS: -1, 3: -2}
_FROM_LEDGER = {recorded: number for number, recorded in _IN_LEDGER.items()}
# Whether Citus has the current schema, and whether it runs calls on that schema's worker.
_ON_CITUS = """SELECT
    EXISTS (SELECT FROM pg_dist_schema WHERE schemaid = current_schema()::regnamespace),
    bool_and(o.colocationid IS NOT NULL)
    FROM pg_proc p LEFT JOIN pg_dist_object o ON o.classid = p.tableoid AND o.objid = p.oid
    WHERE p.pronamespace = current_schema()::regnamespace AND p.proconfig IS NOT NULL"""
_HIDING_WARNINGS = (
    "SELECT name FROM pg_settings WHERE setting = 'error'"
    " AND name IN ('client_min_messages', 'citus.worker_min_messages')"
)
_LACKING = (
    "SELECT string_agg(privilege || ' on ' || name, ', ')"
    " FROM unnest('{semel_records,semel_notes,semel_marks}'::text[]) name,"
    " unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege"
    " WHERE NOT has_table_privilege(to_regclass(name), privilege)"
)
# Whether the table is logged, and whether one unique index covers every row, by its id alone. That
# of a partitioned table covers its partitions. That of any other leaves out the tables below it.
_RECORDS_TABLE = """SELECT
    c.relpersistence = 'p' AND NOT EXISTS (
        SELECT FROM pg_partition_tree(c.oid) t JOIN pg_class p ON p.oid = t.relid
        WHERE p.relpersistence <> 'p'),
    (c.relkind = 'p' OR NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)) AND EXISTS (
        SELECT FROM pg_index i JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = 'id'
        WHERE i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indpred IS NULL
            AND i.indnkeyatts = 1 AND i.indkey[0] = a.attnum)
    FROM pg_class c WHERE c.oid = to_regclass('semel_records')"""


async def table_fault(connection: Connection) -> str:
    """How the table of records has been changed so that a key could run twice, if it has."""
    cursor = await connection.execute(_RECORDS_TABLE)
    is_logged, is_unique = await cursor.fetchone() or (True, True)
    if not is_unique:
        return (
            "semel_records has no unique key on id alone, so a key can have two owners. Give it"
            " PRIMARY KEY (id), and partition it by nothing but id"
        )
    if not is_logged:
        return (
            "semel_records is unlogged, so a crash empties it and its keys run again. Run ALTER"
            " TABLE semel_records SET LOGGED"
        )
    return ""


async def lacking_rights(connection: Connection) -> str:
    """What the role may not do to the tables that exist, and would need to."""
    ((lacking,),) = await (await connection.execute(_LACKING)).fetchall()
    return f"the role lacks {lacking}" if lacking else ""


async def pending(connection: Connection) -> list[tuple[int, str]]:
    """The number and SQL of each migration that the database still needs."""
    applied = 0
    if await _is_true(connection, "SELECT to_regclass('semel_migrations') IS NOT NULL"):
        cursor = await connection.execute("SELECT version FROM semel_migrations")
        rows = await cursor.fetchall()
        applied = max([_FROM_LEDGER.get(n, int(n)) for (n,) in rows], default=0)
    return migrations.pending(_PACKAGE, applied)


def opening_error(error: StoreError) -> ConfigError:
    return (ConfigError if _MISTAKE.search(str(error)) else OutageError)(f"store: {error}")


async def migrate(hosts: Hosts, schema: str = "", *, distributes: bool = False) -> bool:
    """Apply what is pending in one transaction. Returns whether that created the store.

    Servers that start together take turns. `schema` is a shard's. If the database has Citus, a new
    shard is distributed, and with `distributes` so is one that has rows to copy.
    """
    try:
        connection = await hosts.connect()
    except StoreError as error:
        raise opening_error(error) from None
    seconds = _CALLS_TO_OPEN * hosts.timings.store_call
    try:
        with cut_off_after(connection, seconds, _outage):
            async with connection:
                await connection.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED)
                async with connection.transaction():
                    await connection.execute(_LIMITS, [f"{seconds * 900:.0f}ms"])
                    if schema:
                        return await _prepare_shard(connection, schema, distributes)
                    return 1 in await _apply_pending(connection)
    except psycopg.Error as error:
        passing = psycopg.OperationalError, psycopg.errors.IdleInTransactionSessionTimeout
        kind = OutageError if isinstance(error, passing) else ConfigError
        raise kind(f"store: cannot migrate the schema: {describe(error)}") from None


async def _apply_pending(connection: Connection, schema: str = "") -> list[int]:
    if fault := await lacking_rights(connection) or await table_fault(connection):
        raise ConfigError(f"store: {fault}")
    # Checked first, so that a role without the right to create tables can serve.
    if not await pending(connection):
        return []
    await connection.execute(_LOCK)
    if schema and not await _is_true(connection, "SELECT current_schema() IS NOT NULL"):
        await connection.execute(f"CREATE SCHEMA {schema}".encode())
    await connection.execute(_LEDGER)
    scripts = dict(await pending(connection))
    for number, sql in scripts.items():
        await connection.execute(sql.encode())
        recorded = _IN_LEDGER.get(number, number)
        await connection.execute("INSERT INTO semel_migrations VALUES (%s)", [recorded])
    await connection.execute("SELECT semel_commit_durably()")
    return list(scripts)


async def _prepare_shard(connection: Connection, schema: str, distributes: bool) -> bool:
    await connection.execute(f"SET LOCAL search_path = {schema}".encode())
    has_citus = await uses_citus(connection)
    if has_citus:
        if hiding := await (await connection.execute(_HIDING_WARNINGS)).fetchone():
            raise ConfigError(
                f"store: set {hiding[0]} to warning or lower, so that Semel hears of a commit that"
                " has not reached a worker's standby"
            )
        # One connection to each worker, or Citus cannot change functions and tables together.
        await connection.execute("SET LOCAL citus.multi_shard_modify_mode = sequential")
        await connection.execute("SET LOCAL citus.enable_schema_based_sharding = off")
    if applied := await _apply_pending(connection, schema):
        await connection.execute(_script("shard.sql"))
    if has_citus:
        ((distributed, delegated),) = await (await connection.execute(_ON_CITUS)).fetchall()
        if (applied or not delegated) if distributed else (distributes or 1 in applied):
            await connection.execute(_LOCK)
            await connection.execute(_script("citus.sql"))
    return 1 in applied


async def uses_citus(connection: Connection) -> bool:
    return await _is_true(connection, "SELECT to_regclass('pg_catalog.pg_dist_schema') IS NOT NULL")


async def _is_true(connection: Connection, sql: LiteralString) -> bool:
    return await (await connection.execute(sql)).fetchone() == (True,)


def _script(name: str) -> bytes:
    return (files(_PACKAGE) / name).read_bytes()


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
