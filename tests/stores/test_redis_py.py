"""Why the front has its own Cluster and Sentinel clients. If one fails, redis-py's may now do."""

import pytest
from redis import exceptions
from redis.asyncio import RedisCluster
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel as TheirSentinel
from redis.backoff import NoBackoff

from semel_server.stores.redis.front import Entry
from tests.support.patient import restore_defaults
from tests.support.ports import HOST
from tests.support.redis_topologies import Cluster, Sentinel
from tests.support.waiting import eventually_async

KEYS = [b"key:%d" % n for n in range(60)]


def entries(keys):
    return [Entry(key, b"value", 600_000, True) for key in keys]


async def test_a_frozen_master_costs_only_its_own_keys(closing, open_front, timings):
    servers = closing(Cluster())
    frozen = servers.nodes[2]
    expected = [b"" if servers.owner(key) is frozen else b"value" for key in KEYS]
    ours = await open_front(servers.url)
    await ours.put(entries(KEYS))
    restore_defaults(timings)
    quick = {"socket_timeout": 1, "socket_connect_timeout": 1, "retry": Retry(NoBackoff(), 0)}
    async with RedisCluster(HOST, servers.nodes[0].port, **quick) as theirs:
        frozen.freeze()
        # It loses the answers of the other masters too, and does so again on each call.
        for _ in range(2):
            pipeline = theirs.pipeline()
            for key in KEYS:
                pipeline.get(key)
            with pytest.raises(exceptions.TimeoutError):
                await pipeline.execute(raise_on_error=False)

    async def the_others_answer():
        return await ours.get(KEYS) == expected

    await eventually_async(the_others_answer)


async def test_a_master_that_was_replaced_but_still_runs_is_left(closing, open_front):
    servers = closing(Sentinel())
    old, new = servers.nodes
    ours = await open_front(servers.url)
    sentinels = TheirSentinel([(HOST, sentinel.port) for sentinel in servers.sentinels])
    async with sentinels.master_for("semel") as theirs:
        await theirs.ping()
        # Sentinel demotes the old master after some seconds, or never if it cannot reach it.
        old.client.execute_command("ACL", "SETUSER", "default", "-slaveof", "-replicaof")
        servers.fail_over()

        async def ours_has_moved():
            await ours.put(entries([b"ours"]))
            return new.client.exists("ours")

        await eventually_async(ours_has_moved)
        await theirs.set("theirs", "value")
    for sentinel in sentinels.sentinels:
        await sentinel.aclose()
    assert (old.client.exists("theirs"), new.client.exists("theirs")) == (1, 0)
