"""The rules of Semel, as pure functions. Nothing else decides anything about a record."""

from msgspec.structs import replace

from semel_server.core.commands import (
    Abandon,
    Answer,
    Claim,
    Command,
    Correct,
    Erase,
    Finish,
    Lookup,
    OnUnknown,
    Policy,
    Redact,
    Renew,
    Resolve,
    Verdict,
)
from semel_server.core.limits import FOREVER, SECOND
from semel_server.core.record import Action, Event, Record, Result, Status, revision

MAX_GRACE = 10 * SECOND
MAX_HISTORY = 32
MAX_REVOKED = 16
_OPEN = (Status.STARTED, Status.UNKNOWN)

# The record to store, or None to store nothing, and the answer to give once it is stored.
Decision = tuple[Record | None, Answer]


def decide(stored: Record | None, command: Command, now: int, serving_since: int = 0) -> Decision:
    """Apply one command. `serving_since` is when this server last regained its store."""
    record = as_of(stored, now)
    if isinstance(command, Claim):
        return _claim(record, command, now, serving_since)
    if isinstance(command, Finish):
        return _finish(record, command, now)
    if isinstance(command, Renew):
        return _renew(record, command, now)
    if isinstance(command, Abandon):
        return _abandon(record, command, now)
    if not isinstance(command, Lookup):
        return _repair(record, command, now)
    pending_for = record.lease_ends_at - now if record and is_live(record, now) else 0
    return None, Answer(Verdict.LOOKUP, record, now, pending_for)


def as_of(record: Record | None, now: int) -> Record | None:
    """What time has left of a record: all of it, a tombstone, or nothing."""
    if record is None or now < record.expires_at:
        return record
    if now >= record.forget_at:
        return None
    return Record(
        record.namespace,
        record.scope,
        record.key,
        "",
        Status.TOMBSTONE,
        record.attempt,
        record.created_at,
        record.updated_at,
        record.expires_at,
        record.forget_at,
    )


def reap_at(record: Record) -> int:
    """When `as_of` next changes the record."""
    return record.forget_at if record.status is Status.TOMBSTONE else record.expires_at


def is_live(record: Record, now: int) -> bool:
    return record.status is Status.STARTED and now < record.lease_ends_at


def is_open(record: Record) -> bool:
    """Whether the record is in progress or in doubt."""
    return record.previous_unknown or record.status in _OPEN


def in_doubt(record: Record, now: int) -> bool:
    return is_open(record) and not is_live(record, now)


def is_held(record: Record, policy: Policy, now: int) -> bool:
    """Whether the record needs someone to find out what happened. A receipt needs only a retry."""
    return (record.hold or policy.hold) and not record.has_receipt and in_doubt(record, now)


def matches(record: Record, request: Claim | Lookup) -> bool:
    """Whether the key may be used for the request's payload."""
    if record.unbound and record.status is Status.RETRYABLE:
        return True
    if record.strict_fingerprint and request.strict_fingerprint:
        return record.strict_fingerprint == request.strict_fingerprint
    return record.fingerprint == request.fingerprint


def _claim(record: Record | None, claim: Claim, now: int, serving_since: int) -> Decision:
    if record is None:
        return _first_grant(claim, now)
    if record.status is Status.TOMBSTONE:
        return None, Answer(Verdict.EXPIRED, record, now)
    if not matches(record, claim):
        return None, Answer(Verdict.MISMATCH, record, now)
    if record.status is Status.FINISHED:
        return None, Answer(Verdict.HIT, record, now)
    if claim.attempt_id and claim.attempt_id == record.attempt_id:
        if record.status is not Status.STARTED:
            return None, Answer(Verdict.LEASE_LOST, record, now)
        # The lost reply held the checkpoint. Without it the owner would start from the beginning.
        if not record.checkpoint_erased:
            return _store(Verdict.RESENT, _extend(record, claim.lease, now), claim.policy, now)
    if record.status is Status.STARTED:
        # After an outage, an owner that could not renew gets the chance before anyone takes over.
        free_at = max(record.lease_ends_at, serving_since + min(record.lease, MAX_GRACE))
        if now < free_at:
            return None, Answer(Verdict.CONFLICT, record, now, free_at - now)
    if in_doubt(record, now) and not _may_run_in_doubt(record, claim):
        return _hold(record, claim.policy, now)
    return _next_grant(record, claim, now)


def _may_run_in_doubt(record: Record, claim: Claim) -> bool:
    if claim.on_unknown is OnUnknown.RECONCILE:
        return not record.checkpoint_erased
    return claim.on_unknown is OnUnknown.RETRY and not (record.hold or claim.policy.hold)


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
    expires_at, forget_at = _deadlines(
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
    )
    return record, Answer(Verdict.MISS, record, now)


