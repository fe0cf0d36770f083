"""One key's part of a history, and the questions that rules ask of it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tests.faults.history import NO_ANSWER, Kind, Operation, Status, is_decision

# In seconds: how far the store's time of day may stray from the monotonic clock within a lease.
CLOCK_SLACK = 0.01

FINISHES = (Kind.COMPLETE, Kind.FAIL_FINAL, Kind.RESOLVE)
GIVING_UP = (Kind.FAIL_RETRYABLE, Kind.FAIL_UNKNOWN)
READS = (Kind.CLAIM, Kind.LOOKUP)


class Namespace(NamedTuple):
    retention: float = math.inf
    hold: bool = False
    # It keeps no tombstone, so a key is free again when its retention ends.
    forgets: bool = False


class Story:
    """One key's operations."""

    def __init__(
        self, operations: list[Operation], namespace: Namespace, calm_from: float, slack: float
    ) -> None:
        self.slack = slack
        self.operations = operations
        self.namespace = namespace
        self.calm_from = calm_from
        self.grants = self.answered(Status.ACQUIRED)
        self._attempts = {grant.answer.token: grant.answer.attempt for grant in self.grants}
        self.withdrawals = [op for op in operations if op.request.kind is Kind.WITHDRAW]
        self.accepted = [
            op for op in self.answered(Status.OK) if op.request.kind is not Kind.WITHDRAW
        ]
        self.leases = self.grants + [op for op in self.accepted if op.request.kind is Kind.RENEW]
        # Operations that showed a caller the key's result, or told it that its own was stored.
        self.results = [op for op in operations if result_of(op)]
        self.finished_by = min([op.received for op in self.results], default=math.inf)

    def until(self, moment: float) -> "Story":
        """The story as callers knew it at that moment."""
        known = [
            op if op.received < moment else Operation(op.request, NO_ANSWER, op.sent, math.inf)
            for op in self.operations
            if op.sent < moment
        ]
        return Story(known, self.namespace, self.calm_from, self.slack)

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
        failed = set(map(self.attempt, self.maybe_applied(kinds, before) + overtaken))
        return failed | self.maybe_withdrawn(before)

    def maybe_withdrawn(self, before: float) -> set[int]:
        """The attempts that a withdrawal may have ended: its own, or one that nobody saw."""
        ids = {op.request.attempt_id for op in self.withdrawals if op.sent < before}
        if not ids:
            return set()
        others = {op.answer.attempt for op in self.grants if op.request.attempt_id not in ids}
        return set(range(1, max(op.answer.attempt for op in self.operations) + 1)) - others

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
