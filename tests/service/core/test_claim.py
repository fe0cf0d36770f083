"""The Claim table, a row at a time, and what makes two requests the same."""

import pytest

from semel.v1 import idempotency_pb2 as pb
from tests.service.core.harness import (
    DAY,
    FINAL,
    RETRYABLE,
    UNKNOWN,
    Key,
    attempt_id,
    refused,
    seconds,
)
from tests.support.waiting import eventually

HOLD, RECONCILE = pb.ON_UNKNOWN_HOLD, pb.ON_UNKNOWN_RECONCILE


@pytest.fixture(params=["lapsed", "failed as unknown"])
def cast_doubt(request, advance):
    """Claims a key and leaves that attempt's outcome unknown."""

    def cast(key, **fields):
        token = key.acquire(**fields)
        if request.param == "lapsed":
            advance(31)
        else:
            key.fail(token, UNKNOWN)

    return cast


def test_a_new_key_is_acquired(key, new_key):
    grant = key.claim()
    assert grant == pb.ClaimResponse(
        outcome=pb.OUTCOME_ACQUIRED, token=grant.token, attempt=1, lease={"seconds": 30}
    )
    assert len(grant.token) >= 32
    assert grant.token != new_key().acquire()


def test_a_tombstone_is_expired_whatever_the_fingerprint(key, advance):
    key.finish()
    advance(DAY + 1)
    for fingerprint in ("amount=10", "amount=99"):
        assert key.claim(fingerprint=fingerprint) == pb.ClaimResponse(outcome=pb.OUTCOME_EXPIRED)


@pytest.mark.parametrize("namespace", ["", "uncached"])
@pytest.mark.parametrize("ending", [None, "complete", RETRYABLE, FINAL, UNKNOWN])
def test_another_fingerprint_is_a_mismatch_and_learns_nothing(new_key, namespace, ending):
    key, attempt = new_key(namespace), attempt_id()
    token = key.acquire(attempt_id=attempt)
    if ending == "complete":
        key.complete(token)
    elif ending:
        key.fail(token, ending)
    before = key.lookup()
    answer = key.claim(fingerprint="amount=99", attempt_id=attempt)
    assert answer == pb.ClaimResponse(outcome=pb.OUTCOME_MISMATCH)
    assert key.lookup() == before


@pytest.mark.parametrize("namespace", ["", "uncached"])
@pytest.mark.parametrize(
    "result",
    [
        pb.Result(),
        pb.Result(code=-(2**31), body=bytes(range(256))),
        pb.Result(code=201, omitted=True),
        pb.Result(
            headers=[
                {"name": "b", "value": "2"},
                {"name": "a", "value": "é\0\n"},
                {"name": "b", "value": "2"},
                {},
            ]
        ),
    ],
    ids=["empty", "binary", "omitted", "headers"],
)
def test_a_finished_key_replays_its_result(new_key, namespace, result):
    key, attempt = new_key(namespace), attempt_id()
    done = key.complete(key.acquire(attempt_id=attempt), result=result)
    expected = pb.ClaimResponse(
        outcome=pb.OUTCOME_REPLAY, attempt=1, result=result, expires_at=done.expires_at
    )
    assert key.claim() == expected
    assert key.claim(attempt_id=attempt, on_unknown=RECONCILE) == expected
    assert key.claim().HasField("result")


def test_a_resent_claim_gets_the_same_grant_and_restarts_the_lease(key, advance):
    attempt = attempt_id()
    grant = key.claim(attempt_id=attempt)
    advance(20)
    assert key.claim(attempt_id=attempt) == grant
    advance(20)
    assert key.claim(attempt_id=attempt_id()).outcome == pb.OUTCOME_IN_PROGRESS


def test_a_resent_claim_keeps_a_lapsed_lease_that_nobody_took(new_key, advance):
    key, attempt = new_key("holding"), attempt_id()
    grant = key.claim(attempt_id=attempt)
    advance(31)
    assert key.claim(attempt_id=attempt) == grant


def test_a_resent_claim_does_not_get_its_successors_token(key, advance):
    attempt = attempt_id()
    key.acquire(attempt_id=attempt)
    advance(31)
    key.acquire()
    answer = key.claim(attempt_id=attempt)
    assert (answer.outcome, answer.token) == (pb.OUTCOME_IN_PROGRESS, "")


@pytest.mark.parametrize("kind", [RETRYABLE, UNKNOWN])
def test_a_stray_resend_after_a_fail_is_refused(key, kind):
    attempt = attempt_id()
    key.fail(key.acquire(attempt_id=attempt), kind)
    with refused("LEASE_LOST"):
        key.claim(attempt_id=attempt)
    assert key.claim(attempt_id=attempt_id()).attempt == 2


@pytest.mark.parametrize("on_unknown", [pb.ON_UNKNOWN_RETRY, HOLD, RECONCILE])
def test_a_live_lease_is_in_progress_and_an_empty_attempt_id_matches_nothing(key, on_unknown):
    key.acquire()
    answer = key.claim(on_unknown=on_unknown)
    assert answer == pb.ClaimResponse(
        outcome=pb.OUTCOME_IN_PROGRESS, retry_after=answer.retry_after
    )
    assert 0 < seconds(answer.retry_after) <= 1


