"""The Redis front, on each topology. It may miss; it must never give a wrong value."""

import asyncio
import time

import pytest
import redis

import semel
from semel_server.core.errors import ConfigError
from semel_server.core.limits import MIB
from semel_server.stores.base import PAGE_BYTES
from semel_server.stores.redis.front import Entry, RedisFront
from tests.simulation.memory import Cache, MemoryFront, directly
from tests.support.certificates import Certificates
from tests.support.patient import patient_timings, restore_defaults
from tests.support.ports import free_port
from tests.support.redis_topologies import Cluster, Sentinel, Standalone
from tests.support.waiting import eventually, eventually_async

PASSWORD = "s3cret/p@ss+word"
KEYS = [b"key:%d" % n for n in range(60)]


def entries(keys, overwrite=False):
    return [Entry(key, b"value of " + key, 600_000, overwrite) for key in keys]


def values(keys):
    return [entry.value for entry in entries(keys)]


@pytest.fixture(
    scope="module",
    params=[(kind, secure) for kind in (Standalone, Sentinel, Cluster) for secure in (False, True)],
    ids=lambda param: param[0].__name__.lower() + "+tls" * param[1],
)
def servers(request, certificates):
    kind, secure = request.param
    with kind(password=PASSWORD, tls=certificates) if secure else kind() as started:
        yield started


@pytest.fixture
async def front(servers, open_front):
    servers.flush()
    opened = await open_front(servers.url)
    await eventually_async(lambda: opened.up)
    return opened


@pytest.mark.parametrize("keys", [KEYS[:1], KEYS], ids=["one", "many"])
async def test_a_put_overwrites_only_when_told(front, keys):
    await overwrites_only_when_told(front, keys)


async def test_a_walk_gives_every_value_whose_key_matches(front):
    await walks_every_match(front)


async def test_the_simulators_redis_keeps_the_same_contract():
    now = 0
    front = MemoryFront(directly(Cache(lambda: now)))
    await overwrites_only_when_told(front, KEYS)
    await walks_every_match(front)
    now = 601
    assert await front.recall(KEYS) == [b""] * len(KEYS)


async def walks_every_match(front):
    keys = [b"walked:%d\x00*" % n for n in range(1500)]
    assert await front.remember(entries([b"other", *keys]))
    assert await front.recall([b"absent", b"other"]) == [b"", b"value of other"]
    found = {key: value async for some in front.walk(b"walked:*") for key, value in some.items()}
    assert found == dict(zip(keys, values(keys), strict=True))


async def overwrites_only_when_told(front, keys):
    assert await front.get(keys) == [b""] * len(keys)
    await front.put(entries(keys))
    await front.put([Entry(key, b"other", 600_000, False) for key in keys])
    assert await front.get(keys) == values(keys)
    await front.put([Entry(key, b"\x00\r\n", 600_000, True) for key in keys])
    assert await front.get([b"absent", *keys, keys[0]]) == [b""] + [b"\x00\r\n"] * (len(keys) + 1)


@pytest.mark.parametrize("keys", [KEYS[:1], KEYS], ids=["one", "many"])
async def test_values_have_their_lifetime(front, servers, keys):
    await front.put(entries(keys))
    lifetimes = [m.client.pttl(key) for m in servers.masters for key in m.client.keys("*")]
    assert len(lifetimes) == len(keys)
    assert all(300_000 < lifetime <= 600_000 for lifetime in lifetimes)


async def test_a_key_of_another_type_is_a_miss_and_no_outage(front, servers):
    await front.put(entries(KEYS))
    holder = next(master for master in servers.masters if KEYS[0] in master.client.keys("*"))
    holder.client.delete(KEYS[0])
    holder.client.lpush(KEYS[0], "list")
    assert await front.get(KEYS[:1]) == [b""]
    assert await front.get(KEYS) == [b"", *values(KEYS[1:])]


async def test_a_reply_is_bounded_and_no_value_is_cut(front, servers):
    big = b"x" * MIB

    async def stored(key):
        await front.put([Entry(key, big, 600_000, False)])
        return await front.get([key]) == [big]

    for key in KEYS[:12]:
        await eventually_async(lambda key=key: stored(key))

    async def answered():
        found = await front.get(KEYS)
        return found if found.count(big) >= PAGE_BYTES // MIB else None

    found = await eventually_async(answered)
    assert set(found) == {big, b""}
    assert sum(map(len, found)) <= PAGE_BYTES + MIB


async def test_closed_connections_and_flushed_scripts_cost_nothing(servers, open_front, timings):
    # A probe whose connection was closed under it would rightly count as an outage.
    timings.redis_probe_interval = 600
    servers.flush()
    front = await open_front(servers.url)
    await front.put(entries(KEYS))
    for master in servers.masters:
        master.client.script_flush()
        master.client.client_kill_filter(_type="normal", skipme=True)
    for _ in range(10):  # the loop takes a few turns to see that they have closed
        await asyncio.sleep(0.005)
    assert await front.get(KEYS) == values(KEYS)


