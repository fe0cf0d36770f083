"""What a store does for safety must hold on the Citus worker, where a shard's commits happen."""

import asyncio

import psycopg
import pytest

from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.limits import FOREVER
from semel_server.stores import store_for
from semel_server.stores.base import INCARNATION, INSTANCE, Mark, Proof, ProofError
from semel_server.stores.shards import shard_urls
from tests.stores.rows import HIGHEST, LOWEST, delete, insert, read, replace, rid, write
from tests.support.citus import Citus, new_namespace, schema_of
from tests.support.patient import restore_defaults
from tests.support.pgbouncer import PgBouncer
from tests.support.waiting import eventually_async

pytestmark = pytest.mark.citus

WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
BUSY = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'semel' AND state = 'active'"


@pytest.fixture
def url(citus):
    return shard_urls(citus.url, new_namespace(), 2)[0]


def table_of(cluster, url):
    """The name that the shard's records have on its worker."""
    name = (
        "SELECT shard_name(logicalrelid, shardid) FROM pg_dist_shard"
        " WHERE logicalrelid = %s::regclass"
    )
    return cluster.coordinator.sql(name, [f"{schema_of(url)}.semel_records"])[0][0]


def at_commit(cluster, url, statement):
    """Has the worker run a statement as each insert commits."""
    schema = schema_of(url)
    cluster.worker_of(url).sql(
        "SET citus.enable_ddl_propagation = off; SET citus.enable_manual_changes_to_shards = on;"
        f"CREATE FUNCTION {schema}.hook() RETURNS trigger LANGUAGE plpgsql AS"
        f" $$ BEGIN {statement}; RETURN NULL; END $$;"
        f"CREATE CONSTRAINT TRIGGER hook AFTER INSERT ON {table_of(cluster, url)}"
        f" INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {schema}.hook()"
    )


async def test_a_commit_that_fails_on_the_worker_is_an_error(citus, url, open_store):
    store = await open_store(url)
    at_commit(citus, url, "RAISE 'no'")
    for writes in ([insert(1)], [insert(1), insert(2)]):
        with pytest.raises(StoreError, match=r"Postgres: no$"):
            await write(store, *writes)
    assert await read(store, 1, 2) == {}


async def test_a_workers_dead_standby_acknowledges_nothing(closing, open_store, timings):
    cluster = closing(Citus(1, {"synchronous_commit": "off"}))
    url = shard_urls(cluster.url, "events", 2)[0]
    store, (worker,) = await open_store(url), cluster.workers
    standby = closing(worker.standby())
    await write(store, insert(0))
    standby.stop()

    cancelled = asyncio.create_task(write(store, insert(1)))
    [(backend,)] = await eventually_async(lambda: worker.sql(WAITING))
    worker.sql("SELECT pg_cancel_backend(%s::int)", [backend])
    with pytest.raises(StoreError, match="synchronous replication"):
        await cancelled

    restore_defaults(timings)
    for first in range(10, 100, 3):
        writes = [write(store, insert(n)) for n in range(first, first + 3)]
        for outcome in await asyncio.gather(*writes, return_exceptions=True):
            assert isinstance(outcome, StoreError)
    with pytest.raises(StoreError, match="waiting for a synchronous standby"):
        await store.put_note("name", "value", None)
    assert len(worker.sql(WAITING)) <= 2
    # What the standby lacks is not to be seen either.
    assert await read(store, 0, 10, 11) == {0: (1, b"body")}

    standby.start()

    async def written():
        return await write(store, insert(200)) == set()

    await eventually_async(written, 60, ignoring=StoreError)


async def test_a_coordinator_that_would_hide_that_warning_is_refused(url, open_store):
    hiding = url.replace("?", "?options=-c%20client_min_messages%3Derror&")
    with pytest.raises(ConfigError, match="set client_min_messages to warning"):
        await open_store(hiding)


async def test_a_row_locked_on_the_worker_stalls_no_other_key(citus, url, open_store):
    store = await open_store(url)
    await write(store, insert(1), insert(2), insert(3))
    table = table_of(citus, url)
    with psycopg.connect(citus.worker_of(url).url()) as locker:
        locker.execute("SET citus.enable_manual_changes_to_shards = on")
        locker.execute(f"UPDATE {table} SET open = true WHERE id = %s", [rid(2)])
        writes = [replace(1, 1), replace(2, 1), delete(3, 1), insert(4)]
        assert await write(store, *writes, version=2) == {2}
        locker.execute(f"LOCK {table}")
        for call in (read(store, 1), store.scan(LOWEST, HIGHEST, 1, open_only=False), store.due(1)):
            with pytest.raises(StoreError, match="lock timeout"):
                await call
    assert await read(store, 1, 2, 3, 4) == {1: (2, b"new"), 2: (1, b"body"), 4: (2, b"body")}


