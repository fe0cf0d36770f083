"""What is particular to Postgres: durability, locks, plans and failover."""

import asyncio
import contextlib
import random

import psycopg
import pytest

from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.limits import FOREVER
from semel_server.stores import store_for
from semel_server.stores.base import INCARNATION, Mark, Proof
from tests.stores.rows import HIGHEST, LOWEST, delete, insert, numbers, read, replace, rid, write
from tests.support.patient import patient_timings, restore_defaults
from tests.support.pgbouncer import PgBouncer
from tests.support.waiting import eventually_async

WAITING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
BLOCKED = "SELECT 1 FROM pg_stat_activity WHERE datname = %s AND wait_event_type = 'Lock'"


def name_of(url):
    return url.rpartition("/")[2]


def both(first, second):
    return f"postgresql://postgres@{first.address},{second.address}/postgres"


def until_it_works(call):
    async def attempt():
        return [await call()]

    return eventually_async(attempt, 60, ignoring=StoreError)


@pytest.fixture(params=["direct", pytest.param("pgbouncer", marks=pytest.mark.extended)])
def url(request, database):
    if request.param == "direct":
        return database
    return request.getfixturevalue("pgbouncer").reroute(database)


async def test_servers_that_start_together_migrate_once(postgres, url, open_store):
    await asyncio.gather(*[open_store(url) for _ in range(8)])
    versions = postgres.sql("SELECT version FROM semel_migrations ORDER BY 1", url=url)
    assert versions == [(-2,), (-1,), (1,)]
    assert postgres.sql("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == [(0,)]


def partitioned(key, by, bounds):
    return (
        "ALTER TABLE semel_records RENAME TO old;"
        f"CREATE TABLE semel_records (LIKE old, PRIMARY KEY ({key})) PARTITION BY {by};"
        f"CREATE TABLE part PARTITION OF semel_records FOR VALUES {bounds}"
    )


NO_KEY = "ALTER TABLE semel_records DROP CONSTRAINT semel_records_pkey"
BY_TIME = partitioned("id, reap_at", "RANGE (reap_at)", "FROM (MINVALUE) TO (MAXVALUE)")
BY_ID = partitioned("id", "HASH (id)", "WITH (MODULUS 1, REMAINDER 0)")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (NO_KEY, "two owners"),
        (BY_TIME, "two owners"),
        (f"{NO_KEY}; CREATE UNIQUE INDEX ON semel_records (id) WHERE open", "two owners"),
        ("CREATE TABLE child () INHERITS (semel_records)", "two owners"),
        ("ALTER TABLE semel_records SET UNLOGGED", "unlogged"),
        (f"{BY_ID}; ALTER TABLE part SET UNLOGGED", "unlogged"),
    ],
    ids=["no key", "by time", "partial key", "inherited", "unlogged", "unlogged partition"],
)
async def test_a_table_that_would_let_a_key_run_twice_is_refused(
    change, complaint, postgres, database, open_store
):
    await open_store(database)
    postgres.sql(change, url=database)
    with pytest.raises(ConfigError, match=complaint):
        await open_store(database)


@pytest.mark.parametrize("change", [NO_KEY, BY_TIME], ids=["no key", "by time"])
async def test_a_running_server_inserts_nothing_once_the_key_is_gone(
    change, postgres, database, open_store
):
    store = await open_store(database)
    await write(store, insert(1))
    postgres.sql(change, url=database)
    for writes in ([insert(1)], [insert(1), insert(2)]):
        with pytest.raises(StoreError, match="no unique"):
            await write(store, *writes)


async def test_a_table_that_is_partitioned_by_id_serves(postgres, database, open_store):
    await open_store(database)
    postgres.sql(BY_ID, url=database)
    store = await open_store(database)
    await write(store, insert(1))
    assert await write(store, insert(1), insert(2)) == {1}


async def test_a_role_that_cannot_create_tables_serves_once_migrated(
    postgres, database, open_store
):
    role = name_of(database)
    postgres.sql(f"CREATE ROLE {role} LOGIN")
    postgres.sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC", url=database)
    limited = database.replace("postgres@", f"{role}@")
    with pytest.raises(ConfigError, match="cannot migrate the schema: permission denied"):
        await open_store(limited)
    await open_store(database)
    postgres.sql(
        f"GRANT ALL ON semel_records, semel_notes, semel_marks TO {role};"
        f"GRANT SELECT ON semel_migrations TO {role}",
        url=database,
    )
    assert await write(await open_store(limited), insert(1)) == set()