def _next_grant(record: Record, claim: Claim, now: int) -> Decision:
    lapsed = record.status is Status.STARTED
    attempt = record.attempt + 1
    doubtful = in_doubt(record, now)
    unbound = record.unbound and not lapsed
    if unbound:
        record = replace(record, fingerprint=claim.fingerprint, strict_fingerprint="", http=False)
    granted = replace(
        record,
        strict_fingerprint=record.strict_fingerprint or claim.strict_fingerprint,
        unbound=unbound,
        has_receipt=claim.has_receipt and (record.has_receipt or not doubtful),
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
        revoked=_revoke(record),
        history=_log(record, claim, now, Action.TAKEN_OVER if lapsed else Action.GRANTED, attempt),
    )
    return _store(Verdict.TAKEOVER if lapsed else Verdict.RETRY, granted, claim.policy, now)


def _finish(record: Record | None, finish: Finish, now: int) -> Decision:
    if record is None or record.token != finish.token:
        return _refuse_late(record, finish, now)
    failed = finish.result.failed
    verdict = Verdict.FAILED if failed else Verdict.COMPLETED
    if record.status is Status.STARTED or (record.status is Status.UNKNOWN and not failed):
        action = Action.FAILED_FINAL if failed else Action.COMPLETED
        history = _log(record, finish, now, action, record.attempt)
        finished = _finished(record, finish.result, finish.message, history, finish.policy, now)
        return finished, Answer(verdict, finished, now)
    repeated = record.result == finish.result
    return None, Answer(verdict if repeated else Verdict.ALREADY_FINISHED, record, now)


def _refuse_late(record: Record | None, finish: Finish, now: int) -> Decision:
    """Refuse a result. If an earlier owner sent it, say so in the history, once."""
    if record is not None and not finish.result.failed:
        for attempt, token in record.revoked:
            if token == finish.token:
                noted = replace(
                    record,
                    revoked=tuple(owner for owner in record.revoked if owner[1] != token),
                    unbound=False,
                    history=_log(record, finish, now, Action.LATE_COMPLETE_REFUSED, attempt),
                )
                if record.status is Status.FINISHED or record.previous_unknown:
                    return noted, Answer(Verdict.LATE_COMPLETE, noted, now)
                # That attempt was thought not to have run. It did, so the doubt is back.
                doubted = replace(noted, previous_unknown=True, has_receipt=False)
                return _store(Verdict.LATE_COMPLETE, doubted, finish.policy, now)
    return None, Answer(Verdict.LEASE_LOST, record, now)


def _abandon(record: Record | None, abandon: Abandon, now: int) -> Decision:
    if record is None or record.token != abandon.token:
        return None, Answer(Verdict.LEASE_LOST, record, now)
    status = Status.UNKNOWN if abandon.unknown else Status.RETRYABLE
    if record.status is not Status.STARTED:
        repeated = record.status is status
        return None, Answer(Verdict.FAILED if repeated else Verdict.ALREADY_FINISHED, record, now)
    action = Action.FAILED_UNKNOWN if abandon.unknown else Action.FAILED_RETRYABLE
    failed = replace(
        record,
        status=status,
        lease_ends_at=0,
        message=abandon.message,
        # A checkpoint is work done for this payload, and must not be handed to another.
        unbound=record.unbound and abandon.unbind and not (abandon.unknown or record.checkpoint),
        history=_log(record, abandon, now, action, record.attempt),
    )
    return _store(Verdict.FAILED, failed, abandon.policy, now)


def _renew(record: Record | None, renew: Renew, now: int) -> Decision:
    if record is None or record.token != renew.token:
        return None, Answer(Verdict.LEASE_LOST, record, now)
    if record.status is not Status.STARTED:
        return None, Answer(Verdict.ALREADY_FINISHED, record, now)
    renewed = _extend(record, renew.lease, now)
    sent, saved = renew.checkpoint, record.checkpoint
    if sent is not None and (saved is None or sent.sequence >= saved.sequence):
        renewed = replace(renewed, checkpoint=sent)
    return _store(Verdict.RENEWED, renewed, renew.policy, now)


def _repair(record: Record | None, command: Command, now: int) -> Decision:
    """An operator's commands."""
    if isinstance(command, Erase):
        return _erase(record, command, now)
    assert isinstance(command, Resolve | Redact | Correct)
    if command.revision and (record is None or revision(record) != command.revision):
        return None, Answer(Verdict.RECORD_CHANGED, record, now)
    if isinstance(command, Redact):
        return _redact(record, command, now)
    if record and record.http and command.result and not _is_http_response(command.result):
        return None, Answer(Verdict.NOT_HTTP, record, now)
    if isinstance(command, Correct):
        return _correct(record, command, now)
    return _resolve(record, command, now)


def _is_http_response(result: Result) -> bool:
    typed = any(name.lower() == "content-type" for name, _ in result.headers)
    return 200 <= result.code <= 599 and (typed or not result.body)


