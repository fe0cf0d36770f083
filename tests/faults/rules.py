"""The promises, as rules about one key's story. Each yields the operations that break it."""

import math
from collections.abc import Callable

from tests.faults.history import Kind, Status, is_decision
from tests.faults.story import FINISHES, GIVING_UP, READS, Evidence, Story, result_of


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
        ends = lease.sent + lease.request.lease - story.slack
        for op in story.answered(Status.ACQUIRED, Status.HELD, Status.UNKNOWN):
            if op.answer.status is Status.ACQUIRED:
                follows = op.answer.attempt > attempt
            else:
                follows = op.sent > lease.received
            early = follows and op.received < ends
            if early and attempt not in story.maybe_failed(GIVING_UP, op.received):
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
                rivals += story.maybe_applied((Kind.RESOLVE,), op.received)
                if not rivals and op.received < grant.sent + story.namespace.retention:
                    yield grant, op


def one_result(story: Story) -> Evidence:
    """Everyone sees the same result, and it is one that an owner sent and was not refused."""
    for op in story.results:
        if result_of(op) != result_of(story.results[0]):
            yield story.results[0], op
        offered = story.maybe_applied(FINISHES, op.received)
        if result_of(op) not in [offer.request.result for offer in offered]:
            yield (op,)


def no_result_lost(story: Story) -> Evidence:
    """Once anyone has been told of a result, every later Claim and Lookup finds it."""
    for op in story.operations:
        asked = op.request.kind in READS and op.sent > story.finished_by and is_decision(op.answer)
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
            changes += story.maybe_applied(FINISHES, op.sent)[:1]
        for change in changes:
            if op.received < change.sent + story.namespace.retention - story.slack:
                yield change, op


def only_a_result_expires(story: Story) -> Evidence:
    """A key that never had a result is held, or still free to run, when its retention ends."""
    for op in story.answered(Status.EXPIRED):
        if not story.maybe_applied(FINISHES, op.received):
            yield (op,)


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
    refused = story.answered(Status.MISMATCH)
    if story.withdrawals:
        # A withdrawal unbinds the key from its payload, until a Claim is granted and stays so.
        withdrawn = {op.request.attempt_id for op in story.withdrawals}
        binding = [op for op in story.grants if op.request.attempt_id not in withdrawn][:1]
        bound_at = binding[0].received if binding else math.inf
        matched = binding + [op for op in matched if op.sent > bound_at]
        refused = [op for op in refused if op.sent > bound_at]
    for op in (matched + refused) if matched else []:
        same = op.request.fingerprint == matched[0].request.fingerprint
        if same == (op.answer.status is Status.MISMATCH):
            yield matched[0], op


def no_grant_after_a_withdrawal(story: Story) -> Evidence:
    for withdrawal in story.withdrawals:
        for grant in story.grants:
            same = grant.request.attempt_id == withdrawal.request.attempt_id
            if same and withdrawal.answer.status is Status.OK and grant.sent > withdrawal.received:
                yield withdrawal, grant


def no_unexpected_error(story: Story) -> Evidence:
    for op in story.answered(Status.ERROR):
        yield (op,)


def answerable_in_the_end(story: Story) -> Evidence:
    """After the faults, a caller that reconciles can bring the key to an end."""
    if not any(op.sent > story.calm_from for op in story.answered(Status.REPLAY, Status.EXPIRED)):
        yield (story.operations[-1],)


# What holds from a key's first grant until it is forgotten, edited or lost with its store.
ONE_LIFE: list[Callable[[Story], Evidence]] = [
    one_grant_per_attempt,
    one_valid_token,
    no_takeover_of_a_live_lease,
    no_grant_lost,
    one_result,
    no_result_lost,
    no_early_expiry,
    only_a_result_expires,
    no_grant_after_a_finish,
    doubt_is_reported,
    held_keys_stay_held,
    no_checkpoint_lost,
    one_payload,
    no_grant_after_a_withdrawal,
]
