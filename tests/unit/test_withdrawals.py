"""A withdrawn Claim leaves its key free, invents no doubt, and removes none that is real."""

import itertools

import pytest

from semel_server.core import commands as c
from semel_server.core import rules
from semel_server.core.commands import OnUnknown, Verdict
from semel_server.core.limits import SECOND
from semel_server.core.record import Result, Status

LEASE = 30 * SECOND


class Key:
    """Each attempt has one name, which is its token and, with "id-" in front, its attempt id."""

    def __init__(self):
        self.record = None
        self.now = 1_000 * SECOND

    def send(self, kind, *fields, **named):
        command = kind(b"id", c.Policy("n"), "", "key", c.Actor("ana", "host"), *fields, **named)
        changed, answer = rules.decide(self.record, command, self.now)
        self.record = changed or self.record
        return answer.verdict

    def claim(self, name, on_unknown=OnUnknown.RECONCILE, payload="f"):
        return self.send(c.Claim, payload, name, LEASE, f"id-{name}", on_unknown)

    def withdraw(self, name):
        verdict = self.send(c.Abandon, "", False, unbind=True, attempt_id=f"id-{name}")
        assert verdict is Verdict.WITHDRAWN

    def lapse(self):
        self.now += LEASE

    @property
    def in_doubt(self):
        return rules.in_doubt(self.record, self.now)


@pytest.fixture
def key():
    return Key()


@pytest.mark.parametrize("lapsed", [False, True])
def test_a_granted_claim_is_given_back_for_any_payload(key, lapsed):
    key.claim("lost", OnUnknown.HOLD)
    if lapsed:
        key.lapse()
        assert key.claim("early", OnUnknown.HOLD) is Verdict.HELD
    key.withdraw("lost")
    assert key.claim("retry", OnUnknown.HOLD, "other") is Verdict.RETRY
    assert not key.record.previous_unknown


def test_a_claim_that_lands_after_its_withdrawal_is_refused(key):
    key.withdraw("late")
    assert not key.in_doubt
    assert key.claim("late") is Verdict.LEASE_LOST
    key.claim("retry")
    assert (key.record.attempt, key.record.fingerprint) == (1, "f")
    key.withdraw("later")
    key.send(c.Abandon, "retry", False)
    assert [key.claim("late"), key.claim("later")] == [Verdict.LEASE_LOST] * 2


def test_another_attempt_is_left_alone(key):
    key.claim("owner")
    key.withdraw("other")
    assert rules.is_live(key.record, key.now)
    assert key.send(c.Finish, "owner", Result(body=b"paid")) is Verdict.COMPLETED
    finished = key.record
    key.withdraw("owner")
    assert key.record is finished


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_doubt_ends_when_the_last_attempt_that_lapsed_is_withdrawn(key, order):
    for name in "abc":
        key.claim(name)
        key.lapse()
    for name in order:
        assert key.in_doubt
        key.withdraw(name)
    assert not key.in_doubt
    assert key.claim("retry", OnUnknown.HOLD) is Verdict.RETRY


def test_a_late_withdrawal_clears_the_doubt_that_a_running_attempt_inherited(key):
    key.claim("lost")
    key.lapse()
    key.claim("retry")
    key.withdraw("lost")
    assert (key.record.status, key.record.token) == (Status.STARTED, "retry")
    key.send(c.Abandon, "retry", False)
    assert not key.in_doubt


@pytest.mark.parametrize("real_first", [False, True])
@pytest.mark.parametrize("ending", ["lapse", "unknown"])
def test_real_doubt_stays(key, real_first, ending):
    for name in ("real", "lost") if real_first else ("lost", "real"):
        key.claim(name)
        if name == "real" and ending == "unknown":
            key.send(c.Abandon, name, True)
        key.lapse()
    key.claim("last")
    key.withdraw("lost")
    key.withdraw("last")
    assert key.claim("retry", OnUnknown.HOLD) is Verdict.HELD


def test_doubt_that_a_late_result_brought_back_stays(key):
    key.claim("slow")
    key.lapse()
    key.send(c.Resolve, 1, None, "the bank has no charge")
    key.claim("lost")
    key.lapse()
    key.claim("last")
    assert key.send(c.Finish, "slow", Result()) is Verdict.LATE_COMPLETE
    key.withdraw("lost")
    key.withdraw("last")
    assert key.in_doubt


def test_doubt_stays_once_the_history_has_lost_its_cause(key):
    key.claim("first")
    key.send(c.Abandon, "first", False)
    key.claim("real")
    key.lapse()
    for number in range(rules.MAX_HISTORY):
        key.claim(str(number))
        key.send(c.Abandon, str(number), False)
    key.claim("lost")
    key.lapse()
    key.claim("last")
    key.withdraw("lost")
    key.withdraw("last")
    assert key.in_doubt
