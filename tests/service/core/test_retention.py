"""Retention, tombstones, changes of configuration, and the reaper."""

import asyncio

import pytest

from semel.v1 import idempotency_pb2 as pb
from semel_server.core import codec
from semel_server.core.observer import Observer
from semel_server.core.record import Status
from semel_server.engine import reaper
from tests.service.core.harness import (
    DAY,
    HOUR,
    MINUTE,
    RETRYABLE,
    UNKNOWN,
    Key,
    Operations,
    batch,
    refused,
    unsharded,
)
from tests.support.waiting import eventually

YEARS = 50 * 365 * DAY


def test_a_result_replays_then_expires_then_is_forgotten(key, advance):
    token = key.finish()
    advance(DAY - MINUTE)
    assert key.replay() == b"charged"
    advance(MINUTE + 1)
    assert key.claim().outcome == pb.OUTCOME_EXPIRED
    record = key.lookup()
    assert not record.HasField("result")
    with refused("LEASE_LOST"):
        key.complete(token)
    advance(7 * DAY - MINUTE)
    assert key.claim().outcome == pb.OUTCOME_EXPIRED
    advance(MINUTE)
    grant = key.claim(fingerprint="another use")
    assert (grant.outcome, grant.attempt, grant.previous_unknown) == (pb.OUTCOME_ACQUIRED, 1, False)


def test_retention_starts_when_the_lease_ends(new_key, advance):
    key = new_key("events")
    token = key.acquire(lease=3 * HOUR)
    advance(4 * HOUR - MINUTE)
    assert key.lookup().state == pb.STATE_UNKNOWN
    advance(MINUTE + 1)
    with refused("LEASE_LOST"):
        key.renew(token)


def test_retention_starts_again_with_each_change(new_key, advance):
    key = new_key("events")
    token = key.acquire()
    advance(HOUR - MINUTE)
    key.complete(token)
    advance(HOUR - MINUTE)
    assert key.replay() == b"charged"
    advance(MINUTE + 1)
    assert key.claim().attempt == 1


@pytest.mark.parametrize(
    ("checkpoint", "kind", "state"),
    [
        (None, RETRYABLE, pb.STATE_ABSENT),
        ({"sequence": 1}, RETRYABLE, pb.STATE_FAILED),
        (None, UNKNOWN, pb.STATE_UNKNOWN),
    ],
)
def test_a_record_that_may_have_acted_stays_as_long_as_a_tombstone(
    key, advance, checkpoint, kind, state
):
    token = key.acquire()
    key.renew(token, checkpoint=checkpoint)
    key.fail(token, kind)
    advance(DAY + 1)
    record = key.lookup()
    assert (record.state, record.HasField("checkpoint")) == (state, bool(checkpoint))
    assert record.held == (kind == UNKNOWN)
    advance(7 * DAY)
    assert key.lookup().state == pb.STATE_ABSENT


def test_forever_means_never(new_key, advance):
    entity, sealed, held = new_key("entities"), new_key("sealed"), new_key("holding")
    assert not entity.complete(entity.acquire()).HasField("expires_at")
    sealed.finish()
    token = held.acquire()
    advance(YEARS)
    assert entity.replay() == b"charged"
    assert sealed.claim().outcome == pb.OUTCOME_EXPIRED
    assert held.claim().outcome == pb.OUTCOME_HELD
    record = held.lookup()
    assert (record.held, record.HasField("expires_at")) == (True, False)
    assert held.complete(token).HasField("expires_at")


def test_a_shorter_retention_frees_no_key_early(own_storage, start):
    key = Key(start(**own_storage).stub)
    key.finish()
    changed = start(**own_storage, namespaces={"default": {"retention": "1s", "tombstone": "0s"}})
    changed.advance(DAY - MINUTE)
    assert key.via(changed.stub).replay() == b"charged"
    changed.advance(7 * DAY)
    assert key.via(changed.stub).claim().outcome == pb.OUTCOME_EXPIRED


@pytest.mark.parametrize(("before", "after"), [("hold", "retry"), ("retry", "hold")])
def test_a_key_that_its_namespace_once_held_stays_held(own_storage, start, before, after):
    old, new = (
        start(**own_storage, namespaces={"default": {"on_unknown": setting}})
        for setting in (before, after)
    )
    key = Key(old.stub)
    key.fail(key.acquire(), UNKNOWN)
    assert key.via(new.stub).claim().outcome == pb.OUTCOME_HELD
    new.advance(YEARS)
    assert key.via(new.stub).claim().outcome == pb.OUTCOME_HELD
    assert key.claim().outcome == pb.OUTCOME_HELD


def test_the_reaper_erases_results_then_rows_and_spares_the_rest(own_storage, start):
    brief = {"retention": "1s", "tombstone": "0s"}
    namespaces = {"gone": brief, "stone": {"retention": "1s"}}
    server = start(**own_storage, namespaces=namespaces | {"held": brief | {"on_unknown": "hold"}})
    held, kept, stone, gone = (Key(server.stub, name) for name in ("held", "", "stone", "gone"))
    held.acquire(lease=0.1)
    for key in (kept, stone, gone):
        key.finish(b"a card number")

    eventually(lambda: server.row(gone) is None and b"card" not in server.row(stone).body)
    assert codec.decode_record(stone.id, server.row(stone).body).status is Status.TOMBSTONE
    assert stone.claim().outcome == pb.OUTCOME_EXPIRED
    assert held.claim().outcome == pb.OUTCOME_HELD
    assert kept.replay() == b"a card number"


@unsharded
def test_the_reaper_clears_a_backlog_in_bounded_passes(own_storage, start, monkeypatch):
    monkeypatch.setattr(reaper, "ROWS_PER_PASS", 20)
    server = start(**own_storage, namespaces={"default": {"retention": "1s", "tombstone": "0s"}})
    keys = [Operations() for _ in range(100)]
    batch(server.stub, *(key.claim(lease=0.1) for key in keys))
    ids = sorted(key.id for key in keys)
    eventually(lambda: not server.call(server.store.read(ids)).rows)
    assert list(map(len, server.store.writes)) == [100, 20, 20, 20, 20, 20]


def test_the_reaper_spares_a_key_that_was_reused_after_it_was_picked(own_storage, start, timings):
    timings.reaper_rest = DAY
    namespaces = {"default": {"retention": "1s", "tombstone": "0s"}}
    reaping = start(**own_storage, timings=timings, namespaces=namespaces)
    other = start(**own_storage, timings=timings)
    key = Key(reaping.stub)
    key.finish(b"old")
    eventually(lambda: key.lookup().state == pb.STATE_ABSENT)

    reaping.store.writes.clear()
    with reaping.writes_paused():
        sweep = reaping.run(
            lambda: asyncio.create_task(reaper.reap(reaping.engine_of(key).link, Observer()))
        )
        eventually(lambda: reaping.store.writes == [[key.id]])
        key.via(other.stub).finish(b"new")
    reaping.call(asyncio.wait_for(sweep, 30))
    assert b"new" in reaping.row(key).body
    assert key.replay() == b"new"
