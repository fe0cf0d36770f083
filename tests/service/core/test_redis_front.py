"""Redis turns retries away, and losing it costs only speed."""

import time
from collections import Counter

import pytest

from semel.v1 import idempotency_pb2 as pb
from tests.service.core.harness import (
    DAY,
    FINAL,
    HOUR,
    UNKNOWN,
    Key,
    attempt_id,
    batch,
    refused,
)
from tests.support.patient import LAUNCHER, restore_defaults
from tests.support.postgres import is_on_a_timer
from tests.support.waiting import eventually


@pytest.fixture
def redis(make_redis):
    return make_redis()


@pytest.fixture
def server(start, database, redis):
    return start(database, redis.url)


@pytest.fixture
def key(server):
    return Key(server.stub)


def copy_key(server, key):
    link = server.engine.link
    return f"semel:{link.identity}{link.notes['instance']}:".encode() + key.id


def from_redis(server, key):
    """A replay's body, if the store was not asked for it."""
    server.store.reads.clear()
    body = key.replay()
    return None if server.store.reads else body


def test_answers_from_redis_send_no_statement_to_postgres(
    postgres, database, redis, make_server, stub_for
):
    stub = stub_for(make_server(database, redis.url, launcher=LAUNCHER))

    def statements():
        counts = postgres.statements(database)
        return Counter({query: n for query, n in counts.items() if not is_on_a_timer(query)})

    paid, declined = Key(stub), Key(stub)
    before = statements()
    paid.finish()
    declined.fail(declined.acquire(), FINAL, result={"body": b"declined"})
    eventually(lambda: len(redis.copy_names()) == 2)
    finished = statements()
    assert finished.total() >= before.total() + 4
    for _ in range(20):
        assert (paid.replay(), declined.replay()) == (b"charged", b"declined")
        assert paid.claim(fingerprint="amount=99").outcome == pb.OUTCOME_MISMATCH
        assert paid.lookup().state == pb.STATE_COMPLETED
        assert batch(stub, paid.op.claim())[0].claim.outcome == pb.OUTCOME_REPLAY
    assert statements() == finished


def test_a_flush_loses_nothing_and_the_next_replay_refills(server, key, redis):
    running = Key(server.stub)
    running.acquire()
    key.finish()
    eventually(lambda: redis.copy_names())
    redis.flush()
    assert running.claim().outcome == pb.OUTCOME_IN_PROGRESS
    assert from_redis(server, key) is None
    assert eventually(lambda: from_redis(server, key)) == b"charged"


@pytest.mark.parametrize(("fault", "repair"), [("stop", "start"), ("freeze", "thaw")])
def test_calls_go_on_without_redis_and_do_not_each_wait_for_it(server, key, redis, fault, repair):
    key.finish()
    restore_defaults(server.timings)
    getattr(redis, fault)()
    waits = []
    for _ in range(20):
        started = time.monotonic()
        assert key.replay() == b"charged"
        waits.append(time.monotonic() - started)
    assert sorted(waits)[10] < server.timings.redis_call
    fresh = Key(server.stub)
    fresh.finish(b"meanwhile")
    assert fresh.claim(fingerprint="amount=99").outcome == pb.OUTCOME_MISMATCH

    getattr(redis, repair)()
    assert eventually(lambda: from_redis(server, fresh)) == b"meanwhile"


def test_a_server_starts_while_redis_is_down(start, database, redis):
    redis.stop()
    server = start(database, redis.url)
    key = Key(server.stub)
    key.finish()
    redis.start()
    assert eventually(lambda: from_redis(server, key)) == b"charged"


def test_without_postgres_nothing_is_granted_and_redis_still_replays(make_postgres, redis, start):
    postgres = make_postgres()
    server = start(postgres.url(), redis.url)
    key, running, new = (Key(server.stub) for _ in range(3))
    key.finish()
    token = running.acquire()
    eventually(lambda: from_redis(server, key))

    postgres.stop()
    with refused("STORE_UNAVAILABLE") as caught:
        new.claim()
    assert caught.value.code.name == "UNAVAILABLE"
    with refused("STORE_UNAVAILABLE"):
        running.complete(token)
    old, fresh = batch(server.stub, key.op.claim(), new.op.claim())
    assert (old.claim.result.body, fresh.error.reason) == (b"charged", "STORE_UNAVAILABLE")

    postgres.start()
    eventually(lambda: batch(server.stub, running.op.complete(token))[0].HasField("complete"))
    assert new.claim().attempt == 1


def test_redis_holds_only_finished_records_and_no_secrets(server, key, redis):
    first, second = attempt_id(), attempt_id()
    tokens = [key.acquire(attempt_id=first)]
    key.fail(tokens[0], UNKNOWN)
    tokens.append(key.acquire(attempt_id=second))
    uncached = Key(server.stub, "uncached")
    uncached.finish()
    uncached.replay()
    assert redis.copy_names() == []

    key.complete(tokens[1])
    eventually(lambda: from_redis(server, key))
    assert redis.copy_names() == [copy_key(server, key)]
    assert 0 < redis.client.ttl(copy_key(server, key)) <= HOUR
    copy = redis.client.get(copy_key(server, key))
    for secret in (*tokens, first, second, key.triple["key"]):
        assert secret.encode() not in copy


def test_a_copy_that_redis_keeps_too_long_is_not_believed(server, key, redis):
    key.finish(b"old")
    eventually(lambda: from_redis(server, key))
    old = redis.client.get(copy_key(server, key))
    redis.client.persist(copy_key(server, key))
    server.advance(DAY + 1)
    assert key.claim().outcome == pb.OUTCOME_EXPIRED
    server.advance(7 * DAY)
    key.finish(b"new")
    redis.client.set(copy_key(server, key), old)
    assert key.replay() == b"new"


def test_two_deployments_share_a_redis_and_nothing_else(server, key, postgres, redis, start):
    other = start(postgres.create_database(), redis.url)
    twin = key.via(other.stub)
    key.finish(b"production")
    eventually(lambda: from_redis(server, key))
    twin.finish(b"staging")
    assert eventually(lambda: from_redis(other, twin)) == b"staging"
    assert eventually(lambda: from_redis(server, key)) == b"production"


def test_a_corrupt_copy_is_a_miss_and_is_replaced(server, key, redis):
    other = Key(server.stub)
    key.finish(b"mine")
    other.finish(b"theirs")
    eventually(lambda: from_redis(server, key) and from_redis(server, other))
    name = copy_key(server, key)
    good, misplaced = redis.client.mget(name, copy_key(server, other))
    for value in (b"junk", good[:-1], good.replace(b"mine", b"ours"), misplaced):
        redis.client.set(name, value)
        assert key.replay() == b"mine"
        assert eventually(lambda: from_redis(server, key)) == b"mine"
    redis.client.delete(name)
    redis.client.rpush(name, "a list")
    assert key.replay() == b"mine"