async def test_a_password_is_checked_as_typed_and_never_shown(make_postgres, open_store):
    server = make_postgres()
    server.sql("""CREATE ROLE "me@server" SUPERUSER LOGIN PASSWORD 'a/zq#?:%@ é'""")
    rules = "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
    (server.data / "pg_hba.conf").write_text(rules)
    server.restart()
    await open_store(f"postgresql://me@server:a/zq#?:%@ é@{server.address}/postgres")
    with pytest.raises(ConfigError, match="password authentication failed") as raised:
        await open_store(f"postgresql://me@server:zq@zq@{server.address}/postgres")
    assert "zq" not in str(raised.value)


@pytest.mark.parametrize(
    ("default", "used"), [("off", "on"), ("local", "on"), ("remote_apply", "remote_apply")]
)
async def test_commits_are_synchronous_whatever_the_default(
    postgres, url, open_store, default, used
):
    postgres.sql(f"ALTER DATABASE {name_of(url)} SET synchronous_commit = {default}")
    store = await open_store(url)
    # A deferred trigger runs at the commit, after every function has restored its settings.
    postgres.sql(
        "CREATE TABLE seen (setting text);"
        "CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        " INSERT INTO seen VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;"
        + "".join(
            f"CREATE CONSTRAINT TRIGGER see AFTER INSERT ON {table}"
            " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION see();"
            for table in ("semel_records", "semel_notes")
        ),
        url=url,
    )
    await write(store, insert(1))
    await store.put_note("name", "value", None)
    assert postgres.sql("SELECT * FROM seen", url=url) == [(used,), (used,)]


@pytest.mark.parametrize("isolate", [False, True])
async def test_a_commit_that_fails_after_its_rows_is_an_error(postgres, url, open_store, isolate):
    store = await open_store(url)
    store._pool._isolate = isolate
    postgres.sql(
        "CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN RAISE 'no'; END $$;"
        "CREATE CONSTRAINT TRIGGER fail AFTER INSERT ON semel_records"
        " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fail()",
        url=url,
    )
    with pytest.raises(StoreError, match=r"Postgres: no$"):
        await write(store, insert(1))
    assert await read(store, 1) == {}


@pytest.mark.parametrize(
    "pooled", [False, pytest.param(True, marks=pytest.mark.extended)], ids=["direct", "pgbouncer"]
)
async def test_a_dead_standby_acknowledges_nothing_and_uses_up_no_connections(
    make_postgres, closing, open_store, pooled, timings
):
    primary = make_postgres({"synchronous_commit": "off"})
    standby = closing(primary.standby())
    url = closing(PgBouncer(primary)).reroute(primary.url()) if pooled else primary.url()
    store = await open_store(url)
    await write(store, insert(0))
    standby.stop()

    # Cancelling the wait makes Postgres report success, with only a warning.
    cancelled = asyncio.create_task(write(store, insert(1)))
    await eventually_async(lambda: primary.sql(WAITING) == [(1,)])
    primary.sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
    with pytest.raises(StoreError):
        await cancelled

    restore_defaults(timings)
    for first in range(10, 100, 3):
        writes = [write(store, insert(n)) for n in range(first, first + 3)]
        for outcome in await asyncio.gather(*writes, return_exceptions=True):
            assert isinstance(outcome, StoreError)
    for server in (store, await open_store(url)):
        with pytest.raises(StoreError, match="waiting for a synchronous standby"):
            await server.put_note("name", "value", None)
    assert primary.sql(WAITING)[0][0] <= 4
    assert await read(store, 0, 10) == {0: (1, b"body")}

    standby.start()
    await until_it_works(lambda: write(store, insert(200)))
    assert await read(store, 200) == {200: (1, b"body")}