def _resolve(record: Record | None, resolve: Resolve, now: int) -> Decision:
    if record is None or record.attempt != resolve.attempt or not in_doubt(record, now):
        return None, Answer(Verdict.NOT_IN_DOUBT, record, now)
    ran = resolve.result is not None
    action = Action.RESOLVED_WITH_RESULT if ran else Action.RESOLVED_AS_NOT_RUN
    cleared = replace(
        record,
        status=Status.RETRYABLE,
        token="",
        lease_ends_at=0,
        previous_unknown=False,
        unbound=False,
        checkpoint_erased=False,
        revoked=_revoke(record),
        history=_log(record, resolve, now, action, record.attempt, resolve.reason),
    )
    if resolve.result is None:
        return _store(Verdict.RESOLVED, cleared, resolve.policy, now)
    finished = _finished(cleared, resolve.result, "", cleared.history, resolve.policy, now)
    return finished, Answer(Verdict.RESOLVED, finished, now)


def _redact(record: Record | None, redact: Redact, now: int) -> Decision:
    if record is None or record.result is None:
        return None, Answer(Verdict.NOT_FINISHED, record, now)
    redacted = replace(
        record,
        result=_omitted(record.result),
        message="",
        history=_log(record, redact, now, Action.REDACTED, record.attempt, redact.reason),
    )
    return redacted, Answer(Verdict.REDACTED, redacted, now)


def _correct(record: Record | None, correct: Correct, now: int) -> Decision:
    if record is None or record.result is None:
        return None, Answer(Verdict.NOT_FINISHED, record, now)
    corrected = replace(
        record,
        result=correct.result,
        message="",
        history=_log(record, correct, now, Action.CORRECTED, record.attempt, correct.reason),
    )
    return corrected, Answer(Verdict.CORRECTED, corrected, now)


def _erase(record: Record | None, erase: Erase, now: int) -> Decision:
    if record is None or not has_content(record):
        return None, Answer(Verdict.ERASED, record, now)
    erased = replace(
        record,
        result=record.result and _omitted(record.result),
        message="",
        checkpoint=None,
        history=_log(record, erase, now, Action.ERASED, record.attempt, erase.reason),
    )
    if record.checkpoint is None:
        return erased, Answer(Verdict.ERASED, erased, now)
    # Some steps are done, and nothing says which. A further attempt would repeat them.
    held = replace(
        erased,
        checkpoint_erased=True,
        previous_unknown=True,
        hold=True,
        unbound=False,
        has_receipt=False,
    )
    return _store(Verdict.ERASED, held, erase.policy, now)


def has_content(record: Record) -> bool:
    """Whether an erasure would remove anything."""
    result = record.result
    return bool(record.message or record.checkpoint or (result and result != _omitted(result)))


def _omitted(result: Result) -> Result:
    return Result(result.code, failed=result.failed, omitted=True)


def _extend(record: Record, lease: int, now: int) -> Record:
    # Never shorter: a delayed resend must not take back time that a later Renew was promised.
    return replace(record, lease=lease, lease_ends_at=max(record.lease_ends_at, now + lease))


def _finished(
    record: Record,
    result: Result,
    message: str,
    history: tuple[Event, ...],
    policy: Policy,
    now: int,
) -> Record:
    expires_at, forget_at = _deadlines(policy, record.retention, now, held=False, tombstone=True)
    return replace(
        record,
        status=Status.FINISHED,
        result=result,
        message=message,
        history=history,
        attempt_id="",
        lease_ends_at=0,
        previous_unknown=False,
        checkpoint=None,
        checkpoint_erased=False,
        unbound=False,
        updated_at=now,
        expires_at=expires_at,
        forget_at=forget_at,
    )


def _store(verdict: Verdict, record: Record, policy: Policy, now: int) -> Decision:
    """Stamp an unfinished record with the deadlines that apply if nothing more happens to it."""
    hold = record.hold or policy.hold
    doubtful = is_open(record)
    expires_at, forget_at = _deadlines(
        policy,
        record.retention,
        max(now, record.lease_ends_at),
        held=hold and doubtful,
        tombstone=doubtful or record.checkpoint is not None,
    )
    stamped = replace(record, hold=hold, updated_at=now, expires_at=expires_at, forget_at=forget_at)
    return stamped, Answer(verdict, stamped, now)


def _deadlines(
    policy: Policy, retention: int, start: int, *, held: bool, tombstone: bool
) -> tuple[int, int]:
    if held:
        return FOREVER, FOREVER
    expires_at = min(start + max(policy.retention, retention), FOREVER)
    return expires_at, min(expires_at + policy.tombstone, FOREVER) if tombstone else expires_at


def _revoke(record: Record) -> tuple[tuple[int, str], ...]:
    if not record.token:
        return record.revoked
    return (*record.revoked, (record.attempt, record.token))[-MAX_REVOKED:]


def _log(
    record: Record, command: Command, now: int, action: Action, attempt: int, note: str = ""
) -> tuple[Event, ...]:
    history = record.history
    if len(history) >= MAX_HISTORY:
        # Keep the first grant, and drop routine entries before those that an audit needs.
        routine = (
            i for i, e in enumerate(history) if i and e.action < Action.LATE_COMPLETE_REFUSED
        )
        oldest = next(routine, 1)
        history = history[:oldest] + history[oldest + 1 :]
    return (*history, Event(now, action, attempt, command.actor.who, command.actor.where, note))
