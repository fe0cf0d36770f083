"""A Fail that names a Claim by its attempt id, over gRPC and in each store."""

import pytest

from semel.v1 import idempotency_pb2 as pb
from tests.service.core.harness import (
    FINAL,
    MINUTE,
    RETRYABLE,
    UNKNOWN,
    Key,
    Refused,
    attempt_id,
    refused,
)
from tests.support import release
from tests.support.waiting import eventually

HOLD = pb.ON_UNKNOWN_HOLD


def test_a_key_that_was_held_for_a_lost_grant_is_freed(key, advance):
    lost = attempt_id()
    key.acquire(attempt_id=lost, on_unknown=HOLD)
    advance(MINUTE)
    assert key.claim().outcome == pb.OUTCOME_HELD
    for _ in range(2):
        key.fail("", RETRYABLE, attempt_id=lost)
    grant = key.claim(on_unknown=HOLD)
    assert (grant.outcome, grant.previous_unknown) == (pb.OUTCOME_ACQUIRED, False)


def test_a_claim_that_comes_after_its_withdrawal_gets_no_grant(key):
    late = attempt_id()
    key.fail("", RETRYABLE, attempt_id=late)
    with refused("LEASE_LOST"):
        key.claim(attempt_id=late)
    assert (key.lookup().state, key.lookup().attempt) == (pb.STATE_FAILED, 0)
    key.finish()
    assert (key.replay(), key.lookup().attempt) == (b"charged", 1)


def test_a_withdrawal_is_retryable_and_has_no_token(key):
    for token, kind, named in [
        ("", UNKNOWN, attempt_id()),
        ("", FINAL, attempt_id()),
        ("token", RETRYABLE, attempt_id()),
        ("", RETRYABLE, "short"),
    ]:
        with refused("INVALID_ARGUMENT") as caught:
            key.fail(token, kind, attempt_id=named)
        assert "attempt_id" in caught.value.message


@pytest.mark.extended
def test_a_server_of_the_last_release_shares_withdrawn_keys(database, start, make_server, stub_for):
    old = stub_for(make_server(database, launcher=release.SECOND.launcher()))
    key, late, later = Key(start(database).stub), attempt_id(), attempt_id()
    key.fail("", RETRYABLE, attempt_id=late)
    key.fail("", RETRYABLE, attempt_id=later)
    with refused("LEASE_LOST"):
        key.via(old).claim(attempt_id=late)
    key.via(old).fail(eventually(key.via(old).acquire, ignoring=Refused), RETRYABLE)
    with refused("LEASE_LOST"):
        key.claim(attempt_id=later)
    key.finish()
    assert key.via(old).replay() == b"charged"
