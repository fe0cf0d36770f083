"""The rules for a Claim: whether it is granted the key, gets a replay or is refused."""

from msgspec.structs import replace

from semel_server.core.commands import (
    Answer,
    Claim,
    OnUnknown,
    Policy,
    Verdict,
)
from semel_server.core.limits import FOREVER
from semel_server.core.record import Action, Event, Observed, Record, Status
from semel_server.core.rules.changes import (
    MAX_REVOKED,
    Decision,
    deadlines,
    extended,
    noted,
    revoked_owners,
    store_unfinished,
)
from semel_server.core.rules.standing import (
    free_at,
    in_doubt,
    matches,
)

_GRANTS = (Verdict.MISS, Verdict.RETRY, Verdict.TAKEOVER, Verdict.RESENT)


def decide_observed(record: Record | None, claim: Claim, now: int, serving_since: int) -> Decision:
    """Decide a Claim from a caller that only observes.

    The answer is that of any Claim. The work runs whatever it is, so the record counts that run.
    """
    changed, answer = decide_claim(record, claim, now, serving_since)
    record = answer.record
    assert record is not None
    observed = record.observed or Observed()
    if answer.verdict not in _GRANTS:
        resent = claim.attempt_id in (*observed.attempt_ids, record.attempt_id)
        if record.status is Status.TOMBSTONE or (claim.attempt_id and resent):
            return changed, answer
        attempt_ids = (*observed.attempt_ids, claim.attempt_id)[-MAX_REVOKED:]
        observed = Observed(observed.runs + 1, attempt_ids)
        record = noted(record, claim, now, Action.RAN_UNPROTECTED, record.attempt)
    record = answer.record = replace(record, observed=observed)
    return record, answer


def decide_claim(record: Record | None, claim: Claim, now: int, serving_since: int) -> Decision:
    if record is None:
        return _first_grant(claim, now)
    if record.status is Status.TOMBSTONE:
        return None, Answer(Verdict.EXPIRED, record, now)
    if not matches(record, claim):
        return None, Answer(Verdict.MISMATCH, record, now)
    if record.status is Status.FINISHED:
        return None, Answer(Verdict.HIT, record, now)
    if claim.attempt_id in record.withdrawn:
        return None, Answer(Verdict.LEASE_LOST, record, now)
    if claim.attempt_id and claim.attempt_id == record.attempt_id:
        if record.status is not Status.STARTED:
            return None, Answer(Verdict.LEASE_LOST, record, now)
        # The lost reply held the checkpoint. Without it the owner would start from the beginning.
        if not record.checkpoint_erased:
            return store_unfinished(
                Verdict.RESENT, extended(record, claim.lease, now), claim.policy, now
            )
    if record.status is Status.STARTED and now < (free := free_at(record, serving_since)):
        return None, Answer(Verdict.CONFLICT, record, now, free - now)
    if in_doubt(record, now) and not _may_run_in_doubt(record, claim):
        return _hold(record, claim.policy, now)
    return _next_grant(record, claim, now)


def _may_run_in_doubt(record: Record, claim: Claim) -> bool:
    holds = record.hold or claim.policy.hold
    if record.checkpoint_erased or (holds and claim.has_receipt and record.lacks_receipt):
        return False
    return claim.on_unknown is OnUnknown.RECONCILE or (
        claim.on_unknown is OnUnknown.RETRY and not holds
    )


def _hold(record: Record, policy: Policy, now: int) -> Decision:
    if record.hold or not policy.hold:
        return None, Answer(Verdict.HELD, record, now)
    # The namespace began to hold after the record's last write, whose deadlines would free the key.
    held = replace(record, hold=True, expires_at=FOREVER, forget_at=FOREVER)
    return held, Answer(Verdict.HELD, held, now)


def _first_grant(claim: Claim, now: int) -> Decision:
    policy = claim.policy
    hold = policy.hold or claim.on_unknown is not OnUnknown.RETRY
    lease_ends_at = now + claim.lease
    expires_at, forget_at = deadlines(
        policy, claim.retention, lease_ends_at, held=hold, tombstone=True
    )
    record = Record(
        policy.namespace,
        claim.scope,
        claim.key,
        claim.fingerprint,
        Status.STARTED,
        1,
        now,
        now,
        expires_at,
        forget_at,
        token=claim.token,
        attempt_id=claim.attempt_id,
        lease=claim.lease,
        lease_ends_at=lease_ends_at,
        hold=hold,
        history=(Event(now, Action.GRANTED, 1, claim.actor.who, claim.actor.where),),
        strict_fingerprint=claim.strict_fingerprint,
        unbound=True,
        has_receipt=claim.has_receipt,
        http=claim.http,
        retention=claim.retention,
        lacks_receipt=claim.on_unknown is not OnUnknown.RECONCILE,
        labels=claim.labels,
    )
    return record, Answer(Verdict.MISS, record, now)


def _next_grant(record: Record, claim: Claim, now: int) -> Decision:
    lapsed = record.status is Status.STARTED
    attempt = record.attempt + 1
    doubtful = in_doubt(record, now)
    unbound = record.unbound and not lapsed
    if unbound:
        record = replace(
            record, fingerprint=claim.fingerprint, strict_fingerprint="", http=False, labels=()
        )
    taken_over = record.taken_over
    if lapsed and record.attempt_id:
        taken_over = (*taken_over, (record.attempt, record.attempt_id))[-MAX_REVOKED:]
    action = Action.TAKEN_OVER if lapsed else Action.GRANTED
    reconciling = doubtful and claim.on_unknown is OnUnknown.RECONCILE
    granted = replace(
        noted(record, claim, now, action, attempt, reconciling=reconciling),
        strict_fingerprint=record.strict_fingerprint or claim.strict_fingerprint,
        unbound=unbound,
        has_receipt=claim.has_receipt and (record.has_receipt or not doubtful),
        lacks_receipt=claim.on_unknown is not OnUnknown.RECONCILE
        or (record.lacks_receipt and doubtful and not claim.has_receipt),
        http=record.http or claim.http,
        retention=max(record.retention, claim.retention),
        status=Status.STARTED,
        attempt=attempt,
        token=claim.token,
        attempt_id=claim.attempt_id,
        lease=claim.lease,
        lease_ends_at=now + claim.lease,
        previous_unknown=doubtful,
        hold=record.hold or claim.on_unknown is not OnUnknown.RETRY,
        revoked=revoked_owners(record),
        taken_over=taken_over,
        labels=claim.labels or record.labels,
    )
    return store_unfinished(
        Verdict.TAKEOVER if lapsed else Verdict.RETRY, granted, claim.policy, now
    )
