"""Which payloads a key accepts: two fingerprints, `unbind`, and Lookup's `matches`."""

import pytest

from semel.v1 import idempotency_pb2 as pb
from tests.service.core.harness import RETRYABLE, UNKNOWN, refused

RECEIPT = {"on_unknown": pb.ON_UNKNOWN_RECONCILE, "has_receipt": True}


@pytest.fixture(scope="module", params=["sqlite", "postgres+redis"])
def backend(request):
    return request.param


def payload(basic, strict):
    return {"fingerprint": basic, "strict_fingerprint": strict}


@pytest.mark.parametrize(
    ("stored", "sent", "matches"),
    [
        (("a", "x"), ("a", "x"), True),
        (("a", "x"), ("b", "x"), True),
        (("a", "x"), ("a", "y"), False),
        (("a", "x"), ("a", ""), True),
        (("a", "x"), ("b", ""), False),
        (("a", ""), ("a", "y"), True),
        (("a", ""), ("b", "a"), False),
    ],
)
def test_the_strict_fingerprint_counts_where_both_sides_have_one(key, stored, sent, matches):
    key.finish(**payload(*stored))
    expected = pb.OUTCOME_REPLAY if matches else pb.OUTCOME_MISMATCH
    assert key.claim(**payload(*sent)).outcome == expected
    found = key.lookup(**payload(*sent))
    assert (found.HasField("matches"), found.matches) == (True, matches)


def test_lookup_says_whether_a_payload_matches_and_gives_no_fingerprint(key):
    assert not key.lookup(fingerprint="any").HasField("matches")
    key.finish(json_payload='{"card": "4242", "at": 1}', ignore_fields=["/at"])
    assert key.lookup(json_payload='{"at":2,"card":"4242"}', ignore_fields=["/at"]).matches
    assert not key.lookup(json_payload='{"card":"4243"}').matches
    assert not key.lookup().HasField("matches")
    assert b"v1:" not in key.lookup().SerializeToString()
    with refused("INVALID_ARGUMENT"):
        key.lookup(strict_fingerprint="alone")


def test_a_payload_that_nothing_saw_does_not_stick(key):
    key.fail(key.acquire(**payload("typo", "x")), RETRYABLE, unbind=True)
    key.fail(key.acquire(**payload("typo 2", "y")), RETRYABLE, unbind=True)
    key.finish(**payload("right", "z"))
    assert key.replay(**payload("right", "z")) == b"charged"
    assert key.claim(**payload("typo", "x")).outcome == pb.OUTCOME_MISMATCH


@pytest.mark.parametrize("kind", [RETRYABLE, UNKNOWN])
def test_one_attempt_that_may_have_shown_its_payload_ties_the_key(key, kind):
    key.fail(key.acquire(), kind)
    key.fail(key.acquire(), RETRYABLE, unbind=True)
    assert key.claim(fingerprint="other").outcome == pb.OUTCOME_MISMATCH


def test_a_checkpoint_ties_the_key(key):
    token = key.acquire()
    key.renew(token, checkpoint={"sequence": 1, "data": b"charged"})
    key.fail(token, RETRYABLE, unbind=True)
    assert key.claim(fingerprint="other").outcome == pb.OUTCOME_MISMATCH


def test_flags_that_do_not_fit_are_refused(key):
    with refused("INVALID_ARGUMENT"):
        key.claim(has_receipt=True)
    with refused("INVALID_ARGUMENT"):
        key.fail(key.acquire(), UNKNOWN, unbind=True)


def test_a_crash_with_a_receipt_is_in_doubt_and_not_held(key):
    key.fail(key.acquire(**RECEIPT), UNKNOWN)
    found = key.lookup()
    assert (found.previous_unknown, found.held, found.HasField("expires_at")) == (
        True,
        False,
        False,
    )
    assert key.claim().outcome == pb.OUTCOME_HELD
    assert key.claim(**RECEIPT).previous_unknown


def test_a_receipt_says_nothing_of_an_attempt_that_had_none(key):
    key.fail(key.acquire(on_unknown=pb.ON_UNKNOWN_HOLD), UNKNOWN)
    assert key.claim(**RECEIPT).outcome == pb.OUTCOME_HELD
    assert key.lookup().held


def test_a_receipt_may_settle_an_attempt_that_reconciled_and_did_not_say_how(key):
    key.fail(key.acquire(on_unknown=pb.ON_UNKNOWN_RECONCILE), UNKNOWN)
    key.fail(key.acquire(**RECEIPT), UNKNOWN)
    assert key.lookup().held