async def test_a_full_redis_still_serves(front, servers):
    await front.put(entries(KEYS[:30]))
    try:
        for master in servers.masters:
            master.client.config_set("maxmemory", 1)
        await front.put(entries(KEYS[30:]))
        await front.put(entries(KEYS[30:31]))
        assert await front.get(KEYS) == values(KEYS[:30]) + [b""] * 30
        assert front.up
    finally:
        for master in servers.masters:
            master.client.config_set("maxmemory", 0)


async def test_a_frozen_redis_is_skipped_until_it_thaws(front, servers, timings):
    await front.put(entries(KEYS))
    restore_defaults(timings)
    masters = servers.masters
    try:
        for master in masters:
            master.freeze()
        assert await front.get(KEYS) == [b""] * len(KEYS)
        assert not front.up
        with pytest.raises(StopIteration):  # it returns without ever waiting
            front.get(KEYS[:1]).send(None)
    finally:
        for master in masters:
            master.thaw()
    # The replies that were owed to the abandoned call must not answer these.
    backwards = KEYS[::-1]
    await eventually_async(lambda: only_right_answers(front, backwards))


async def test_a_busy_event_loop_is_not_blamed_on_redis(front, timings):
    await front.put(entries(KEYS))
    restore_defaults(timings)
    for turns in (1, 2, 3):
        call = asyncio.create_task(front.get(KEYS))
        for _ in range(turns):
            await asyncio.sleep(0)
        time.sleep(1.2 * timings.redis_call)
        assert await call == values(KEYS)
        assert front.up


async def test_a_wrong_login_or_certificate_stops_the_start(servers, certificates):
    host, _, rest = servers.url.partition("://")
    if "@" not in rest:
        wrong = {f"{host}://:hunter2@{rest}": "password"}
    else:
        place = rest.partition("@")[2]
        wrong = {
            f"{host}://:hunter2@{place}": "password",
            f"{host}://{place}": "password",
            servers.url.replace(str(certificates.ca), str(Certificates().ca)): "not trusted",
        }
        if "sentinel_password" in rest:
            wrong[servers.url.replace("watch-", "hunter2")] = "sentinel_password"
    for url, cause in wrong.items():
        with pytest.raises(ConfigError, match=rf"\Aredis: .*{cause}.*\Z") as raised:
            await RedisFront(url, patient_timings()).open()
        assert "hunter2" not in str(raised.value)
        assert "s3cret" not in str(raised.value)


async def test_a_url_for_another_topology_stops_the_start(servers):
    place = servers.url.partition("://")[2]
    login = place[: place.find("@") + 1]
    options = [pair for pair in place.partition("?")[2].split("&") if pair.startswith("ssl")]
    forms = {Standalone: "{}/0", Sentinel: "{}/semel", Cluster: "{}"}
    for kind, form in forms.items():
        # A master that Sentinels watch is a standalone Redis too.
        if not isinstance(servers, kind) or (kind, type(servers)) == (Standalone, Cluster):
            where = form.format(servers.masters[0].address)
            url = f"redis{'s' * bool(options)}{kind.scheme}://{login}{where}?{'&'.join(options)}"
            with pytest.raises(ConfigError, match=r"\Aredis: .*\Z"):
                await RedisFront(url, patient_timings()).open()


def test_a_server_replays_from_it(servers, make_server, closing):
    server = make_server(redis=servers.url)
    client = closing(semel.Client(server.address))
    results = {f"order-{n}": semel.Result(body=b"receipt %d" % n) for n in range(20)}
    for key, result in results.items():
        client.complete(key, client.claim(key, scope="", fingerprint="f").token, result)

    def replayed_from_redis():
        for key, result in results.items():
            assert client.claim(key, scope="", fingerprint="f").result == result
        hits = [event for event in server.events("decision") if event.get("tier") == "redis"]
        return len({event["key_hash"] for event in hits}) == len(results)

    eventually(replayed_from_redis)
    assert server.stop() == 0
    assert "s3cret" not in server.log()


async def only_right_answers(front, keys=KEYS):
    """Refill as the server does. Whether every key was a hit."""
    found = await front.get(keys)
    assert all(value in (b"", right) for value, right in zip(found, values(keys), strict=True))
    await front.put(entries([key for key, value in zip(keys, found, strict=True) if not value]))
    return all(found)


async def under_traffic(front, change):
    """Make a blocking change while the front is in use, then wait for it to hit every key."""
    changing = asyncio.create_task(asyncio.to_thread(change))
    while not changing.done():
        await only_right_answers(front)
        await asyncio.sleep(0.01)
    await changing
    await eventually_async(lambda: only_right_answers(front), 60)


