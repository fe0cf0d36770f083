"""What a record proves about how often its work ran."""

import random

import pytest
from msgspec.structs import replace

from semel_server.core import codec, rules
from semel_server.core import commands as c
from semel_server.core.commands import OnUnknown, Verdict
from semel_server.core.limits import SECOND
from semel_server.core.record import Action, Result, Source
from semel_server.core.rules import changes

LEASE = 30 * SECOND


class Key:
    """Each attempt's token is its number."""

    def __init__(self):
        self.record, self.now = None, 1_000 * SECOND

    def send(self, kind, *fields, **named):
        command = kind(b"id", c.Policy("n"), "", "key", c.Actor("ana", "us"), *fields, **named)
        self.now += 1
        changed, answer = rules.decide(self.record, command, self.now)
        if changed:
            self.record = codec.decode_record(b"id", codec.encode(b"id", changed))
        return answer.verdict

    def claim(self, **named):
        token = str(self.record.attempt + 1 if self.record else 1)
        return self.send(c.Claim, "f", token, LEASE, **named)

    def play(self, story):
        for step in story.split():
            word, _, number = step.partition(":")
            latest = self.record.attempt if self.record else 0
            attempt = latest + int(number) if number.startswith("-") else int(number or latest)
            if word == "claim":
                self.claim()
            elif word in ("reconcile", "receipt"):
                self.claim(on_unknown=OnUnknown.RECONCILE, has_receipt=word == "receipt")
            elif word == "lapse":
                self.now += LEASE
            elif word in ("clean", "timeout"):
                self.send(c.Abandon, str(attempt), word == "timeout")
            elif word in ("not_run", "happened"):
                self.send(c.Resolve, attempt, Result() if word == "happened" else None, "why")
            else:
                self.send(c.Finish, str(attempt), Result(201), source=Source[word.upper()])
        return self

    @property
    def bounds(self):
        return rules.runs_of(self.record)[:2]


STORIES = {
    "claim": (0, 1),
    "claim clean": (0, 0),
    "claim unspecified": (1, 1),
    "claim adopted": (1, 1),
    "claim timeout happened": (1, 1),
    "claim timeout not_run": (0, 0),
    "claim timeout not_run claim unspecified": (1, 1),
    "claim timeout not_run claim unspecified unspecified:1": (2, 2),
    "claim lapse claim unspecified": (1, 2),
    "claim lapse claim lapse claim unspecified unspecified:1 unspecified:2": (3, 3),
    "claim lapse happened unspecified:1": (1, 1),
    "reconcile lapse reconcile reconciled unspecified:1": (1, 1),
    "reconcile lapse reconcile work": (1, 1),
    "reconcile lapse reconcile work unspecified:1": (2, 2),
    "reconcile lapse reconcile unspecified": (1, 1),
    "reconcile lapse reconcile unspecified unspecified:1": (1, 2),
    "reconcile lapse reconcile lapse reconcile reconciled": (1, 1),
    "reconcile lapse reconcile clean": (0, 1),
    "claim lapse claim lapse reconcile reconciled": (1, 2),
    "receipt lapse receipt unspecified unspecified:1": (1, 1),
    "claim timeout not_run receipt work unspecified:1": (2, 2),
    "claim clean " * 20 + "claim unspecified": (1, 1),
    "claim clean " * 200 + "claim unspecified": (1, 1),
    "claim timeout " + "claim clean " * 200 + "claim unspecified": (1, 2),
    "claim timeout not_run " * 100 + "claim unspecified": (1, 1),
    "claim timeout " * 100 + "claim unspecified unspecified:99": (2, 101),
}


@pytest.mark.parametrize("story", STORIES, ids=range(len(STORIES)))
def test_the_least_and_the_most_that_the_work_ran(story):
    assert Key().play(story).bounds == STORIES[story]


@pytest.mark.parametrize("seed", range(10))
def test_cutting_the_history_changes_no_count(seed, monkeypatch):
    choose = random.Random(seed).choice
    endings = ["clean", "clean", "timeout", "lapse", "timeout not_run"]
    story = ""
    for _ in range(150):
        late = f"{choose(list(Source)).name}:{choose([-1, -5])}"
        story += f" {choose(['claim', 'reconcile'])} {choose(endings)} {choose([late, '', '', ''])}"
    cut = Key().play(story).record
    monkeypatch.setattr(changes, "MAX_HISTORY", 10_000)
    whole = Key().play(story).record
    assert len(cut.history) == rules.MAX_HISTORY < len(whole.history)
    assert rules.runs_of(cut) == rules.runs_of(whole)
    counts = rules.runs_of(cut).counts
    assert counts.reported + counts.not_run + counts.unknown + counts.ruled_out == cut.attempt


def test_attempts_that_an_earlier_release_cut_from_the_history_stay_unknown():
    key = Key().play("claim clean " * 20 + "claim unspecified")
    key.record = replace(key.record, tally=None)
    assert key.bounds == (1, 6)


def test_an_earlier_releases_reconciled_key_is_not_said_to_have_run_twice():
    key = Key().play("reconcile lapse reconcile unspecified unspecified:1")
    history = tuple(replace(event, reconciling=None) for event in key.record.history)
    key.record = replace(key.record, history=history)
    assert key.bounds == (1, 2)


def test_a_late_result_leaves_its_code_beside_a_stored_error():
    key = Key().play("claim lapse claim")
    key.send(c.Finish, "2", Result(402, failed=True))
    key.play("unspecified:1")
    late = key.record.history[-1]
    assert (late.action, late.code, key.bounds) == (Action.LATE_COMPLETE_REFUSED, 201, (2, 2))


def test_each_observed_run_counts_once_however_often_its_claim_is_sent():
    key = Key()
    for _ in range(2):
        key.claim(observed=True, attempt_id="first")
    key.play("unspecified")
    for number in [*range(40), 39]:
        assert key.claim(observed=True, attempt_id=str(number)) is Verdict.HIT
    assert (key.record.observed.runs, key.bounds) == (40, (1, 41))
    assert key.record.result == Result(201)


def test_a_withdrawal_does_not_end_the_doubt_that_a_late_result_brought_back():
    key = Key()
    key.claim(attempt_id="never began")
    key.play("lapse claim clean not_run unspecified:2")
    key.send(c.Abandon, "", False, "", True, "never began")
    assert rules.in_doubt(key.record, key.now)
