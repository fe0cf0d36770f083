"""Judges a history against the promises. It knows nothing of the server but what callers saw.

An operation takes effect at some moment between `sent` and `received`. One without an answer may
take effect at any later time, or never. A rule reports only what no such ordering can explain.
If the store is sent a write twice, the server may lose to the copy and answer by what came after.
Keys must not be forgotten during the history, since a forgotten key rightly starts again.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from tests.faults.history import Key, Kind, Operation, Status, is_decision

# In seconds: how far the store's time of day may stray from the monotonic clock within a lease.
CLOCK_SLACK = 0.01

_FINISHES = (Kind.COMPLETE, Kind.FAIL_FINAL)
_GIVING_UP = (Kind.FAIL_RETRYABLE, Kind.FAIL_UNKNOWN)
_READS = (Kind.CLAIM, Kind.LOOKUP)


class Namespace(NamedTuple):
    retention: float = math.inf
    hold: bool = False


class Violation(NamedTuple):
    rule: str
    key: Key
    evidence: tuple[Operation, ...]


class Story:
    """One key's operations."""

    def __init__(self, operations: list[Operation], namespace: Namespace, calm_from: float) -> None:
        self.operations = operations
        self.namespace = namespace
        self.calm_from = calm_from
        self.grants = self.answered(Status.ACQUIRED)
        self._attempts = {grant.answer.token: grant.answer.attempt for grant in self.grants}
        self.accepted = self.answered(Status.OK)
        self.leases = self.grants + [op for op in self.accepted if op.request.kind is Kind.RENEW]
        # Operations that showed a caller the key's result, or told it that its own was stored.
        self.results = [op for op in operations if result_of(op)]
        self.finished_by = min([op.received for op in self.results], default=math.inf)

    def answered(self, *statuses: Status) -> list[Operation]:
        return [op for op in self.operations if op.answer.status in statuses]

    def attempt(self, op: Operation) -> int:
        """The attempt that an answer names or that a request's token belongs to, or else 0."""
        return op.answer.attempt or self._attempts.get(op.request.token, 0)

    def maybe_applied(self, kinds: tuple[Kind, ...], before: float) -> list[Operation]:
        return [
            op
            for op in self.answered(Status.OK, Status.NO_ANSWER)
            if op.request.kind in kinds and op.sent < before
        ]

    def maybe_failed(self, kinds: tuple[Kind, ...], before: float) -> set[int]:
        """The attempts that such a Fail may have ended, even one refused as its successor won."""
        overtaken = [
            op
            for op in self.answered(Status.LEASE_LOST)
            if op.request.kind in kinds and op.sent < before and not any(self.successors(op))
        ]
        return set(map(self.attempt, self.maybe_applied(kinds, before) + overtaken))

    def successors(self, op: Operation) -> Iterator[Operation]:
        """The answers that had shown a later attempt by the time that `op` was sent."""
        attempt = self.attempt(op)
        return (o for o in self.operations if o.answer.attempt > attempt and o.received < op.sent)

    def contradicted(self, op: Operation) -> bool:
        """Whether an earlier owner that said nothing happened may since have sent a result."""
        cleared = self.maybe_failed((Kind.FAIL_RETRYABLE,), op.received)
        return any(
            late.request.kind is Kind.COMPLETE
            and late.sent < op.received
            and self.attempt(late) in cleared
            and self.attempt(late) < op.answer.attempt
            for late in self.answered(Status.LEASE_LOST, Status.NO_ANSWER)
        )


Evidence = Iterator[tuple[Operation, ...]]


def result_of(op: Operation) -> str:
    if op.answer.status is Status.OK:
        return op.request.result
    return op.answer.result if is_decision(op.answer) else ""


def one_grant_per_attempt(story: Story) -> Evidence:
    """An attempt has one token and goes to one Claim, though that Claim may be sent again."""
    for i, first in enumerate(story.grants):
        for second in story.grants[i + 1 :]:
            same_attempt = first.answer.attempt == second.answer.attempt
            same_token = first.answer.token == second.answer.token
            resent = "" != first.request.attempt_id == second.request.attempt_id
            if same_attempt != same_token or (same_attempt and not resent):
                yield first, second


def one_valid_token(story: Story) -> Evidence:
    """Once a later attempt has been seen, an earlier one is neither granted nor obeyed."""
    for op in story.grants + story.accepted:
        if not story.attempt(op):
            yield (op,)
        for later in story.successors(op):
            yield later, op


def no_takeover_of_a_live_lease(story: Story) -> Evidence:
    """A lease lasts from when it was asked for, unless its owner gives up."""
    for lease in story.leases:
        attempt = story.attempt(lease)
        ends = lease.sent + lease.request.lease - CLOCK_SLACK
        for op in story.answered(Status.ACQUIRED, Status.HELD, Status.UNKNOWN):
            if op.answer.status is Status.ACQUIRED:
                follows = op.answer.attempt > attempt
            else:
                follows = op.sent > lease.received
            early = follows and op.received < ends
            if early and attempt not in story.maybe_failed(_GIVING_UP, op.received):
                yield lease, op


