"""Each rule of the checker, on a history that breaks it and on its nearest lawful neighbour."""

import math
import subprocess
import sys

import pytest

from tests.faults import checker, history, rules
from tests.faults.checker import Circumstances
from tests.faults.history import Answer, Key, Kind, Operation, Request, Status
from tests.faults.story import Namespace
from tests.support.programs import ROOT

pytestmark = pytest.mark.fast

KEY = Key("payments", "", "order-1")


def op(at, kind, answer, *, took=0.1, **request):
    received = math.inf if answer.status is Status.NO_ANSWER else at + took
    return Operation(Request(kind, KEY, **request), answer, at, received)


def claim(at, status, **request):
    return op(at, Kind.CLAIM, Answer(status), **request)


def grant(at, attempt, *, token=None, doubt=False, checkpoint=0, lease=1, **request):
    answer = Answer(Status.ACQUIRED, attempt, "", token or f"t{attempt}", doubt, checkpoint)
    return op(at, Kind.CLAIM, answer, lease=lease, **request)


def replay(at, result, attempt=1, **request):
    return op(at, Kind.CLAIM, Answer(Status.REPLAY, attempt, result), **request)


def lookup(at, status):
    return op(at, Kind.LOOKUP, Answer(status))


def owner(at, kind, attempt, status=Status.OK, **request):
    return op(at, kind, Answer(status), token=f"t{attempt}", **request)


def complete(at, attempt, result, status=Status.OK, **request):
    return owner(at, Kind.COMPLETE, attempt, status, result=result, **request)


def broken(operations, namespace=None, calm_from=0):
    namespaces = {KEY.namespace: namespace or Namespace(retention=100)}
    return {
        violation.rule
        for violation in checker.check(operations, namespaces, Circumstances(calm_from))
    }


FIRST = grant(0, 1)
TAKEOVER = grant(2, 2, doubt=True)
DONE = complete(0.5, 1, "a")
CLEAN = [grant(0, 1, on_unknown="hold"), owner(0.2, Kind.FAIL_RETRYABLE, 1)]
LATE = complete(0.6, 1, "a", Status.LEASE_LOST)
# The server could not store it, and may apply it at any later time.
KEPT = complete(0.5, 1, "a", Status.NO_ANSWER)
RESOLVED = op(2, Kind.RESOLVE, Answer(Status.OK, 1), result="found", attempt=1)
WITHDRAWN = op(0.5, Kind.WITHDRAW, Answer(Status.OK), attempt_id="x")

