"""Batch, group commit, and callers that go away."""

import pytest

from semel.v1 import idempotency_pb2 as pb
from tests.service.core.harness import (
    FINAL,
    KIB,
    MIB,
    RETRYABLE,
    Operations,
    attempt_id,
    batch,
    begin,
    unsharded,
)
from tests.support.waiting import eventually


def summary(reply):
    kind = reply.WhichOneof("reply")
    if kind == "claim":
        return pb.Outcome.Name(reply.claim.outcome).removeprefix("OUTCOME_")
    if kind == "lookup":
        return pb.State.Name(reply.lookup.state).removeprefix("STATE_")
    return reply.error.reason if kind == "error" else kind


def test_an_empty_batch_has_no_replies(grpc_stub):
    assert batch(grpc_stub) == []


def test_operations_on_one_key_apply_in_order(grpc_stub, key):
    token, op = key.acquire(), key.op
    steps = [
        (op.claim(), "IN_PROGRESS"),
        (op.renew(token), "renew"),
        (op.lookup(), "STARTED"),
        (op.complete(token, b"one"), "complete"),
        (op.claim(namespace="default"), "REPLAY"),
        (op.complete(token, b"two"), "ALREADY_FINISHED"),
        (op.fail(token, FINAL), "ALREADY_FINISHED"),
        (op.lookup(), "COMPLETED"),
    ]
    replies = batch(grpc_stub, *(operation for operation, _ in steps))
    assert list(map(summary, replies)) == [expected for _, expected in steps]
    assert key.replay() == replies[4].claim.result.body == b"one"


def test_one_batch_grants_a_key_once(grpc_stub, key):
    attempt, op = attempt_id(), key.op
    mine = op.claim(attempt_id=attempt)
    replies = batch(grpc_stub, op.lookup(), mine, op.claim(), op.claim(fingerprint="x"), mine)
    assert " ".join(map(summary, replies)) == "ABSENT ACQUIRED IN_PROGRESS MISMATCH ACQUIRED"
    token = replies[1].claim.token
    assert replies[4].claim.token == token
    replies = batch(grpc_stub, op.fail(token, RETRYABLE), op.claim(), op.complete(token))
    assert list(map(summary, replies)) == ["fail", "ACQUIRED", "LEASE_LOST"]


def test_replies_keep_their_places_and_bad_operations_fail_alone(grpc_stub, new_key):
    finished = [new_key(namespace) for namespace in ("", "other", "uncached") * 5]
    operations = []
    for number, key in enumerate(finished):
        key.finish(b"%d" % number)
        operations += [key.op.claim(), Operations("typo").claim(), pb.Operation()]
        operations += [Operations().complete("stale"), Operations("holding").claim()]
    replies = batch(grpc_stub, *operations)
    expected = ["REPLAY", "UNKNOWN_NAMESPACE", "INVALID_ARGUMENT", "LEASE_LOST", "ACQUIRED"]
    assert list(map(summary, replies)) == expected * len(finished)
    assert [int(reply.claim.result.body) for reply in replies[::5]] == list(range(len(finished)))
    assert [reply.error.code for reply in replies[1:4]] == [5, 3, 9]


def test_replays_past_four_mebibytes_become_errors_that_can_be_sent_again(grpc_stub, new_key):
    keys = [new_key() for _ in range(12)]
    for number, key in enumerate(keys):
        key.finish(bytes([number]) * MIB)
    left = dict(enumerate(keys))
    while left:
        # The stub has gRPC's default limit, so a response past 4 MiB would fail the call.
        *replies, grant = batch(
            grpc_stub, *(key.op.claim() for key in left.values()), Operations().claim()
        )
        assert summary(grant) == "ACQUIRED"
        assert "REPLAY" in map(summary, replies)
        for number, reply in zip(list(left), replies, strict=True):
            if reply.HasField("claim"):
                assert reply.claim.result.body == bytes([number]) * MIB
                del left[number]
            else:
                assert (reply.error.code, reply.error.reason) == (8, "REPLY_TOO_LARGE")


def test_a_grant_that_did_not_fit_is_recovered_by_its_attempt_id(grpc_stub):
    keys = [Operations() for _ in range(70)]
    grants = batch(grpc_stub, *(key.claim() for key in keys))
    for key, grant in zip(keys, grants, strict=True):
        token = grant.claim.token
        saved = key.renew(token, checkpoint={"data": bytes(64 * KIB)})
        batch(grpc_stub, saved, key.fail(token, RETRYABLE))
    claims = [key.claim(attempt_id=attempt_id()) for key in keys]
    replies = batch(grpc_stub, *claims)
    again = [c for c, reply in zip(claims, replies, strict=True) if reply.HasField("error")]
    assert 0 < len(again) < 10
    assert [reply.claim.attempt for reply in batch(grpc_stub, *again)] == [2] * len(again)


@unsharded
def test_a_batch_is_one_statement(grpc_server, grpc_stub):
    grpc_server.store.writes.clear()
    batch(grpc_stub, *(Operations().claim() for _ in range(100)))
    assert list(map(len, grpc_server.store.writes)) == [100]


@pytest.mark.parametrize("backend", ["sqlite", "postgres"], indirect=True)
def test_calls_that_arrive_during_a_statement_share_the_next(grpc_server, grpc_stub):
    with grpc_server.writes_paused():
        first = grpc_server.occupy_every_group()
        calls = [begin(grpc_stub, Operations().claim()) for _ in range(50)]
        eventually(lambda: grpc_server.in_flight() == len(first) + 50)
        assert not any(call.done() for call in first + calls), "a reply came before its commit"
    assert {call.result().outcome for call in first + calls} == {pb.OUTCOME_ACQUIRED}
    assert max(map(len, grpc_server.store.writes)) >= 50


@pytest.mark.parametrize("queued", [False, True], ids=["in flight", "queued"])
def test_a_cancelled_complete_is_still_written(grpc_server, grpc_stub, key, queued):
    token = key.acquire()
    with grpc_server.writes_paused():
        others = grpc_server.occupy_every_group() if queued else []
        call = begin(grpc_stub, key.op.complete(token))
        eventually(lambda: grpc_server.in_flight() == len(others) + 1)
        with grpc_server.caller_leaving():
            call.cancel()
    assert key.replay(wait=30) == b"charged"
    assert all(other.result().token for other in others)


def test_a_claim_cancelled_during_its_commit_is_recovered_by_a_resend(grpc_server, grpc_stub, key):
    attempt = attempt_id()
    grpc_server.store.writes.clear()
    with grpc_server.writes_paused():
        call = begin(grpc_stub, key.op.claim(attempt_id=attempt))
        eventually(lambda: grpc_server.store.writes)
        with grpc_server.caller_leaving():
            call.cancel()
    grant = key.claim(attempt_id=attempt)
    assert (grant.outcome, grant.attempt, grant.previous_unknown) == (pb.OUTCOME_ACQUIRED, 1, False)
    assert key.claim().outcome == pb.OUTCOME_IN_PROGRESS


def test_a_claim_cancelled_while_it_queued_takes_nothing(grpc_server, grpc_stub, key):
    with grpc_server.writes_paused():
        others = grpc_server.occupy_every_group()
        call = begin(grpc_stub, key.op.claim())
        eventually(lambda: grpc_server.in_flight() == len(others) + 1)
        with grpc_server.caller_leaving():
            call.cancel()
    assert all(other.result().token for other in others)
    assert key.claim().attempt == 1
