"""Drives the rules through random histories of one key, beside a model written from the contract.

The model shares no code with the rules. It keeps a list of attempts and never reaps, so reaping
the real record must change no answer. The invariants state the promises without the model.
"""

from collections import Counter
from dataclasses import replace
from math import inf

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from hypothesis.stateful import run_state_machine_as_test as run

from semel_server.core import codec, rules
from semel_server.core import commands as c
from semel_server.core.commands import OnUnknown, Policy, Verdict
from semel_server.core.limits import FOREVER, SECOND
from semel_server.core.record import Checkpoint, Result, revision
from tests.unit.rules_model import Attempt, Life

GRANTS = {Verdict.MISS, Verdict.RETRY, Verdict.TAKEOVER}
REPAIRS = {Verdict.RESOLVED, Verdict.RECONCILED, Verdict.CORRECTED, Verdict.REDACTED}


def spans(*seconds):
    return st.sampled_from([FOREVER if s == inf else s * SECOND for s in seconds])


policies = st.builds(
    Policy,
    namespace=st.just("n"),
    retention=spans(100, 20, inf),
    tombstone=spans(100, 0, inf),
    hold=st.booleans(),
)
leases = spans(5, 1, 15)
results = st.builds(Result, body=st.sampled_from([b"a", b"b"]))
endings = st.sampled_from(["retryable", "unknown", "unbind"])
# A fingerprint, and the strict one.
PAYLOADS = [("f", "s"), ("f", ""), ("f", "t"), ("g", "s"), ("g", "")]
sequences = st.none() | st.integers(0, 2)
# Counted back from the newest token, so that most calls come from the owner.
owners = st.sampled_from([1, 1, 1, 2, 3])