def no_grant_lost(story: Story) -> Evidence:
    """An owner is turned away only if a later Claim may have won, or retention has ended."""
    for grant in story.grants:
        # Without an attempt id, a Claim that loses to the copy of its own write cannot tell.
        anonymous = [
            op
            for op in story.answered(Status.IN_PROGRESS, Status.HELD)
            if not op.request.attempt_id and op.received > grant.sent
        ]
        for op in story.answered(Status.ABSENT, Status.LEASE_LOST):
            if op.answer.status is Status.ABSENT and op.sent > grant.received:
                yield grant, op
            elif op.request.token == grant.answer.token:
                rivals = [
                    rival
                    for rival in story.answered(Status.ACQUIRED, Status.NO_ANSWER) + anonymous
                    if rival.request.kind is Kind.CLAIM
                    and rival.sent < op.received
                    and not 0 < rival.answer.attempt <= grant.answer.attempt
                ]
                if not rivals and op.received < grant.sent + story.namespace.retention:
                    yield grant, op


def one_result(story: Story) -> Evidence:
    """Everyone sees the same result, and it is one that an owner sent and was not refused."""
    for op in story.results:
        if result_of(op) != result_of(story.results[0]):
            yield story.results[0], op
        offered = story.maybe_applied(_FINISHES, op.received)
        if result_of(op) not in [offer.request.result for offer in offered]:
            yield (op,)


def no_result_lost(story: Story) -> Evidence:
    """Once anyone has been told of a result, every later Claim and Lookup finds it."""
    for op in story.operations:
        asked = op.request.kind in _READS and op.sent > story.finished_by and is_decision(op.answer)
        if (
            asked
            and not result_of(op)
            and op.answer.status not in (Status.MISMATCH, Status.EXPIRED)
        ):
            yield min(story.results, key=lambda seen: seen.received), op


def no_early_expiry(story: Story) -> Evidence:
    """Retention counts from the last lease and from the first time that the result was sent."""
    for op in story.answered(Status.EXPIRED):
        changes = [lease for lease in story.leases if lease.received < op.sent]
        if story.finished_by < op.sent:
            changes += story.maybe_applied(_FINISHES, op.sent)[:1]
        for change in changes:
            if op.received < change.sent + story.namespace.retention - CLOCK_SLACK:
                yield change, op


def no_grant_after_a_finish(story: Story) -> Evidence:
    for grant in story.grants:
        for finish in story.results:
            if grant.sent > finish.received or grant.answer.attempt > story.attempt(finish):
                yield finish, grant


def doubt_is_reported(story: Story) -> Evidence:
    """`previous_unknown` is set unless each earlier owner said that nothing happened."""
    cleared = {story.attempt(op) for op in story.accepted if op.request.kind is Kind.FAIL_RETRYABLE}
    for op in story.answered(Status.ACQUIRED, Status.STARTED):
        earlier = set(range(1, op.answer.attempt))
        if op.answer.previous_unknown:
            if earlier <= cleared and not story.contradicted(op):
                yield (op,)
        elif earlier - story.maybe_failed((Kind.FAIL_RETRYABLE,), op.received):
            yield (op,)


def held_keys_stay_held(story: Story) -> Evidence:
    """After anyone has asked for a hold, only a reconciling caller gets a key in doubt."""
    for grant in story.grants:
        if grant.request.attempt_id and story.contradicted(grant):
            continue  # the doubt may have come back between the grant and its repetition
        if grant.answer.previous_unknown and grant.request.on_unknown != "reconcile":
            if story.namespace.hold:
                yield (grant,)
            for asked in story.grants:
                no_later = asked.answer.attempt <= grant.answer.attempt
                if no_later and asked.request.on_unknown != "retry":
                    yield asked, grant


def no_checkpoint_lost(story: Story) -> Evidence:
    for saved in story.accepted:
        for grant in story.grants:
            later = grant.answer.attempt > story.attempt(saved)
            if later and grant.answer.checkpoint < saved.request.checkpoint:
                yield saved, grant


def one_payload(story: Story) -> Evidence:
    """A Claim gets MISMATCH exactly when its fingerprint is not the key's."""
    matched = story.answered(Status.ACQUIRED, Status.REPLAY, Status.IN_PROGRESS, Status.HELD)
    for op in (matched + story.answered(Status.MISMATCH)) if matched else []:
        same = op.request.fingerprint == matched[0].request.fingerprint
        if same == (op.answer.status is Status.MISMATCH):
            yield matched[0], op


def no_unexpected_error(story: Story) -> Evidence:
    for op in story.answered(Status.ERROR):
        yield (op,)


def answerable_in_the_end(story: Story) -> Evidence:
    """After the faults, a caller that reconciles can bring the key to an end."""
    if not any(op.sent > story.calm_from for op in story.answered(Status.REPLAY, Status.EXPIRED)):
        yield (story.operations[-1],)


RULES: list[Callable[[Story], Evidence]] = [
    one_grant_per_attempt,
    one_valid_token,
    no_takeover_of_a_live_lease,
    no_grant_lost,
    one_result,
    no_result_lost,
    no_early_expiry,
    no_grant_after_a_finish,
    doubt_is_reported,
    held_keys_stay_held,
    no_checkpoint_lost,
    one_payload,
    no_unexpected_error,
    answerable_in_the_end,
]


def check(
    operations: Iterable[Operation], namespaces: Mapping[str, Namespace], calm_from: float
) -> list[Violation]:
    """The first violation of each rule on each key. `calm_from` is when the faults ended."""
    by_key: defaultdict[Key, list[Operation]] = defaultdict(list)
    for op in sorted(operations, key=lambda op: op.sent):
        by_key[op.request.key].append(op)
    violations = []
    for key, its_operations in by_key.items():
        story = Story(its_operations, namespaces[key.namespace], calm_from)
        for rule in RULES:
            if evidence := next(rule(story), None):
                violations.append(Violation(rule.__name__, key, evidence))
    return violations
