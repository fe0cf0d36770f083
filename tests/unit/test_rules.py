"""Exact boundaries, and histories too long for the state machine to reach."""

import pytest

from semel_server.core import commands as c
from semel_server.core import rules
from semel_server.core.commands import Verdict
from semel_server.core.limits import DAY, SECOND
from semel_server.core.record import Action, Result

START = 1_000 * SECOND


class Key:
    def __init__(self):
        self.record = None

    def send(self, kind, *fields, at=START, serving_since=0):
        command = kind(b"id", c.Policy("n"), "", "key", c.Actor("ana", "us/host"), *fields)
        changed, answer = rules.decide(self.record, command, at, serving_since)
        self.record = changed or self.record
        return answer.verdict

    def claim(self, token, lease=30 * SECOND, **when):
        return self.send(c.Claim, "f", token, lease, **when)


@pytest.fixture
def key():
    return Key()


@pytest.mark.parametrize(("lease", "grace"), [(3, 3), (30, 10)])
def test_the_grace_after_an_outage_is_the_lease_up_to_ten_seconds(key, lease, grace):
    key.claim("a", lease * SECOND)
    back = START + 100 * SECOND
    end = back + grace * SECOND
    assert key.claim("b", at=end - 1, serving_since=back) is Verdict.CONFLICT
    assert key.claim("b", at=end, serving_since=back) is Verdict.TAKEOVER


def test_deadlines_are_exact(key):
    key.claim("a")
    key.send(c.Finish, "a", Result())
    times = [DAY - 1, DAY, 8 * DAY - 1, 8 * DAY]
    verdicts = [key.claim("b", at=START + time) for time in times]
    assert verdicts == [Verdict.HIT, Verdict.EXPIRED, Verdict.EXPIRED, Verdict.MISS]


def test_a_resolve_that_arrives_again_does_not_clear_a_later_attempt(key):
    for attempt, token in enumerate("ab", 1):
        key.claim(token)
        key.send(c.Abandon, token, True)
        verdict = key.send(c.Resolve, 1, None, "the bank has no charge")
        assert verdict is (Verdict.RESOLVED if attempt == 1 else Verdict.NOT_IN_DOUBT)
    assert rules.in_doubt(key.record, START)


def test_a_record_stays_small_and_keeps_what_an_audit_needs(key):
    key.claim("first")
    key.send(c.Abandon, "first", True)
    key.send(c.Resolve, 1, None, "the bank has no charge")
    assert key.send(c.Finish, "first", Result()) is Verdict.LATE_COMPLETE
    for number in range(500):
        key.claim(str(number))
        key.send(c.Abandon, str(number), False)
    history = key.record.history
    assert (len(history), len(key.record.revoked)) == (rules.MAX_HISTORY, rules.MAX_REVOKED)
    assert [(event.action, event.attempt, event.note) for event in (*history[:3], history[-1])] == [
        (Action.GRANTED, 1, ""),
        (Action.RESOLVED_AS_NOT_RUN, 1, "the bank has no charge"),
        (Action.LATE_COMPLETE_REFUSED, 1, ""),
        (Action.FAILED_RETRYABLE, 501, ""),
    ]