async def test_a_locked_row_stalls_no_other_key(database, url, open_store):
    store = await open_store(url)
    await write(store, insert(1), insert(2), insert(3))
    with psycopg.connect(database) as locker:
        locker.execute("UPDATE semel_records SET open = true WHERE id = %s", [rid(2)])
        locker.execute("INSERT INTO semel_records VALUES (1, 1, true, %s, '')", [rid(4)])
        writes = [replace(1, 1), replace(2, 1), delete(3, 1), insert(4), insert(5)]
        assert await write(store, *writes, version=2) == {2, 4}
        assert await read(store, *range(6)) == {1: (2, b"new"), 2: (1, b"body"), 5: (2, b"body")}
        locker.rollback()
    assert await write(store, replace(2, 1), insert(4), version=3) == set()


async def test_a_locked_table_collects_no_backends(postgres, database, open_store):
    store = await open_store(database)
    with psycopg.connect(database) as locker:
        locker.execute("LOCK semel_records, semel_notes")
        scan = store.scan(LOWEST, HIGHEST, 1, open_only=False)
        calls = [read(store, 1), scan, store.due(1), store.notes(), store.put_note("a", "b", None)]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(outcome, StoreError)
        await eventually_async(lambda: not postgres.sql(BLOCKED, [name_of(database)]))


async def test_opposite_writers_do_not_deadlock(postgres, database, open_store):
    # Sooner than the lock timeout, which would otherwise hide a deadlock.
    postgres.sql(f"ALTER DATABASE {name_of(database)} SET deadlock_timeout = '1ms'")
    logged = postgres.log().count("deadlock detected")
    stores = [await open_store(database) for _ in range(4)]
    keys = range(100)

    async def churn(store, draw):
        """Each inserts what it saw absent, and replaces or deletes the rest."""
        written = 0
        for version in range(1, 40):
            rows = await read(store, *keys)
            writes = [
                draw.choice([replace, delete])(n, rows[n][0]) if n in rows else insert(n)
                for n in sorted(draw.sample(keys, 60))
            ]
            written += len(writes) - len(await write(store, *writes, version=version))
        return written

    counts = await asyncio.gather(*[churn(s, random.Random(n)) for n, s in enumerate(stores)])
    assert all(counts)
    assert postgres.log().count("deadlock detected") == logged


@pytest.mark.parametrize("upkeep", ["SELECT 1", "VACUUM ANALYZE semel_records"])
async def test_plans_made_on_an_empty_table_stay_on_the_indexes(
    postgres, database, open_store, upkeep
):
    store = await open_store(database)
    postgres.sql("ALTER TABLE semel_records SET (autovacuum_enabled = off)", url=database)
    postgres.sql(upkeep, url=database)
    postgres.sql("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")

    async def use(n):
        await write(store, insert(n), replace(n + 1, 1), delete(n + 2, 1))
        await read(store, n, n + 1)
        await store.scan(LOWEST, HIGHEST, 2, open_only=False)
        await store.scan(LOWEST, HIGHEST, 2, open_only=True)
        await store.due(2)

    def pages():
        sql = (
            "SELECT sum(shared_blks_hit + shared_blks_read) FROM pg_stat_statements JOIN"
            " pg_database ON oid = dbid WHERE datname = %s AND query LIKE 'SELECT %%semel\\_%%'"
        )
        return postgres.sql(sql, [name_of(database)])[0][0]

    for n in range(0, 30, 3):  # past the five runs after which Postgres settles on a plan
        await use(n)
    postgres.sql(
        "INSERT INTO semel_records SELECT 1, %s, false, sha256(int4send(n)),"
        " repeat('x', 300)::bytea FROM generate_series(1, 40000) n",
        [FOREVER],
        url=database,
    )
    before = pages()
    await use(2**255)
    # The table has some 2,000 pages, and its primary key 400.
    assert 0 < pages() - before < 100