# A rule, a history that breaks it, and one that differs as little as it can and does not.
CASES = {
    "a kept result replaces a later attempt's": (
        "one_result",
        [FIRST, KEPT, TAKEOVER, complete(2.2, 2, "b"), replay(3, "a", 2)],
        [FIRST, KEPT, TAKEOVER, complete(2.2, 2, "b"), replay(3, "b", 2)],
    ),
    "a kept result replaces an operator's": (
        "one_result",
        [FIRST, KEPT, RESOLVED, replay(3, "a")],
        [FIRST, KEPT, RESOLVED, replay(3, "found")],
    ),
    "a withdrawn Claim is granted": (
        "no_grant_after_a_withdrawal",
        [WITHDRAWN, grant(1, 1, attempt_id="x")],
        [WITHDRAWN, grant(1, 1, attempt_id="y")],
    ),
    "a withdrawal clears the doubt of another caller's attempt": (
        "doubt_is_reported",
        [grant(0, 1, attempt_id="y"), WITHDRAWN, grant(2, 2)],
        [claim(0, Status.NO_ANSWER, attempt_id="x"), WITHDRAWN, grant(2, 2)],
    ),
    "two tokens for one attempt": (
        "one_grant_per_attempt",
        [grant(0, 1, attempt_id="x"), grant(0, 1, token="other", attempt_id="x")],
        [grant(0, 1, attempt_id="x"), grant(0, 1, attempt_id="x")],
    ),
    "one token for two callers": (
        "one_grant_per_attempt",
        [grant(0, 1, attempt_id="x"), grant(0, 1, attempt_id="y")],
        [grant(0, 1, attempt_id="x"), claim(0, Status.IN_PROGRESS, attempt_id="y")],
    ),
    "an empty attempt id matches": ("one_grant_per_attempt", [FIRST, FIRST], [FIRST]),
    "a late owner is obeyed": (
        "one_valid_token",
        [FIRST, TAKEOVER, owner(3, Kind.RENEW, 1)],
        [FIRST, TAKEOVER, owner(3, Kind.RENEW, 1, Status.LEASE_LOST)],
    ),
    "a token that was never granted is obeyed": (
        "one_valid_token",
        [FIRST, owner(0.5, Kind.RENEW, 7)],
        [FIRST, owner(0.5, Kind.RENEW, 1)],
    ),
    "a live lease is taken": (
        "no_takeover_of_a_live_lease",
        [FIRST, grant(0.5, 2, doubt=True)],
        [FIRST, grant(0.5, 2, doubt=True, took=0.6)],
    ),
    "a renewed lease is taken": (
        "no_takeover_of_a_live_lease",
        [FIRST, owner(0.9, Kind.RENEW, 1, lease=5), TAKEOVER],
        [FIRST, owner(0.9, Kind.RENEW, 1, Status.NO_ANSWER, lease=5), TAKEOVER],
    ),
    "a live lease is called unknown": (
        "no_takeover_of_a_live_lease",
        [FIRST, lookup(0.5, Status.UNKNOWN)],
        [FIRST, owner(0.2, Kind.FAIL_UNKNOWN, 1, Status.NO_ANSWER), lookup(0.5, Status.UNKNOWN)],
    ),
    "a lease is taken before its owner gives up": (
        "no_takeover_of_a_live_lease",
        [FIRST, grant(0.5, 2), owner(0.7, Kind.FAIL_RETRYABLE, 1, Status.LEASE_LOST)],
        [FIRST, grant(0.5, 2), owner(0.5, Kind.FAIL_RETRYABLE, 1, Status.LEASE_LOST)],
    ),
    "a granted key is absent": (
        "no_grant_lost",
        [FIRST, lookup(0.2, Status.ABSENT)],
        [FIRST, lookup(0.05, Status.ABSENT)],
    ),
    "the only owner is refused": (
        "no_grant_lost",
        [FIRST, complete(2, 1, "a", Status.LEASE_LOST)],
        [FIRST, claim(1.5, Status.NO_ANSWER), complete(2, 1, "a", Status.LEASE_LOST)],
    ),
    "the owner is refused though its rival was too": (
        "no_grant_lost",
        [*CLEAN, claim(0.4, Status.IN_PROGRESS, attempt_id="x"), LATE],
        [*CLEAN, claim(0.4, Status.IN_PROGRESS), LATE],
    ),
    "a result is replaced": (
        "one_result",
        [FIRST, DONE, complete(1, 1, "b")],
        [FIRST, DONE, complete(1, 1, "b", Status.ALREADY_FINISHED)],
    ),
    "a refused result is replayed": (
        "one_result",
        [FIRST, complete(0.5, 1, "a", Status.OVERLOADED), replay(1, "a")],
        [FIRST, complete(0.5, 1, "a", Status.NO_ANSWER), replay(1, "a")],
    ),
    "an acknowledged result is missing": (
        "no_result_lost",
        [FIRST, DONE, claim(0.7, Status.IN_PROGRESS)],
        [FIRST, DONE, claim(0.55, Status.IN_PROGRESS)],
    ),
    "a replayed result is missing": (
        "no_result_lost",
        [FIRST, complete(0.5, 1, "a", Status.NO_ANSWER), replay(1, "a"), lookup(2, Status.UNKNOWN)],
        [FIRST, complete(0.5, 1, "a", Status.NO_ANSWER), lookup(2, Status.UNKNOWN), replay(3, "a")],
    ),
    "a result expires early": (
        "no_early_expiry",
        [FIRST, DONE, claim(100.2, Status.EXPIRED)],
        [FIRST, DONE, claim(100.6, Status.EXPIRED)],
    ),
    "doubt expires": (
        "only_a_result_expires",
        [FIRST, claim(200, Status.EXPIRED)],
        [FIRST, complete(0.5, 1, "a", Status.NO_ANSWER), claim(200, Status.EXPIRED)],
    ),
    "a finished key is granted": (
        "no_grant_after_a_finish",
        [FIRST, complete(0.5, 1, "a", took=9), TAKEOVER],
        [FIRST, complete(0.5, 1, "a", Status.NO_ANSWER), TAKEOVER],
    ),
    "a lapse goes unreported": ("doubt_is_reported", [FIRST, grant(2, 2)], [FIRST, TAKEOVER]),
    "a grant that nobody received goes unreported": (
        "doubt_is_reported",
        [claim(0, Status.NO_ANSWER), grant(2, 2)],
        [claim(0, Status.NO_ANSWER), grant(2, 1)],
    ),
    "a clean failure erases earlier doubt": (
        "doubt_is_reported",
        [FIRST, TAKEOVER, owner(2.5, Kind.FAIL_RETRYABLE, 2), grant(3, 3)],
        [FIRST, TAKEOVER, owner(2.5, Kind.FAIL_RETRYABLE, 2), grant(3, 3, doubt=True)],
    ),
    "doubt is invented": (
        "doubt_is_reported",
        [FIRST, owner(0.5, Kind.FAIL_RETRYABLE, 1), TAKEOVER],
        [FIRST, owner(0.5, Kind.FAIL_RETRYABLE, 1), grant(0.7, 2)],
    ),
    "a refused Fail erases doubt": (
        "doubt_is_reported",
        [
            *(FIRST, TAKEOVER, owner(2.2, Kind.FAIL_RETRYABLE, 1, Status.LEASE_LOST)),
            *(owner(2.5, Kind.FAIL_RETRYABLE, 2), grant(3, 3)),
        ],
        [
            *(FIRST, grant(2, 2), owner(2, Kind.FAIL_RETRYABLE, 1, Status.LEASE_LOST)),
            *(owner(2.5, Kind.FAIL_RETRYABLE, 2), grant(3, 3)),
        ],
    ),
    "doubt comes back before any late result": (
        "doubt_is_reported",
        [*CLEAN, grant(0.4, 2, attempt_id="x"), grant(0.4, 2, doubt=True, attempt_id="x"), LATE],
        [*CLEAN, grant(0.4, 2, attempt_id="x"), grant(0.8, 2, doubt=True, attempt_id="x"), LATE],
    ),
    "a held key is granted": (
        "held_keys_stay_held",
        [grant(0, 1, on_unknown="hold"), TAKEOVER],
        [grant(0, 1, on_unknown="hold"), grant(2, 2, doubt=True, on_unknown="reconcile")],
    ),
    "a checkpoint goes back": (
        "no_checkpoint_lost",
        [FIRST, owner(0.5, Kind.RENEW, 1, checkpoint=2), grant(2, 2, doubt=True, checkpoint=1)],
        [FIRST, owner(0.5, Kind.RENEW, 1, checkpoint=2), grant(2, 2, doubt=True, checkpoint=2)],
    ),
    "another payload gets the result": (
        "one_payload",
        [FIRST, DONE, replay(1, "a", fingerprint="other")],
        [FIRST, DONE, claim(1, Status.MISMATCH, fingerprint="other")],
    ),
    "the same payload is refused": (
        "one_payload",
        [FIRST, claim(0.5, Status.MISMATCH)],
        [FIRST, claim(0.5, Status.IN_PROGRESS)],
    ),
    "the server fails": (
        "no_unexpected_error",
        [claim(0, Status.ERROR)],
        [claim(0, Status.OVERLOADED)],
    ),
}


