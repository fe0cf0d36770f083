"""Bringing a database's schema up to date."""

import psycopg

from semel_server.core.errors import ConfigError, StoreError
from semel_server.stores import migrations
from semel_server.stores.postgres.connect import Connection, Hosts, describe

# A transaction's lock, not a session's, so that it works behind a pooler. The number is "semel".
_LOCK = "SELECT pg_advisory_xact_lock(495622645100)"
_LEDGER = (
    "CREATE TABLE IF NOT EXISTS semel_migrations"
    " (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
)
_LACKING = (
    "SELECT string_agg(privilege || ' on ' || name, ', ')"
    " FROM unnest('{semel_records,semel_notes}'::text[]) name,"
    " unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege"
    " WHERE NOT has_table_privilege(to_regclass(name), privilege)"
)


async def lacking_rights(connection: Connection) -> str:
    """What the role may not do to the tables that exist, and would need to."""
    ((lacking,),) = await (await connection.execute(_LACKING)).fetchall()
    return f"the role lacks {lacking}" if lacking else ""


async def pending(connection: Connection) -> list[tuple[int, str]]:
    """The migrations that the database still needs."""
    applied = 0
    cursor = await connection.execute("SELECT to_regclass('semel_migrations') IS NOT NULL")
    if await cursor.fetchone() == (True,):
        cursor = await connection.execute("SELECT version FROM semel_migrations")
        applied = max((version for (version,) in await cursor.fetchall()), default=0)
    return migrations.pending("semel_server.stores.postgres", applied)


async def migrate(hosts: Hosts) -> None:
    """Apply pending migrations in one transaction. Servers that start together take turns."""
    try:
        async with await hosts.connect() as connection:
            if lacking := await lacking_rights(connection):
                raise StoreError(lacking)
            # Checked first, so that a role without the right to create tables can serve.
            if not await pending(connection):
                return
            await connection.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED)
            async with connection.transaction():
                await connection.execute(_LOCK)
                await connection.execute(_LEDGER)
                for number, sql in await pending(connection):
                    await connection.execute(sql.encode())
                    await connection.execute("INSERT INTO semel_migrations VALUES (%s)", [number])
                await connection.execute("SELECT semel_commit_durably()")
    except StoreError as error:
        raise ConfigError(f"store: {error}") from None
    except psycopg.Error as error:
        raise ConfigError(f"store: cannot migrate the schema: {describe(error)}") from None