async def writes_reach(front, master, key):
    async def arrived():
        await only_right_answers(front)
        await front.put(entries([key]))
        return key in master.client.keys("*")

    await eventually_async(arrived, 60)


@pytest.mark.parametrize("kind", [Standalone, Sentinel, Cluster])
async def test_a_redis_that_is_down_at_the_start_is_picked_up_later(kind, closing, open_front):
    servers = closing(kind())
    processes = [*servers.nodes, *getattr(servers, "sentinels", [])]
    for process in processes:
        process.kill()
    front = await open_front(servers.url)
    assert not front.up
    assert await front.get(KEYS) == [b""] * len(KEYS)
    await under_traffic(front, lambda: [process.start() for process in processes])


async def test_sentinel_failovers(closing, open_front, certificates):
    servers = closing(Sentinel(password=PASSWORD, tls=certificates))
    first, second = servers.nodes
    front = await open_front(servers.url)
    servers.expect_a_crash()
    await under_traffic(front, first.kill)
    await writes_reach(front, second, b"after the crash")
    servers.await_recovery(second)

    # Now with the old master alive, and still taking writes.
    await under_traffic(front, first.start)
    await under_traffic(front, servers.fail_over)
    await eventually_async(lambda: front._redis.node.address[1] == first.port)
    await writes_reach(front, first, b"after the switch")

    for sentinel in servers.sentinels:
        sentinel.kill()
    await front._check()
    assert front.up


async def test_a_frozen_first_sentinel_and_an_unknown_name(closing, open_front, timings):
    servers = closing(Sentinel())
    with pytest.raises(ConfigError, match="no master named 'typo'"):
        await RedisFront(servers.url.replace("/semel/", "/typo/"), timings).open()
    restore_defaults(timings)
    servers.sentinels[0].freeze()
    front = await open_front(servers.url)
    await eventually_async(lambda: only_right_answers(front))


async def test_cluster_slot_migration_and_failover(closing, open_front):
    servers = closing(Cluster(password="secret"))
    front = await open_front(servers.url)
    await eventually_async(lambda: only_right_answers(front))
    key = KEYS[0]
    target = next(node for node in servers.nodes if node is not servers.owner(key))

    servers.begin_migration(key, target)
    assert await front.get(KEYS) == values(KEYS)
    twin = b"{%s}twin" % key
    await front.put(entries([twin]))
    assert twin in target.client.keys("*")
    servers.end_migration(key, target)
    assert await front.get(KEYS) == values(KEYS)

    replica = await asyncio.to_thread(servers.add_replica, target)
    others = [key for key in KEYS if servers.owner(key) is not target]
    target.kill()
    await only_right_answers(front)
    assert await front.get(others) == values(others)
    servers.expect_a_crash()
    await writes_reach(front, replica, b"{%s}after" % key)
    await under_traffic(front, target.start)


async def test_a_cluster_login_that_may_not_write_stops_the_start(closing):
    servers = closing(Cluster())
    for node in servers.nodes:
        node.client.execute_command("ACL", "SETUSER", "default", "-set")
    with pytest.raises(ConfigError, match="'set'"):
        await RedisFront(servers.url, patient_timings()).open()


async def test_one_address_that_refuses_scripts_across_slots(make_redis, open_front):
    """A Cluster of one node behaves as such a proxy does."""
    server = make_redis({"cluster-enabled": "yes", "cluster-port": free_port()})
    server.client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
    eventually(lambda: server.client.get("any") is None, ignoring=redis.RedisError)
    front = await open_front(server.url)
    await front.put(entries(KEYS))
    assert await front.get(KEYS) == values(KEYS)


async def test_a_demoted_master_is_not_used(make_redis, open_front):
    server, other = make_redis(), make_redis()
    front = await open_front(server.url)
    server.client.replicaof("127.0.0.1", other.port)
    await eventually_async(lambda: not front.up)
    assert not (await open_front(server.url)).up
    server.promote()
    await eventually_async(lambda: only_right_answers(front))


async def test_the_user_and_database_in_the_url_are_used(make_redis, open_front):
    server = make_redis()
    rules = ["on", ">p@ss", "~semel:*", "+get", "+del", "+select"]
    server.client.execute_command("ACL", "SETUSER", "app", *rules)
    url = f"redis://app:p@ss@{server.address}/3"
    for right in ("set", "eval"):
        with pytest.raises(ConfigError, match=f"'{right}'"):
            await RedisFront(url, patient_timings()).open()
        server.client.execute_command("ACL", "SETUSER", "app", f"+{right}")
    with pytest.raises(ConfigError, match="DB index"):
        await RedisFront(url + "00", patient_timings()).open()
    await (await open_front(url)).put(entries([b"semel:a", b"semel:b"]))
    assert server.client.info("keyspace")["db3"]["keys"] == 2