async def test_a_frozen_worker_voids_its_writes_and_holds_up_no_other(closing, timings):
    cluster, pools = closing(Citus()), {}
    urls = shard_urls(cluster.url, "events", 8)
    stores = [store_for(url, timings, pools) for url in urls]
    for store in stores:
        await store.open()
        await write(store, insert(0))
    frozen = cluster.workers[0]
    stuck = [s for s, url in zip(stores, urls, strict=True) if cluster.worker_of(url) is frozen]
    healthy = [store for store in stores if store not in stuck]
    assert len(stuck) == len(healthy) == 4
    now, _ = await stuck[0].notes()

    restore_defaults(timings)
    frozen.freeze()
    for n in range(1, 4):
        late = [s.write([insert(10 * n + k)], 1, now + 10**6) for s in stuck for k in range(6)]
        failing = asyncio.gather(*late, return_exceptions=True)
        assert [await write(store, insert(n)) for store in healthy] == [set()] * 4
        assert all(isinstance(outcome, StoreError) for outcome in await failing)
    assert cluster.coordinator.sql(BUSY)[0][0] <= 2 * len(stuck)

    frozen.thaw()
    await eventually_async(lambda: cluster.coordinator.sql(BUSY) == [(0,)])
    for store in stuck:
        page = await eventually_async(
            lambda store=store: store.scan(LOWEST, HIGHEST, 9, open_only=False), ignoring=StoreError
        )
        assert list(page.rows) == [rid(0)]
    for store in stores:
        await store.close()


async def test_a_move_changes_the_incarnation_and_nothing_else(citus, url, open_store):
    store = await open_store(url)
    _, before = await store.notes()
    first = Proof(before[INCARNATION], "", [], Mark(7, 1, 1))
    await store.write([insert(1)], 1, FOREVER, first)
    citus.move(url, next(it for it in citus.workers if it is not citus.worker_of(url)))

    _, after = await store.notes()
    assert {name for name in before if before[name] != after[name]} == {INCARNATION}
    with pytest.raises(ProofError):
        await store.write([insert(2)], 1, FOREVER, Proof(first.incarnation, "", [], Mark(7, 2, 2)))
    second = Proof(after[INCARNATION], "", [first.mark], Mark(7, 2, 2))
    assert (await store.write([insert(2)], 1, FOREVER, second))[1] == set()
    # Any node will do as the way in.
    for node in citus.workers:
        entered = await open_store(url.replace(citus.coordinator.address, node.address))
        assert (await entered.notes())[1] == after
        assert list(await read(entered, 1, 2)) == [1, 2]


async def test_citus_is_added_to_a_database_that_has_shards(closing, open_store):
    cluster = closing(Citus(0))
    coordinator = cluster.coordinator
    coordinator.sql("DROP EXTENSION citus")
    urls = shard_urls(cluster.url, "events", 2)
    stores = [await open_store(url) for url in urls]
    _, before = await stores[0].notes()
    await write(stores[0], insert(1))
    coordinator.sql("CREATE EXTENSION citus")
    coordinator.sql("SELECT citus_set_coordinator_host('127.0.0.1', %s)", [coordinator.port])
    worker = cluster.add_worker()

    await stores[0].distribute()
    assert cluster.worker_of(urls[0]) is worker
    assert await write(stores[0], insert(1), insert(2)) == {1}
    assert worker.sql(f"SELECT count(*) FROM {table_of(cluster, urls[0])}") == [(2,)]
    assert (await stores[0].notes())[1][INSTANCE] == before[INSTANCE]

    # Distributed by hand, its calls would run on the coordinator. Opening it puts that right.
    coordinator.sql("SELECT citus_schema_distribute(%s::regnamespace)", [schema_of(urls[1])])
    with pytest.raises(StoreError, match="run semel migrate"):
        await write(stores[1], insert(1))
    assert await write(await open_store(urls[1]), insert(1)) == set()


async def test_a_pooler_may_stand_before_the_coordinator(citus, url, closing, open_store):
    pooler = closing(PgBouncer(citus.coordinator))
    store = await open_store(url.replace(citus.coordinator.address, pooler.address))
    assert await write(store, insert(1), insert(2)) == set()
    assert await write(store, replace(1, 1)) == set()
    assert await read(store, 1) == {1: (1, b"new")}


async def test_a_role_that_may_only_create_schemas_makes_and_serves_a_shard(citus, url, open_store):
    role = new_namespace()
    citus.coordinator.sql(f"CREATE ROLE {role} LOGIN")
    citus.coordinator.sql(f"GRANT CREATE ON DATABASE postgres TO {role}")
    store = await open_store(url.replace("postgres@", f"{role}@"))
    assert citus.worker_of(url) in citus.workers
    assert await write(store, insert(1), insert(2)) == set()
