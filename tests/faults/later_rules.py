"""The rules that still hold once a key may have been forgotten, edited or lost with its store."""

from collections.abc import Sequence
from typing import NamedTuple

from tests.faults.history import Kind, Operation, Status, is_decision
from tests.faults.story import FINISHES, READS, Evidence, Story, result_of

# In seconds: longer than any fault holds a request back, plus the time for which a write is valid.
_LATEST_EFFECT = 5.0

# An operator's edit has a longer deadline than a caller's request.
_LATEST_EDIT = 15


class Period(NamedTuple):
    start: float
    end: float

    def overlaps(self, op: Operation) -> bool:
        latest = _LATEST_EDIT if op.request.kind is Kind.EDIT else _LATEST_EFFECT
        return op.sent < self.end and min(op.received, op.sent + latest) > self.start


class Loss(NamedTuple):
    """The store went back, and stayed so until an operator began to accept that."""

    # It may lack any write of this period. From its end, every server led to the stale store.
    lost: Period
    # Until this moment of that period, no server could have met the stale store.
    intact_until: float
    accepted_at: float


def no_early_forgetting(story: Story) -> Evidence:
    """A key starts again only a whole retention after its last lease or its result."""
    retention = story.namespace.retention - story.slack
    first_sent = {
        op.request.token: op.sent
        for op in reversed(story.operations)
        if op.request.kind in FINISHES
    }
    finishes = [op for op in story.accepted if op.request.kind in FINISHES]
    for grant in story.grants:
        for finish in finishes:
            kept_until = first_sent[finish.request.token] + retention
            if finish.received < grant.sent and grant.received < kept_until:
                yield finish, grant
        for earlier in story.grants if grant.answer.attempt == 1 else ():
            # A later attempt that overlaps this grant may have followed it.
            before = earlier.sent if earlier.answer.attempt == 1 else earlier.received
            another = earlier.answer.token != grant.answer.token and before <= grant.sent
            if another and max(grant.received, earlier.received) < earlier.sent + retention:
                yield earlier, grant


def nothing_outlives_its_key(story: Story) -> Evidence:
    """Once a key is granted anew, no earlier owner is obeyed and no earlier result is shown."""
    for old in story.grants:
        token = old.answer.token
        offered = {op.request.result for op in story.operations if op.request.token == token}
        for new in story.grants:
            if new.sent > old.received and new.answer.token != token:
                for op in story.operations:
                    obeyed = op.request.token == token and op.answer.status is Status.OK
                    shown = op.answer.result and op.answer.result in offered
                    if op.sent > new.received and (obeyed or shown):
                        yield new, op


def no_outdated_result(story: Story, cut_off: Sequence[Period]) -> Evidence:
    """After an edit returns, a server that can reach the store shows it or a later one."""
    edits = [op for op in story.operations if op.request.kind is Kind.EDIT]
    for edit in edits:
        allowed = {later.request.result for later in edits if later.received >= edit.sent}
        for op in story.operations:
            outdated = op.request.kind in READS and result_of(op) not in ("", *allowed)
            later = op.sent > edit.received
            if outdated and later and not any(period.overlaps(op) for period in cut_off):
                yield edit, op


def an_edit_frees_no_key(story: Story) -> Evidence:
    """Whatever an operator does to a finished key, every later Claim and Lookup finds a result."""
    for op in story.operations:
        asked = op.request.kind in READS and op.sent > story.finished_by and is_decision(op.answer)
        if asked and not result_of(op) and op.answer.status is not Status.MISMATCH:
            yield min(story.results, key=lambda seen: seen.received), op


def no_grant_from_a_store_that_went_back(story: Story, loss: Loss) -> Evidence:
    """Until the loss is accepted, a key with an acknowledged write is not granted as if without."""
    for grant in story.grants:
        if loss.lost.end < grant.sent and grant.received < loss.accepted_at:
            for write in story.grants + story.accepted:
                forgotten = write.sent + story.namespace.retention < grant.received
                if forgotten or not loss.lost.start < write.received < grant.sent:
                    continue
                own = grant.answer.token in (write.answer.token, write.request.token)
                repeats = not own and grant.answer.attempt <= story.attempt(write)
                if repeats or write.request.kind in FINISHES:
                    yield write, grant


def no_lost_key_is_called_absent(story: Story, loss: Loss) -> Evidence:
    """Until the loss is accepted, no Lookup says that a key which was granted was never used."""
    for op in () if story.namespace.forgets else story.answered(Status.ABSENT):
        for grant in story.grants:
            if grant.received < op.sent and op.received < loss.accepted_at:
                yield grant, op
