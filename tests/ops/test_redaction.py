"""A redacted result does not come back, whatever happens to Redis."""

from types import SimpleNamespace

import pytest

from tests.ops.helpers import metric, serve
from tests.support.waiting import eventually

PERSONAL = b"a home address"


@pytest.fixture
def rig(database, make_redis, make_proxy, closing, connect):
    """A finished key with a copy in Redis, and a way to start more servers on both."""
    redis = make_redis()
    proxy = make_proxy(redis.address)

    def start():
        server = closing(serve(store=database, redis=proxy.reroute(redis.url)))
        return connect(server), server.server.ops_address

    api, ops = start()
    api.finish("k", PERSONAL)
    assert replay_from_redis(api, ops) == {PERSONAL}
    return SimpleNamespace(redis=redis, proxy=proxy, start=start, api=api, ops=ops)


def replay_from_redis(api, ops):
    """Retry until Redis serves the replay, and return every body that was seen."""
    before = metric(ops, "idempotency_cache_hit_total", tier="redis")
    bodies = set()

    def served():
        bodies.add(api.claim(key="k", fingerprint="f").result.body)
        bodies.add(api.lookup(key="k").result.body)
        return metric(ops, "idempotency_cache_hit_total", tier="redis") > before

    eventually(served)
    return bodies


def copies(redis):
    return {key: redis.client.get(key) for key in redis.client.scan_iter(_type="string")}


def in_redis(redis):
    return any(PERSONAL in value for value in copies(redis).values())


def test_not_through_a_refill(rig):
    assert in_redis(rig.redis)
    rig.api.redact(key="k", reason="asked")
    assert not in_redis(rig.redis)
    rig.redis.flush()
    assert replay_from_redis(rig.api, rig.ops) == {b""}
    assert not in_redis(rig.redis)


def test_not_through_an_old_snapshot(rig):
    snapshot = copies(rig.redis)
    rig.api.redact(key="k", reason="asked")
    for api, ops in [(rig.api, rig.ops), rig.start()]:
        rig.redis.client.mset(snapshot)
        assert replay_from_redis(api, ops) == {b""}
        assert not in_redis(rig.redis)


def test_not_through_a_redis_that_was_down(rig):
    rig.proxy.cut()
    rig.api.redact(key="k", reason="asked")
    assert in_redis(rig.redis)
    rig.proxy.heal()
    assert replay_from_redis(rig.api, rig.ops) == {b""}
    assert not in_redis(rig.redis)


def test_not_through_another_server_once_the_redact_has_returned(rig):
    other, ops = rig.start()
    snapshot = copies(rig.redis)
    rig.api.redact(key="k", reason="asked")
    rig.redis.client.mset(snapshot)
    assert replay_from_redis(other, ops) == {b""}
