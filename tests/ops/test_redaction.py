"""A result that was redacted, corrected or erased does not come back, whatever happens to Redis."""

from types import SimpleNamespace

import pytest

from semel_server.service import survey
from semel_server.service.admin import paging
from tests.ops.helpers import metric, serve
from tests.support.waiting import eventually

PERSONAL = b"a home address"
NAMED = {"scope": "ship:ana", "key": "k"}
# Each command's fields, and the body that replays afterwards.
COMMANDS = {
    "redact": (NAMED, b""),
    "correct": (NAMED | {"result": {"body": b"right"}}, b"right"),
    "erase": ({"account": "ana"}, b""),
}


@pytest.fixture(params=COMMANDS)
def rig(request, database, make_redis, make_proxy, closing, connect):
    """A finished key with a copy in Redis, and a way to start more servers on both."""
    redis = make_redis()
    proxy = make_proxy(redis.address)

    def start():
        server = closing(serve(store=database, redis=proxy.reroute(redis.url)))
        return connect(server), server.server.ops_address

    api, ops = start()
    api.finish(**NAMED, body=PERSONAL)
    assert replay_from_redis(api, ops) == {PERSONAL}
    fields, replacement = COMMANDS[request.param]
    return SimpleNamespace(
        redis=redis,
        proxy=proxy,
        start=start,
        api=api,
        ops=ops,
        replace=lambda: getattr(api, request.param)(**fields, reason="asked"),
        replacement=replacement,
    )


def replay_from_redis(api, ops):
    """Retry until Redis serves the replay, and return every body that was seen."""
    before = metric(ops, "idempotency_cache_hit_total", tier="redis")
    bodies = set()

    def served():
        bodies.add(api.claim(**NAMED, fingerprint="f").result.body)
        bodies.add(api.lookup(**NAMED).result.body)
        return metric(ops, "idempotency_cache_hit_total", tier="redis") > before

    eventually(served)
    return bodies


def copies(redis):
    return {key: redis.client.get(key) for key in redis.client.scan_iter(_type="string")}


def in_redis(redis):
    return any(PERSONAL in value for value in copies(redis).values())


def test_not_through_a_refill(rig):
    assert in_redis(rig.redis)
    rig.replace()
    assert not in_redis(rig.redis)
    rig.redis.flush()
    assert replay_from_redis(rig.api, rig.ops) == {rig.replacement}
    assert not in_redis(rig.redis)


def test_not_through_an_old_snapshot(rig):
    snapshot = copies(rig.redis)
    rig.replace()
    for api, ops in [(rig.api, rig.ops), rig.start()]:
        rig.redis.client.mset(snapshot)
        assert replay_from_redis(api, ops) == {rig.replacement}
        assert not in_redis(rig.redis)


def test_not_through_a_redis_that_was_down(rig):
    rig.proxy.cut()
    rig.replace()
    assert in_redis(rig.redis)
    rig.proxy.heal()
    assert replay_from_redis(rig.api, rig.ops) == {rig.replacement}
    assert not in_redis(rig.redis)


def test_not_through_another_server_once_the_command_has_returned(rig):
    other, ops = rig.start()
    snapshot = copies(rig.redis)
    rig.replace()
    rig.redis.client.mset(snapshot)
    assert replay_from_redis(other, ops) == {rig.replacement}


@pytest.mark.parametrize("rig", ["erase"], indirect=True)
def test_not_after_an_erasure_that_stopped_before_its_last_page(rig, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_ROWS", 1)
    walk = survey.Scanner.walk

    async def with_more_to_come(*args, **options):
        async for chunk in walk(*args, **options):
            yield chunk._replace(last=max(chunk.records, default=None))

    monkeypatch.setattr(survey.Scanner, "walk", with_more_to_come)
    rig.proxy.cut()
    assert rig.replace().next_page_token
    assert in_redis(rig.redis)
    rig.proxy.heal()
    assert replay_from_redis(rig.api, rig.ops) == {rig.replacement}
