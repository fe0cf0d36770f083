"""The verdict, on records that the real rules made and whose true number of runs is known."""

import random
from collections import Counter

import pytest

from semel_server.core import codec, rules
from semel_server.core import commands as c
from semel_server.core.limits import SECOND
from semel_server.core.record import Result, Source
from semel_server.service.admin.entries import history_of
from semel_server.verdict import RunVerdictKind, shows_a_run, verdict

pytestmark = pytest.mark.fast

LEASE = 30 * SECOND
NAME = (bytes(32), c.Policy("payments"), "charge:ann", "key", c.Actor("ana", "us"))
GRANTS = (c.Verdict.MISS, c.Verdict.RETRY, c.Verdict.TAKEOVER)


class Key:
    """One key, and a provider that counts its charges. Every report and finding is true."""

    def __init__(self):
        self.record, self.now, self.charges, self.claims = None, 1_000 * SECOND, 0, 0
        # The tokens of owners that charged and then stalled.
        self.stalled = []

    def send(self, kind, *fields, **named):
        self.now += 1
        changed, answer = rules.decide(self.record, kind(*NAME, *fields, **named), self.now)
        if changed:
            self.record = codec.decode_record(NAME[0], codec.encode(NAME[0], changed))
        return answer

    def attempt(self, ending, *, reconciles=False, observed=False, says_source=True):
        self.claims += 1
        token = str(self.claims)
        on_unknown = c.OnUnknown.RECONCILE if reconciles else c.OnUnknown.RETRY
        answer = self.send(c.Claim, "f", token, LEASE, token, on_unknown, observed=observed)
        if answer.verdict not in GRANTS:
            self.charges += observed
        elif reconciles and answer.record.previous_unknown and self.charges:
            self.send(c.Finish, token, Result(201), source=says_source * Source.RECONCILED)
        else:
            self._work(token, ending, says_source * Source.WORK)
        return self

    def _work(self, token, ending, source):
        self.charges += ending in ("succeeds", "stalls", "dies after", "times out after")
        if ending == "succeeds":
            self.send(c.Finish, token, Result(201), source=source)
        elif ending == "is declined":
            self.send(c.Finish, token, Result(402, failed=True), source=source)
        elif ending == "fails cleanly" or ending.startswith("times out"):
            self.send(c.Abandon, token, ending != "fails cleanly")
        else:
            self.now += LEASE
            self.stalled += [(token, source)] * (ending == "stalls")

    def wake(self):
        while self.stalled:
            token, source = self.stalled.pop()
            self.send(c.Finish, token, Result(201), source=source)
        return self

    def resolve(self):
        self.send(c.Resolve, self.record.attempt, Result(201) if self.charges else None, "asked")
        return self

    @property
    def history(self):
        return history_of(c.Lookup(*NAME), self.record, self.now, payloads=False)

    @property
    def told(self):
        return verdict(self.history)


ENDINGS = ["succeeds", "is declined", "stalls", "stalls", "dies before", "dies after"]
ENDINGS += ["times out before", "times out after", "fails cleanly"]


def test_no_verdict_claims_more_than_is_true():
    kinds = Counter()
    for seed in range(1500):
        rng, key = random.Random(seed), Key()
        style = {
            "reconciles": rng.random() < 0.3,
            "observed": rng.random() < 0.1,
            "says_source": rng.random() < 0.7,
        }
        for _ in range(rng.randint(1, 6)):
            for _ in range(rng.choice([0] * 19 + [20])):
                key.attempt("fails cleanly", **style)
            key.attempt(rng.choice(ENDINGS), **style)
            rng.choice([key.wake, key.resolve, *[lambda: None] * 4])()
            told = key.told
            kinds[told.kind] += 1
            assert told.at_least <= key.charges, seed
            assert told.at_most is None or key.charges <= told.at_most, seed
            if told.kind in (RunVerdictKind.ONCE, RunVerdictKind.NOT_RUN, RunVerdictKind.ERROR):
                assert key.charges == (told.kind is RunVerdictKind.ONCE), seed
            assert (told.kind is RunVerdictKind.OBSERVED) == style["observed"], seed
            assert told.kind is not RunVerdictKind.SEVERAL or key.charges > 1, seed
    assert kinds.keys() == set(RunVerdictKind) - {
        RunVerdictKind.RUNNING,
        RunVerdictKind.LOST,
        RunVerdictKind.NO_RECORD,
    }


def after(*endings, **style):
    key = Key()
    for ending in endings:
        key.attempt(ending, **style)
    return key.wake()


@pytest.mark.parametrize(
    ("endings", "style", "title", "words"),
    [
        (["succeeds"] * 3, {"observed": True}, "This key was only observed", "2 more began"),
        (["stalls", "succeeds"], {"reconciles": True}, "The work ran once", "found afterwards"),
        (["stalls", "stalls", "succeeds"], {}, "The work ran 3 times", "duplicates to undo"),
        (["stalls", "dies after", "succeeds"], {}, "The work ran at least twice", "1 attempt may"),
        (["stalls", "is declined"], {}, "The work succeeded, but retries get an error", "402"),
        (["fails cleanly"] * 20 + ["succeeds"], {}, "The work ran once", "One attempt did it"),
        (["fails cleanly"], {}, "The work did not run", "ended before acting"),
        (["is declined"], {}, "The work ran once, and ended in an error", "402"),
        (["dies after", "succeeds"], {}, "The work may have run more than once", "for certain"),
    ],
)
def test_each_says_what_happened(endings, style, title, words):
    told = after(*endings, **style).told
    assert told.title == title and words in told.text


def test_an_expired_record_claims_no_more_than_it_kept():
    keys = [after("succeeds"), after("dies after", "succeeds"), after("succeeds", observed=True)]
    for key in keys:
        key.now = key.record.expires_at
        key.record = rules.as_of(key.record, key.now)
    assert [key.told.at_most for key in keys] == [1, 2, None]


def test_a_late_result_contradicts_a_finding_that_nothing_happened():
    assert not shows_a_run(after("dies after").history.entry)
    assert shows_a_run(after("stalls", "dies before").history.entry)
