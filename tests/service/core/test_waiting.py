"""Calls that park. Each waits a minute on a longer lease, so one that is not woken fails."""

import pytest

from semel.v1 import idempotency_pb2 as pb
from tests.service.core.harness import HOUR, RETRYABLE, UNKNOWN, begin
from tests.support.waiting import eventually

SOON = 20


@pytest.fixture(params=["the same server", "another server"])
def owner(request, key, storage, start):
    return key if request.param == "the same server" else key.via(start(**storage).stub)


@pytest.fixture
def park(grpc_server, grpc_stub):
    def park(*operations):
        calls = [begin(grpc_stub, operation, timeout=120) for operation in operations]
        eventually(lambda: grpc_server.parked() == len(calls))
        return calls

    return park


def test_waiters_get_the_result(key, owner, park):
    token = owner.acquire(lease=HOUR)
    claim, lookup = park(key.op.claim(wait=60), key.op.lookup(wait=60))
    owner.renew(token, lease=HOUR)
    owner.complete(token)
    assert (claim.result(SOON).outcome, claim.result().result.body) == (
        pb.OUTCOME_REPLAY,
        b"charged",
    )
    assert lookup.result(SOON).result.body == b"charged"


def test_a_waiter_decided_in_the_same_statement_as_the_complete_is_woken(key, grpc_server):
    token = key.acquire(lease=HOUR)
    with grpc_server.writes_paused():
        calls = grpc_server.occupy_every_group()
        for operation in (key.op.claim(wait=60), key.op.lookup(wait=60), key.op.complete(token)):
            calls.append(begin(key.stub, operation))
            eventually(lambda: grpc_server.in_flight() == len(calls))
    assert [call.result(SOON).result.body for call in calls[-3:-1]] == [b"charged"] * 2


def test_after_a_failure_one_waiter_takes_over_and_the_rest_wait_on(key, owner, park):
    token = owner.acquire(lease=HOUR)
    calls = park(*[key.op.claim(wait=60, lease=HOUR)] * 5)
    owner.fail(token, RETRYABLE)
    winner = eventually(lambda: next((call for call in calls if call.done()), None), SOON)
    key.complete(winner.result().token)
    outcomes = sorted(call.result(SOON).outcome for call in calls)
    assert outcomes == [pb.OUTCOME_ACQUIRED] + [pb.OUTCOME_REPLAY] * 4


def test_a_waiter_learns_that_the_key_is_held(key, park):
    token = key.acquire(lease=HOUR, on_unknown=pb.ON_UNKNOWN_HOLD)
    (call,) = park(key.op.claim(wait=60))
    key.fail(token, UNKNOWN)
    assert call.result(SOON).outcome == pb.OUTCOME_HELD


def test_a_lapse_wakes_waiters(new_key, grpc_stub):
    claimed, watched = new_key(), new_key()
    claimed.acquire(lease=0.5)
    claim = begin(grpc_stub, claimed.op.claim(wait=60))
    watched.acquire(lease=0.5)
    lookup = begin(grpc_stub, watched.op.lookup(wait=60))
    assert (claim.result(SOON).attempt, claim.result().previous_unknown) == (2, True)
    assert lookup.result(SOON).state == pb.STATE_UNKNOWN


def test_a_renew_wakes_nobody(key, owner, park, grpc_server, monkeypatch):
    token = owner.acquire(lease=HOUR)
    calls = park(*[key.op.lookup(wait=60)] * 3)
    decide, decided_again = grpc_server.engine_of(key).decide, []

    def counting(steps):
        decided_again.extend(steps)
        return decide(steps)

    monkeypatch.setattr(grpc_server.engine_of(key), "decide", counting)
    for _ in range(3):
        owner.renew(token, lease=HOUR)
        grpc_server.store.reads.clear()
        eventually(lambda: len(grpc_server.store.reads) > 1)
    owner.complete(token)
    assert [call.result(SOON).result.body for call in calls] == [b"charged"] * 3
    assert len(decided_again) == 3


def test_a_wait_that_runs_out_answers_as_things_stand(key):
    key.acquire(lease=HOUR)
    assert key.claim(wait=0.1).outcome == pb.OUTCOME_IN_PROGRESS
    assert key.lookup(wait=0.1).state == pb.STATE_STARTED


def test_a_wait_ends_before_the_calls_deadline(key, grpc_server, grpc_stub, monkeypatch):
    allowed = []

    async def note_and_cut_short(record_id, answer, woken, seconds):
        allowed.append(seconds)
        monkeypatch.setattr(grpc_server.engine_of(key).waiters, "released", True)

    monkeypatch.setattr(grpc_server.engine_of(key).waiters, "park", note_and_cut_short)
    key.acquire(lease=HOUR)
    claim = begin(grpc_stub, key.op.claim(wait=60), timeout=30)
    assert claim.result().outcome == pb.OUTCOME_IN_PROGRESS
    grpc_server.engine_of(key).waiters.released = False
    lookup = begin(grpc_stub, key.op.lookup(wait=60), timeout=30)
    assert lookup.result().state == pb.STATE_STARTED
    assert [10 < seconds < 29.5 for seconds in allowed] == [True, True]


def test_nothing_waits_for_a_key_that_is_not_in_progress(key, grpc_stub):
    assert begin(grpc_stub, key.op.lookup(wait=60)).result(SOON).state == pb.STATE_ABSENT
    key.acquire(lease=HOUR)
    other = begin(grpc_stub, key.op.claim(wait=60, fingerprint="amount=99"))
    assert other.result(SOON).outcome == pb.OUTCOME_MISMATCH


def test_a_waiter_that_left_is_granted_nothing(key, park, grpc_server):
    token = key.acquire(lease=HOUR)
    (call,) = park(key.op.claim(wait=60))
    call.cancel()
    eventually(lambda: grpc_server.parked() == 0)
    key.fail(token, RETRYABLE)
    assert key.claim().attempt == 2