def test_an_unset_lease_is_the_namespaces(new_key, advance):
    key = new_key("slow")
    assert seconds(key.claim().lease) == 300
    advance(280)
    assert seconds(key.claim().retry_after) == 1
    advance(21)
    assert key.claim().attempt == 2


def test_after_an_outage_the_owner_may_renew_before_anyone_takes_over(own_storage, start):
    server = start(**own_storage)
    alive, dead = Key(server.stub), Key(server.stub)
    token = alive.acquire()
    dead.acquire()
    links = [server.engine_of(key).link for key in (alive, dead)]

    server.store.down = True
    with refused("STORE_UNAVAILABLE"):
        alive.renew(token)
    eventually(lambda: not any(link.up for link in links))
    server.store.ahead += 60_000_000
    server.store.down = False
    eventually(lambda: all(link.up for link in links))

    assert alive.claim().outcome == dead.claim().outcome == pb.OUTCOME_IN_PROGRESS
    alive.renew(token)
    server.advance(15)
    assert alive.claim().outcome == pb.OUTCOME_IN_PROGRESS
    assert dead.claim().previous_unknown


@pytest.mark.parametrize(
    ("namespace", "first", "second"),
    [
        ("holding", None, None),
        ("holding", pb.ON_UNKNOWN_RETRY, pb.ON_UNKNOWN_RETRY),
        ("", HOLD, None),
        ("", RECONCILE, None),
        ("", None, HOLD),
    ],
)
def test_doubt_is_held_if_anyone_asks(new_key, cast_doubt, namespace, first, second):
    key = new_key(namespace)
    cast_doubt(key, on_unknown=first)
    assert key.claim(on_unknown=second) == pb.ClaimResponse(outcome=pb.OUTCOME_HELD)
    grant = key.claim(on_unknown=RECONCILE)
    assert (grant.outcome, grant.attempt, grant.previous_unknown) == (pb.OUTCOME_ACQUIRED, 2, True)


def test_a_later_grant_stamps_the_hold(key):
    key.fail(key.acquire(), RETRYABLE)
    key.fail(key.acquire(on_unknown=HOLD), RETRYABLE)
    key.fail(key.acquire(), UNKNOWN)
    assert key.claim().outcome == pb.OUTCOME_HELD


def test_hold_does_not_stop_a_retry_when_nothing_is_in_doubt(new_key):
    key = new_key("holding")
    key.fail(key.acquire(), RETRYABLE)
    grant = key.claim(on_unknown=HOLD)
    assert (grant.outcome, grant.attempt, grant.previous_unknown) == (pb.OUTCOME_ACQUIRED, 2, False)


def test_a_reconciler_that_fails_as_retryable_leaves_the_key_held(new_key, cast_doubt):
    key = new_key("holding")
    cast_doubt(key)
    key.fail(key.acquire(on_unknown=RECONCILE), RETRYABLE)
    assert key.claim().outcome == pb.OUTCOME_HELD
    assert key.lookup().held


def test_doubt_is_passed_on_until_the_record_finishes(key, cast_doubt):
    cast_doubt(key)
    second = key.claim()
    key.fail(second.token, RETRYABLE)
    third = key.claim()
    assert [(g.attempt, g.previous_unknown) for g in (second, third)] == [(2, True), (3, True)]
    assert second.token != third.token
    key.complete(third.token)
    assert not key.lookup().previous_unknown


def test_no_two_triples_share_a_record(new_key):
    unique = attempt_id()
    triples = [("", "", "k"), ("other", "", "k"), ("", "", "K"), ("", "", " k"), ("", "k", "")]
    triples += [("", "", "\u00e9"), ("", "", "e\u0301"), ("", "", "'; DROP TABLE x; --%s{}")]
    for separator in ("", ":", "/", "|", "\\0"):
        triples += [("", f"a{separator}b", "c"), ("", "a", f"b{separator}c")]
    keys = [new_key(namespace, scope, key + unique) for namespace, scope, key in triples]
    for number, key in enumerate(keys):
        key.finish(b"%d" % number)
    assert [int(key.replay()) for key in keys] == list(range(len(keys)))


def test_an_empty_namespace_is_the_default_one(key, new_key):
    key.finish()
    assert new_key("default", key=key.triple["key"]).replay() == b"charged"


@pytest.mark.parametrize(
    "retry",
    [
        '{"to":"é","amount":10}',
        '{\r\n\t"amount" : 10,\r\n\t"to" : "é"\r\n}\r\n',
        '{"\\u0061mount":1.0e1,"to":"\\u00E9"}',
    ],
)
def test_the_same_json_in_another_spelling_replays(key, retry):
    key.finish(json_payload='{"amount": 10, "to": "é"}')
    assert key.replay(json_payload=retry) == b"charged"


def test_ids_that_a_double_cannot_tell_apart_mismatch(key):
    key.finish(json_payload='{"id": 9007199254740992}')
    assert key.claim(json_payload='{"id": 9007199254740993}').outcome == pb.OUTCOME_MISMATCH


def test_ignored_fields_do_not_count(key):
    ignore = {"ignore_fields": ["/sent_at"]}
    key.finish(json_payload='{"amount": 10, "sent_at": 1}', **ignore)
    assert key.replay(json_payload='{"amount": 10, "sent_at": 2}', **ignore) == b"charged"
    other = key.claim(json_payload='{"amount": 99, "sent_at": 1}', **ignore)
    assert other.outcome == pb.OUTCOME_MISMATCH