class OneKey(RuleBasedStateMachine):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen
        self.now = 1_000 * SECOND
        self.regained = 0
        self.stored = None
        self.life = None
        self.shown = None
        self.tokens = ["never granted"] * 3
        # What callers have been told, for the invariants.
        self.acknowledged = None
        self.held = False

    def command(self, kind, *fields):
        return kind(b"id", self.policy, "", "key", c.Actor("who", "where"), *fields)

    def ask(self, kind, *fields):
        return rules.decide(self.stored, self.command(kind, *fields), self.now, self.regained)

    def apply(self, kind, *fields):
        changed, answer = self.ask(kind, *fields)
        if changed is not None:
            self.stored = codec.decode_record(b"id", codec.encode(b"id", changed))
        self.seen[answer.verdict] += 1
        if answer.verdict not in GRANTS | REPAIRS:
            self.check_a_resend_changes_no_result(answer, kind, fields)
        return answer

    def check_a_resend_changes_no_result(self, first, kind, fields):
        _, again = self.ask(kind, *fields)
        late = first.verdict is Verdict.LATE_COMPLETE
        assert again.verdict is (Verdict.LEASE_LOST if late else first.verdict)
        if first.record:
            assert again.record.result == first.record.result
            assert again.record.attempt == first.record.attempt

    def retained(self):
        return self.life if self.life and self.now < self.life.expires else None

    def owned_by(self, token):
        life = self.retained()
        return life if life and life.last.token == token and not life.last.revoked else None

    @initialize(
        policy=policies,
        sequence=sequences,
        ending=st.none() | endings,
        retry_after=st.sampled_from([None, None, 15, 110]),
        receipt=st.booleans(),
        meanwhile=st.sampled_from([None, "an outage", "receipts are adopted"]),
    )
    def begin(self, policy, sequence, ending, retry_after, receipt, meanwhile):
        """Start some way in: few purely random histories get as far."""
        self.policy = policy
        on_unknown = OnUnknown.RECONCILE if receipt else OnUnknown.RETRY
        self.claim(PAYLOADS[0], 5 * SECOND, "a", on_unknown, receipt, 0)
        self.renew(1, 5 * SECOND, sequence)
        if ending:
            self.abandon(1, ending)
        if retry_after:
            self.time_passes(retry_after, short=False, outage=meanwhile == "an outage")
            self.reap()
            if meanwhile == "an outage":
                self.resolve(0, None, reconciler=True)
            receipt |= meanwhile == "receipts are adopted"
            self.claim(PAYLOADS[0], 5 * SECOND, "b", OnUnknown.RECONCILE, receipt, 0)

    @rule(policy=policies)
    def reconfigure(self, policy):
        self.policy = policy

    @rule(seconds=st.sampled_from([5, 1, 15, 20, 100]), short=st.booleans(), outage=st.booleans())
    def time_passes(self, seconds, short, outage):
        self.now += seconds * SECOND - short
        if outage:
            self.regained = self.now
        if self.life and self.now >= self.life.forgotten:
            self.life = None
        if self.life:
            held = self.life.hold
            self.life.grow_old(self.now)
            self.seen["held by age"] += self.life.hold and not held

    @rule()
    def reap(self):
        if self.stored and rules.reap_at(self.stored) <= self.now:
            self.stored = rules.as_of(self.stored, self.now)
            assert self.stored is None or rules.reap_at(self.stored) > self.now
            self.seen["reaped"] += 1

    def may_renew(self, life):
        grace = self.now - self.regained < min(life.last.lease, 10 * SECOND)
        return life.last.ending is None and grace

    def expected_of_claim(self, payload, attempt_id, on_unknown, receipt):
        life = self.life
        if life is None:
            return Verdict.MISS
        if self.now >= life.expires:
            return Verdict.EXPIRED
        if not life.matches(*payload):
            return Verdict.MISMATCH
        if life.result:
            return Verdict.HIT
        running = life.last.ending is None
        if attempt_id and attempt_id == life.last.attempt_id and not (running and life.blind):
            return Verdict.RESENT if running else Verdict.LEASE_LOST
        if life.live(self.now) or self.may_renew(life):
            return Verdict.CONFLICT
        if life.blind:
            return Verdict.HELD
        if receipt and life.bare and life.in_doubt(self.now) and (life.hold or self.policy.hold):
            self.seen["no receipt to find"] += 1
            return Verdict.HELD
        hold = life.hold or self.policy.hold or on_unknown is OnUnknown.HOLD
        if hold and life.in_doubt(self.now) and on_unknown is not OnUnknown.RECONCILE:
            return Verdict.HELD
        return Verdict.TAKEOVER if running else Verdict.RETRY

    @rule(
        payload=st.sampled_from([PAYLOADS[0]] * 4 + PAYLOADS),
        lease=leases,
        attempt_id=st.sampled_from(["", "a", "b"]),
        on_unknown=st.sampled_from([OnUnknown.RETRY, *OnUnknown]),
        receipt=st.booleans(),
        retention=spans(0, 0, 0, 120),
    )
    def claim(self, payload, lease, attempt_id, on_unknown, receipt, retention):
        fingerprint, strict = payload
        receipt &= on_unknown is OnUnknown.RECONCILE
        token = f"token {len(self.tokens)}"
        expected = self.expected_of_claim(payload, attempt_id, on_unknown, receipt)
        asked = fingerprint, token, lease, attempt_id, on_unknown, strict, receipt, False, retention
        answer = self.apply(c.Claim, *asked)
        assert answer.verdict is expected
        life, record = self.life, answer.record
        if expected in GRANTS:
            life = self.life = life or Life()
            if life.free():
                self.seen["rebound"] += life.fingerprint not in ("", fingerprint)
                life.fingerprint, life.strict = payload
            life.strict = life.strict or strict
            if on_unknown is not OnUnknown.RECONCILE:
                life.bare = True
            elif receipt or not life.unaccounted():
                life.bare = False
            life.retention = max(life.retention, retention)
            assert (record.token, record.previous_unknown) == (token, life.unaccounted())
            life.attempts.append(Attempt(token, attempt_id, lease, self.now + lease, receipt))
            life.hold |= on_unknown is not OnUnknown.RETRY
            life.written(self.policy, self.now)
            self.tokens.append(token)
            self.held = False
        elif expected is Verdict.RESENT:
            assert record.token == life.last.token
            self.extend(life, lease)
        elif expected is Verdict.HELD and (self.policy.hold or life.blind):
            # Doubt that is held by its age keeps its deadline.
            if not life.hold:
                life.written(self.policy, self.now)
            self.held = life.expires == inf
        elif expected is Verdict.HIT:
            assert record.result == life.result

    def extend(self, life, lease):
        life.last.lease, life.last.until = lease, max(life.last.until, self.now + lease)
        life.written(self.policy, self.now)
        self.held = False

    def store_result(self, life, result, answer):
        life.result, life.checkpoint, life.blind = result, None, False
        life.written(self.policy, self.now)
        self.acknowledged = result, answer.record.expires_at, answer.record.forget_at
        self.held = False

    def contradict(self, life):
        earlier = {attempt.ending for attempt in life.attempts[life.resolved : -1]}
        life.late = True
        if not (life.result or life.contradicted or life.blind or earlier & {None, "unknown"}):
            life.contradicted = True
            life.written(self.policy, self.now)
            self.held = False

    @rule(owner=owners, result=results, final=st.booleans())
    def finish(self, owner, result, final):
        token, result = self.tokens[-owner], Result(body=result.body, failed=final)
        life = self.owned_by(token)
        answer = self.apply(c.Finish, token, result)
        if life and life.last.erased:
            result = Result(failed=final, omitted=True)
            self.seen["stayed erased"] += 1
        accepted = Verdict.FAILED if final else Verdict.COMPLETED
        if life is None:
            assert answer.verdict in (Verdict.LEASE_LOST, Verdict.LATE_COMPLETE)
            if answer.verdict is Verdict.LATE_COMPLETE:
                self.contradict(self.life)
        elif life.last.ending is None or (life.last.ending == "unknown" and not final):
            assert answer.verdict is accepted
            life.last.ending = "result"
            self.store_result(life, result, answer)
        else:
            same = life.result == result
            assert answer.verdict is (accepted if same else Verdict.ALREADY_FINISHED)

    @rule(owner=owners, ending=endings)
    def abandon(self, owner, ending):
        life = self.owned_by(self.tokens[-owner])
        unbind, ending = ending == "unbind", ending.replace("unbind", "retryable")
        verdict = self.apply(
            c.Abandon, self.tokens[-owner], ending == "unknown", "", unbind
        ).verdict
        if life is None:
            assert verdict is Verdict.LEASE_LOST
        elif life.last.ending is None:
            assert verdict is Verdict.FAILED
            life.last.ending = ending
            life.last.unbind = unbind and not (life.checkpoint or life.blind)
            life.written(self.policy, self.now)
            self.held = False
        else:
            same = life.last.ending == ending
            assert verdict is (Verdict.FAILED if same else Verdict.ALREADY_FINISHED)

    @rule(owner=owners, lease=leases, sequence=sequences)
    def renew(self, owner, lease, sequence):
        sent = None if sequence is None else Checkpoint(sequence, b"%d" % self.now)
        life = self.owned_by(self.tokens[-owner])
        verdict = self.apply(c.Renew, self.tokens[-owner], lease, sent).verdict
        if life is None or life.last.ending:
            assert verdict is (Verdict.ALREADY_FINISHED if life else Verdict.LEASE_LOST)
            return
        assert verdict is Verdict.RENEWED
        if sent and not (life.checkpoint and sequence < life.checkpoint.sequence):
            life.checkpoint = sent
            if life.last.erased:
                life.checkpoint, life.blind, life.hold = None, True, True
        self.extend(life, lease)

    @rule(stale=st.sampled_from([0, 0, 1]), result=st.none() | results, reconciler=st.booleans())
    def resolve(self, stale, result, reconciler):
        life = self.retained()
        attempt = len(life.attempts) - stale if life else 1
        answer = self.apply(c.Resolve, attempt, result, "why", "", reconciler)
        if stale or not (life and life.in_doubt(self.now)):
            assert answer.verdict is Verdict.NOT_IN_DOUBT
            return
        if reconciler and self.may_renew(life):
            assert answer.verdict is Verdict.OWNER_MAY_RENEW
            return
        if reconciler and not result and (life.late or life.blind):
            assert answer.verdict is Verdict.WORK_RAN
            return
        assert answer.verdict is (Verdict.RECONCILED if reconciler else Verdict.RESOLVED)
        if reconciler and result and life.last.erased:
            result = Result(omitted=True)
        life.resolved, life.last.ending, life.last.revoked = len(life.attempts), "resolved", True
        life.contradicted = life.blind = life.last.unbind = False
        life.written(self.policy, self.now)
        self.held = False
        if result:
            self.store_result(life, result, answer)

    @rule()
    def redact(self):
        life = self.retained()
        verdict = self.apply(c.Redact, "why").verdict
        assert verdict is (Verdict.REDACTED if life and life.result else Verdict.NOT_FINISHED)
        if verdict is Verdict.REDACTED:
            life.result = Result(failed=life.result.failed, omitted=True)
            self.acknowledged = life.result, *self.acknowledged[1:]

    @rule(result=results)
    def correct(self, result):
        life = self.retained()
        verdict = self.apply(c.Correct, result, "why").verdict
        assert verdict is (Verdict.CORRECTED if life and life.result else Verdict.NOT_FINISHED)
        if verdict is Verdict.CORRECTED:
            life.result = result
            self.acknowledged = result, *self.acknowledged[1:]

    @rule()
    def erase(self):
        life = self.retained()
        assert self.apply(c.Erase, "why").verdict is Verdict.ERASED
        if life and (life.unaccounted() or life.checkpoint):
            life.last.erased = True
        if life and life.result:
            life.result = Result(failed=life.result.failed, omitted=True)
            self.acknowledged = life.result, *self.acknowledged[1:]
        elif life and life.checkpoint:
            life.checkpoint, life.blind, life.hold = None, True, True
            life.written(self.policy, self.now)
            self.seen["checkpoint erased"] += 1

    @rule()
    def show_to_an_operator(self):
        record = self.ask(c.Lookup)[1].record
        self.shown = self.shown if record is None else record

    @rule(kind=st.sampled_from([c.Resolve, c.Redact, c.Correct]))
    def repair_what_was_shown(self, kind):
        if self.shown is None:
            return
        own = {c.Resolve: [self.shown.attempt, None], c.Redact: [], c.Correct: [Result()]}[kind]
        record = self.ask(c.Lookup)[1].record
        changed, answer = self.ask(kind, *own, "why", revision(self.shown))
        if record == self.shown:
            assert answer.verdict is not Verdict.RECORD_CHANGED
        elif record is None or (record.result, record.history) != (
            self.shown.result,
            self.shown.history,
        ):
            assert (changed, answer.verdict) == (None, Verdict.RECORD_CHANGED)
            self.seen[answer.verdict] += 1

    @invariant()
    def lookup_agrees_with_the_model(self):
        changed, answer = self.ask(c.Lookup)
        life, record = self.life, answer.record
        assert changed is None
        assert (record is None) == (life is None)
        if life is None:
            return
        assert record.attempt == len(life.attempts)
        deadlines = min(life.expires, FOREVER), min(life.forgotten, FOREVER)
        assert (record.expires_at, record.forget_at) == deadlines
        if self.retained():
            assert (record.result, record.checkpoint) == (life.result, life.checkpoint)
            assert rules.in_doubt(record, self.now) == life.in_doubt(self.now)
            assert bool(answer.pending_for) == life.live(self.now)
            for payload in PAYLOADS:
                lookup = self.command(c.Lookup, *payload)
                assert rules.matches(record, lookup) == life.matches(*payload)
            if life.in_doubt(self.now) and (life.hold or self.policy.hold):
                held = rules.is_held(record, self.policy, self.now)
                assert held or life.a_retry_settles_it()
                if all(a.has_receipt for a in life.attempts) and not life.late:
                    assert held == life.blind
                self.seen["waits for a retry"] += not held
        else:
            assert (record.result, record.checkpoint, record.token) == (None, None, "")

    @invariant()
    def one_owner(self):
        lost = Verdict.LEASE_LOST
        valid = {t for t in self.tokens if self.ask(c.Renew, t, SECOND)[1].verdict is not lost}
        assert valid <= {self.tokens[-1]}

    @invariant()
    def one_result(self):
        result, expires_at, forget_at = self.acknowledged or (None, 0, 0)
        if self.now < expires_at:
            assert self.ask(c.Lookup)[1].record.result == result
        if self.now < forget_at:
            for fingerprint in "fg":
                probe = self.ask(c.Claim, fingerprint, "probe", SECOND, "a", OnUnknown.RECONCILE)
                assert probe[1].verdict in (Verdict.HIT, Verdict.MISMATCH, Verdict.EXPIRED)

    @invariant()
    def nothing_is_stuck_and_nothing_is_guessed(self):
        life = self.retained()
        if life is None or life.result:
            return
        claim = self.command(c.Claim, life.fingerprint, "probe", SECOND, "", OnUnknown.RECONCILE)
        later = max(self.now, life.last.until) if life.last.ending is None else self.now
        _, answer = rules.decide(self.stored, claim, later)
        if life.blind:
            assert answer.verdict is Verdict.HELD
            return
        assert answer.verdict in GRANTS
        assert answer.record.previous_unknown == life.unaccounted()

    @invariant()
    def a_withdrawal_ends_the_doubt_of_its_own_attempt_alone(self):
        if (life := self.retained()) is None:
            return
        for attempt_id in ("a", "b", "never sent"):
            named = [a for a in life.attempts if a.attempt_id == attempt_id]
            if len(named) > 1:
                continue
            _, answer = self.ask(c.Abandon, "", False, "", True, attempt_id)
            self.seen[answer.verdict] += 1
            assert answer.record.result == life.result
            # Only an attempt that has said nothing can turn out never to have begun.
            silent = [a for a in named if a.ending is None]
            others = [a for a in life.attempts[life.resolved :] if a not in silent]
            if replace(life, attempts=others, resolved=0).unaccounted():
                assert rules.is_open(answer.record)
            elif not (life.late or len(answer.record.history) == rules.MAX_HISTORY):
                assert not rules.is_open(answer.record)

    @invariant()
    def a_held_key_never_expires(self):
        if self.held:
            assert rules.as_of(self.stored, FOREVER - 1) == self.stored


def test_the_rules_keep_their_promises():
    seen = Counter()
    run(
        lambda: OneKey(seen),
        settings=settings(
            derandomize=True,
            database=None,
            deadline=None,
            max_examples=500,
            stateful_step_count=40,
            suppress_health_check=list(HealthCheck),
        ),
    )
    cases = {
        *Verdict,
        "reaped",
        "rebound",
        "checkpoint erased",
        "waits for a retry",
        "no receipt to find",
        "held by age",
        "stayed erased",
    }
    assert set(+seen) == cases - {Verdict.LOOKUP, Verdict.NOT_HTTP}, "some case was never reached"
