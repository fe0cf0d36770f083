"""What is particular to the Redis store."""

import pytest

import semel
from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.limits import SECOND
from semel_server.core.timings import Timings
from semel_server.stores import store_for
from semel_server.stores.base import GoneError
from tests.stores.rows import HIGHEST, LOWEST, delete, insert, read, replace, write
from tests.support.patient import restore_defaults
from tests.support.ports import free_port
from tests.support.redis_topologies import Sentinel
from tests.support.waiting import eventually, eventually_async


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
async def test_a_redis_that_evicts_is_refused(make_redis, open_store, policy):
    server = make_redis()
    running = await open_store(server.url)
    server.client.config_set("maxmemory-policy", policy)
    with pytest.raises(ConfigError, match=rf"\Astore: .*{policy}.*noeviction\Z"):
        await open_store(server.url)
    with pytest.raises(StoreError, match="noeviction"):
        await running.notes()


async def test_a_cluster_a_replica_a_wrong_password_and_no_redis_are_refused(
    make_redis, closing, open_store
):
    with pytest.raises(ConfigError, match="Cluster cannot be a store"):
        store_for("redis+cluster://127.0.0.1", Timings())
    server = make_redis()
    node = make_redis({"cluster-enabled": "yes", "cluster-port": free_port()})
    causes = {
        node.url: "Cluster node",
        closing(server.replica()).url: "not a master",
        f"redis://:hunter2@{server.address}": "password",
    }
    for url, cause in causes.items():
        with pytest.raises(ConfigError, match=cause):
            await open_store(url)
    server.stop()
    with pytest.raises(ConfigError, match=server.address):
        await open_store(server.url)


async def test_every_call_fails_on_an_emptied_store_even_once_reopened(make_redis, open_store):
    server = make_redis()
    store = await open_store(server.url)
    await write(store, insert(1))
    server.flush()
    with pytest.raises(GoneError):
        await store.notes()
    for _ in range(2):
        for call in (
            write(store, insert(1)),
            read(store, 1),
            store.scan(LOWEST, HIGHEST, 1, open_only=False),
            store.due(1),
            store.put_note("name", "value", None),
        ):
            with pytest.raises(StoreError, match="emptied or replaced"):
                await call
        assert await read(await open_store(server.url), 1) == {}


async def test_a_partly_deleted_store_does_not_open(make_redis, open_store):
    server = make_redis()
    await write(await open_store(server.url), insert(1))
    server.client.delete("semel:store:notes")
    with pytest.raises(ConfigError, match="have been deleted"):
        await open_store(server.url)


async def test_a_full_redis_takes_no_new_key_but_lets_owners_finish(make_redis, open_store):
    server = make_redis()
    store = await open_store(server.url)
    await write(store, insert(1), insert(2), insert(3))
    server.client.config_set("maxmemory", 1)
    with pytest.raises(StoreError, match="maxmemory"):
        await write(store, insert(4))
    assert await write(store, insert(3)) == {3}
    assert await write(store, insert(0), replace(1, 1), delete(2, 1), insert(4), version=2) == {
        0,
        4,
    }
    assert await read(store, 0, 1, 2, 4) == {1: (2, b"new")}
    await store.notes()


async def test_it_follows_a_sentinel_failover(closing, open_store):
    servers = closing(Sentinel())
    old, new = servers.nodes
    store = await open_store(servers.url)
    await write(store, insert(1))
    eventually(lambda: new.client.exists("semel:store:records"))
    servers.fail_over()
    await eventually_async(store.notes, ignoring=StoreError)
    old.kill()
    assert await write(store, insert(1), insert(2)) == {1}
    assert new.client.hlen("semel:store:records") == 2


def test_a_server_survives_a_restart_of_redis_and_fails_closed_after_a_flush(
    make_redis, make_server, closing
):
    store = make_redis({"appendonly": "yes", "appendfsync": "always"})
    server = make_server(store=store.url, redis=store.url)
    client = closing(semel.Client(server.address, timeout=60))
    token = client.claim("paid", scope="", fingerprint="f").token
    store.kill()
    store.start()
    result = semel.Result(body=b"receipt")
    client.complete("paid", token, result)
    assert client.claim("paid", scope="", fingerprint="f").result == result
    assert not server.events("store_not_durable")

    store.flush()
    with pytest.raises(semel.UnavailableError):
        closing(semel.Client(server.address, timeout=2)).claim("paid", scope="", fingerprint="f")
    eventually(lambda: [e for e in server.events("store_down") if "no store" in e["cause"]])


async def test_a_redis_that_saves_nothing_is_reported(make_redis, open_store, caplog):
    await open_store(make_redis().url)
    assert "store_not_durable" in caplog.messages


async def test_the_documented_acl_is_enough(make_redis, open_store):
    server = make_redis()
    rules = [
        "on",
        ">p",
        "~semel:store:*",
        "+info",
        "+time",
        "+eval",
        "+select",
        "+@read",
        "+@write",
    ]
    server.client.execute_command("ACL", "SETUSER", "app", *rules)
    store = await open_store(f"redis://app:p@{server.address}/1")
    assert await write(store, insert(1, reap_at=1, open=True)) == set()
    assert len((await store.due(9)).rows) == 1
    assert await write(store, delete(1, 1)) == set()


async def test_a_frozen_redis_fails_each_call_and_a_thawed_one_voids_its_writes(
    make_redis, open_store, timings
):
    server = make_redis()
    store = await open_store(server.url)
    now, _ = await store.notes()
    restore_defaults(timings)
    server.freeze()
    with pytest.raises(StoreError, match="no answer in 2 s"):
        await store.write([insert(1)], 1, now + SECOND)
    server.thaw()
    assert await write(store, insert(1)) == set()