async def test_a_long_transaction_does_not_slow_the_proof(postgres, database, open_store):
    """A dump keeps every old version of a mark, and a lookup must not walk them all."""
    store = await open_store(database)
    incarnation = (await store.notes())[1][INCARNATION]
    await store.mark(Proof(incarnation, "", [], Mark(7, 1, 1)))
    with psycopg.connect(database) as dump:
        dump.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT FROM semel_marks")
        proved = "SELECT semel_commit_mark(%s, '', 7, {}, 1, {})"
        many = proved.format("n", "'{}'") + " FROM generate_series(2, 20000) n"
        postgres.sql(many, [incarnation], url=database)
        sql = proved.format("%s", "%s")
        with psycopg.connect(database, autocommit=True) as server:
            for n in (20001, 20002):  # the first run also reads the catalogs
                explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {sql}"
                (((plan,),),) = server.execute(explain, [incarnation, n, [7, n - 1]]).fetchall()
    # The old versions fill over 100 pages.
    assert plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"] < 30


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
async def test_a_stricter_default_isolation_loses_races_without_errors(
    postgres, database, url, open_store, level
):
    postgres.sql(f"ALTER DATABASE {name_of(url)} SET default_transaction_isolation = '{level}'")
    store = await open_store(url)
    postgres.sql("ALTER FUNCTION semel_put_note RESET lock_timeout", url=database)
    with psycopg.connect(database) as rival:
        rival.execute("INSERT INTO semel_notes VALUES ('name', 'rival')")
        race = asyncio.create_task(store.put_note("name", "mine", None))
        await eventually_async(lambda: postgres.sql(BLOCKED, [name_of(database)]))
    assert await race is False
    assert store._pool._isolate
    assert await write(store, insert(1)) == set()
    with psycopg.connect(url) as neighbour:
        assert neighbour.execute("SHOW transaction_isolation").fetchone() == (level,)


@pytest.mark.parametrize("fault", ["crash", "freeze", "abandon"])
async def test_several_hosts_follow_a_failover(make_postgres, closing, open_store, timings, fault):
    """With `abandon` the old primary goes on running, without its standby."""
    restore_defaults(timings)
    primary = make_postgres()
    standby = closing(primary.standby())
    store = await open_store(both(primary, standby))
    assert await write(await open_store(both(standby, primary)), insert(1)) == set()
    assert await write(store, insert(2)) == set()

    if fault != "abandon":
        getattr(primary, fault)()
        with pytest.raises(StoreError):
            await write(store, insert(3))
    standby.promote()
    if fault == "abandon":
        await eventually_async(lambda: not primary.sql("SELECT 1 FROM pg_stat_replication"))
    await until_it_works(lambda: write(store, insert(4)))
    assert standby.sql("SELECT count(*) FROM semel_records WHERE id = %s", [rid(4)]) == [(1,)]
    assert list(await read(store, 1, 2, 4)) == [1, 2, 4]

    # More connections go straight to the new primary, and a new server finds it too.
    assert all(await asyncio.gather(*[read(store, 4) for _ in range(4)]))
    assert {session.host for session in store._pool._idle} == {1}
    if fault != "abandon":
        late = await open_store(both(primary, standby))
        assert numbers(await late.scan(rid(3), HIGHEST, 9, open_only=False)) == [4]


async def test_a_standby_alone_is_refused(make_postgres, closing):
    primary = make_postgres()
    standby = closing(primary.standby(synchronous=False))
    with pytest.raises(ConfigError, match="read-only"):
        await store_for(standby.url() + "?target_session_attrs=any", patient_timings()).open()


async def test_ended_connections_are_replaced(postgres, url, open_store):
    store = await open_store(url)
    await asyncio.gather(*[read(store, 1) for _ in range(3)])
    postgres.sql(
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = %s",
        [name_of(url)],
    )
    with contextlib.suppress(StoreError):
        await read(store, 1)
    assert await write(store, insert(1)) == set()


async def test_a_whole_backup_that_lacks_the_later_functions_is_migrated(
    postgres, database, open_store
):
    store = await open_store(database)
    await write(store, insert(1))
    postgres.sql(
        "DROP FUNCTION semel_commit, semel_commit_one, semel_read_in;"
        "DELETE FROM semel_migrations WHERE version = -2",
        url=database,
    )
    assert await until_it_works(lambda: write(store, insert(1), insert(2))) == [{1}]

    # A database that has been emptied is left so.
    postgres.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public", url=database)
    with pytest.raises(StoreError, match="does not exist"):
        await write(store, insert(3))
    assert postgres.sql("SELECT to_regclass('semel_records')", url=database) == [(None,)]