@pytest.mark.parametrize(("rule", "unlawful", "lawful"), CASES.values(), ids=CASES)
def test_a_rule_tells_a_violation_from_its_lawful_neighbour(rule, unlawful, lawful):
    assert rule in broken(unlawful)
    assert broken(lawful) <= {"answerable_in_the_end"}


def test_a_namespace_can_ask_for_the_hold():
    assert "held_keys_stay_held" in broken([FIRST, TAKEOVER], Namespace(hold=True))


def test_a_key_must_be_answered_after_the_faults():
    operations = [FIRST, DONE, replay(1, "a")]
    assert broken(operations, calm_from=0.9) == set()
    assert broken(operations, calm_from=1.1) == {"answerable_in_the_end"}


def test_every_rule_has_a_case():
    tested = {rule for rule, _, _ in CASES.values()} | {"answerable_in_the_end"}
    assert tested == {rule.__name__ for rule in rules.ONE_LIFE} | {
        "answerable_in_the_end",
        "no_unexpected_error",
    }


def test_the_checker_imports_nothing_of_the_product():
    script = "import sys, tests.faults.checker; print([m for m in sys.modules if 'semel' in m])"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b"[]"


def test_a_killed_caller_leaves_its_last_call_unanswered(tmp_path):
    path = tmp_path / "history.jsonl"
    recorder = history.Recorder(path)
    recorder.received(recorder.sending(0, [FIRST.request]), [FIRST.answer])
    recorder.received(recorder.sending(1, [DONE.request]), [DONE.answer])
    recorder.close()
    path.write_bytes(path.read_bytes()[:-5])

    granted, cut_short = history.read([path])

    assert (granted.request, granted.answer) == (FIRST.request, FIRST.answer)
    assert granted.sent <= granted.received <= cut_short.sent
    assert (cut_short.request, cut_short.answer.status) == (DONE.request, Status.NO_ANSWER)
    assert cut_short.received == math.inf
