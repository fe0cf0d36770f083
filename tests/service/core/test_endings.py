"""Complete, Fail, Renew and Lookup."""

import pytest

from semel.v1 import idempotency_pb2 as pb
from semel_server.core import codec
from semel_server.core.record import Action
from tests.service.core.harness import DAY, FINAL, RETRYABLE, UNKNOWN, refused, seconds

ENDINGS = {
    "complete": lambda key, token: key.complete(token, b"one"),
    "complete otherwise": lambda key, token: key.complete(token, b"two"),
    "final": lambda key, token: key.fail(token, FINAL, result={"body": b"one"}),
    "final otherwise": lambda key, token: key.fail(token, FINAL, result={"body": b"two"}),
    "retryable": lambda key, token: key.fail(token, RETRYABLE),
    "unknown": lambda key, token: key.fail(token, UNKNOWN),
}
OWNERS_CALLS = ENDINGS | {"renew": lambda key, token: key.renew(token)}


def assert_token_is_lost(key, token):
    before = key.lookup()
    for call in OWNERS_CALLS.values():
        with refused("LEASE_LOST"):
            call(key, token)
    assert key.lookup() == before


def test_an_unused_key_has_no_owner(key):
    assert_token_is_lost(key, "0" * 32)
    assert key.claim().attempt == 1


def test_another_keys_token_is_no_use(key, new_key):
    token = key.acquire()
    assert_token_is_lost(key, new_key().acquire())
    key.complete(token)


def test_an_owner_that_was_replaced_cannot_touch_its_successors_record(key, advance):
    first = key.acquire()
    advance(31)
    second = key.acquire()
    assert_token_is_lost(key, first)
    key.complete(second, b"second")
    assert_token_is_lost(key, first)
    assert key.replay() == b"second"


def test_a_late_complete_is_kept_in_the_history_once(key, advance, grpc_server):
    first = key.acquire()
    advance(31)
    key.finish()
    for _ in range(2):
        with refused("LEASE_LOST"):
            key.complete(first)
    history = codec.decode_record(key.id, grpc_server.row(key).body).history
    assert [(event.action, event.attempt) for event in history] == [
        (Action.GRANTED, 1),
        (Action.TAKEN_OVER, 2),
        (Action.COMPLETED, 2),
        (Action.LATE_COMPLETE_REFUSED, 1),
    ]


@pytest.mark.parametrize(
    ("call", "state"),
    [
        ("complete", pb.STATE_COMPLETED),
        ("final", pb.STATE_FAILED),
        ("retryable", pb.STATE_FAILED),
        ("renew", pb.STATE_STARTED),
    ],
)
def test_a_lapsed_lease_that_nobody_took_is_still_current(key, advance, call, state):
    token = key.acquire()
    advance(31)
    OWNERS_CALLS[call](key, token)
    record = key.lookup()
    assert (record.state, record.previous_unknown) == (state, False)


@pytest.mark.parametrize("first", ["complete", "final", "retryable", "unknown"])
def test_only_the_same_ending_may_be_sent_again(new_key, grpc_server, first):
    for second, call in OWNERS_CALLS.items():
        if first == "unknown" and second.startswith("complete"):
            continue
        key = new_key()
        token = key.acquire()
        response = ENDINGS[first](key, token)
        row = grpc_server.row(key)
        if second == first:
            assert call(key, token) == response
        else:
            with refused("ALREADY_FINISHED"):
                call(key, token)
        assert grpc_server.row(key) == row, second


def test_complete_may_follow_a_fail_as_unknown(new_key):
    key = new_key("holding")
    token = key.acquire()
    key.fail(token, UNKNOWN)
    key.complete(token, b"found")
    assert key.replay() == b"found"


def test_a_final_failure_replays_with_failed_set(key):
    key.fail(key.acquire(), FINAL, result={"code": 402, "body": b"declined"}, message="no funds")
    declined = pb.Result(code=402, body=b"declined", failed=True)
    assert key.claim().result == declined
    record = key.lookup()
    assert (record.state, record.result, record.message) == (pb.STATE_FAILED, declined, "no funds")


def test_an_unset_result_is_an_empty_one(key):
    key.complete(key.acquire(), result=None)
    assert key.claim().HasField("result")


def test_renew_extends_the_lease_and_never_shortens_it(key, advance):
    token = key.acquire()
    assert seconds(key.renew(token, lease=600).lease) == 600
    key.renew(token, lease=0.1)
    advance(500)
    assert key.claim().outcome == pb.OUTCOME_IN_PROGRESS
    advance(101)
    assert key.claim().attempt == 2


@pytest.mark.parametrize("kind", [RETRYABLE, UNKNOWN])
def test_the_next_grant_carries_the_checkpoint(key, kind):
    saved = pb.Checkpoint(sequence=1, data=b"step 1")
    token = key.acquire()
    key.renew(token, checkpoint=saved)
    key.renew(token)
    key.fail(token, kind)
    grant = key.claim()
    assert grant.checkpoint == saved
    key.complete(grant.token)
    assert not key.lookup().HasField("checkpoint")


def test_a_resent_renew_neither_rewinds_nor_revives(key):
    first, second = (pb.Checkpoint(sequence=n, data=b"%d" % n) for n in (1, 2))
    token = key.acquire()
    for checkpoint in (first, second, first):
        key.renew(token, checkpoint=checkpoint)
    key.fail(token, RETRYABLE)
    with refused("ALREADY_FINISHED"):
        key.renew(token, checkpoint=first)
    record = key.lookup()
    assert (record.state, record.checkpoint) == (pb.STATE_FAILED, second)


def test_lookup_follows_a_record_through_its_life(key, advance):
    def seen():
        record = key.lookup()
        return record.state, record.attempt, record.previous_unknown

    assert key.lookup() == pb.LookupResponse(state=pb.STATE_ABSENT)
    key.fail(key.acquire(), RETRYABLE, message="timed out")
    assert seen() == (pb.STATE_FAILED, 1, False)
    assert (key.lookup().message, key.lookup().HasField("result")) == ("timed out", False)
    key.acquire()
    assert seen() == (pb.STATE_STARTED, 2, False)
    advance(31)
    assert seen() == (pb.STATE_UNKNOWN, 2, True)
    token = key.acquire()
    assert seen() == (pb.STATE_STARTED, 3, True)
    key.complete(token)
    assert seen() == (pb.STATE_COMPLETED, 3, False)
    advance(DAY + 1)
    assert seen() == (pb.STATE_EXPIRED, 3, False)
    advance(7 * DAY)
    assert seen() == (pb.STATE_ABSENT, 0, False)


def test_lookup_names_the_times_and_never_gives_the_token(key):
    attempt = "an-attempt-id-of-some-length"
    token = key.acquire(attempt_id=attempt)
    record = key.lookup()
    start = record.created_at.ToMicroseconds()
    times = [record.updated_at, record.lease_expires_at, record.expires_at, record.forgotten_at]
    assert [(t.ToMicroseconds() - start) / 1e6 for t in times] == [0, 30, DAY + 30, 8 * DAY + 30]
    assert token not in str(record)
    assert attempt not in str(record)


def test_lookup_never_writes(key, new_key, advance, grpc_server):
    key.acquire()
    grpc_server.store.writes.clear()
    new_key().lookup()
    for jump in (0, 31, DAY, 7 * DAY):
        advance(jump)
        key.lookup()
    assert grpc_server.store.writes == []
