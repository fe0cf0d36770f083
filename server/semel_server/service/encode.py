"""Turns answers into responses, filling messages in place."""

from collections.abc import Callable
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from semel._for_server import downstream_key, labels
from semel.v1 import idempotency_pb2 as pb
from semel_server.core import rules
from semel_server.core.commands import Answer, Claim, Command, Lookup, Policy, Renew, Verdict
from semel_server.core.errors import Reason, Refusal
from semel_server.core.limits import FOREVER, MILLISECOND, SECOND
from semel_server.core.record import Record, Result, Status

_LEASE_LOST = Refusal(Reason.LEASE_LOST, "this attempt no longer owns the key")

# The verdicts that reach the caller as errors.
REFUSALS = {
    Verdict.LEASE_LOST: _LEASE_LOST,
    Verdict.LATE_COMPLETE: _LEASE_LOST,
    Verdict.ALREADY_FINISHED: Refusal(Reason.ALREADY_FINISHED, "this attempt has already ended"),
    Verdict.NOT_IN_DOUBT: Refusal(
        Reason.NOT_IN_DOUBT, "the record is not in doubt at that attempt"
    ),
    Verdict.OWNER_MAY_RENEW: Refusal(
        Reason.NOT_IN_DOUBT, "the store has only just come back, and the owner may yet renew"
    ),
    Verdict.WORK_RAN: Refusal(
        Reason.WORK_RAN, "the record shows that work was done, so only an operator may free it"
    ),
    Verdict.NOT_FINISHED: Refusal(Reason.NOT_FINISHED, "the key has no stored result"),
    Verdict.RECORD_CHANGED: Refusal(
        Reason.RECORD_CHANGED, "the record has changed since that revision, so look at it again"
    ),
    Verdict.NOT_HTTP: Refusal(
        Reason.INVALID_ARGUMENT,
        "this key is an HTTP request's, so its result needs a code from 200 to 599, and a"
        " content-type header if it has a body",
    ),
}

_OUTCOMES = {
    Verdict.MISS: pb.OUTCOME_ACQUIRED,
    Verdict.RETRY: pb.OUTCOME_ACQUIRED,
    Verdict.TAKEOVER: pb.OUTCOME_ACQUIRED,
    Verdict.RESENT: pb.OUTCOME_ACQUIRED,
    Verdict.HIT: pb.OUTCOME_REPLAY,
    Verdict.CONFLICT: pb.OUTCOME_IN_PROGRESS,
    Verdict.MISMATCH: pb.OUTCOME_MISMATCH,
    Verdict.EXPIRED: pb.OUTCOME_EXPIRED,
    Verdict.HELD: pb.OUTCOME_HELD,
}


def state_of(record: Record, now: int) -> pb.State:
    if record.status is Status.TOMBSTONE:
        return pb.STATE_EXPIRED
    if record.result is not None:
        return pb.STATE_FAILED if record.result.failed else pb.STATE_COMPLETED
    if record.status is Status.RETRYABLE:
        return pb.STATE_FAILED
    return pb.STATE_STARTED if rules.is_live(record, now) else pb.STATE_UNKNOWN


def fill_record(out: pb.LookupResponse, record: Record | None, policy: Policy, now: int) -> None:
    if record is None:
        out.state = pb.STATE_ABSENT
        return
    out.state = state_of(record, now)
    out.attempt = record.attempt
    out.previous_unknown = record.previous_unknown or rules.in_doubt(record, now)
    out.held = rules.is_held(record, policy, now)
    out.message = record.message
    if record.result is not None:
        _fill_result(out.result, record.result)
    _fill_checkpoint(out, record)
    fill_time(out.created_at, record.created_at)
    fill_time(out.updated_at, record.updated_at)
    fill_time(out.lease_expires_at, record.lease_ends_at)
    fill_time(out.expires_at, record.expires_at)
    fill_time(out.forgotten_at, record.forget_at)
    for name, value in record.labels:
        out.labels[name] = value


def fill_downstream_key(out: pb.LookupResponse, namespace: str, scope: str, key: str) -> None:
    """The step is never guessed. Whoever asks a provider for the wrong key finds no charge.

    This is apart from `fill_record` because a Redis copy has no key.
    """
    if key and (step := out.labels.get(labels.STEP)) is not None:
        out.downstream_key = downstream_key(namespace, scope, key, step)


def fill_time(out: Timestamp | Duration, microseconds: int) -> None:
    """Zero and FOREVER leave the field unset."""
    if 0 < microseconds < FOREVER:
        out.seconds = microseconds // SECOND
        out.nanos = microseconds % SECOND * 1000


def _claim(out: pb.ClaimResponse, claim: Claim, answer: Answer) -> None:
    record = answer.record
    assert record is not None
    outcome = out.outcome = _OUTCOMES[answer.verdict]
    if outcome == pb.OUTCOME_ACQUIRED:
        out.token = record.token
        out.attempt = record.attempt
        out.previous_unknown = record.previous_unknown
        fill_time(out.lease, claim.lease)
        if record.checkpoint is not None:
            _fill_checkpoint(out, record)
    elif outcome == pb.OUTCOME_REPLAY and record.result is not None:
        out.attempt = record.attempt
        _fill_result(out.result, record.result)
        fill_time(out.expires_at, record.expires_at)
    elif outcome == pb.OUTCOME_IN_PROGRESS:
        # Work that has run for long is unlikely to end in the next moment.
        guess = max((answer.now - record.created_at) // 2, 50 * MILLISECOND)
        fill_time(out.retry_after, min(guess, answer.pending_for, SECOND))


def _complete(out: pb.CompleteResponse, _: Command, answer: Answer) -> None:
    assert answer.record is not None
    out.SetInParent()
    fill_time(out.expires_at, answer.record.expires_at)


def _fail(out: pb.FailResponse, _: Command, __: Answer) -> None:
    out.SetInParent()


def _renew(out: pb.RenewResponse, renew: Renew, _: Answer) -> None:
    fill_time(out.lease, renew.lease)


def _lookup(out: pb.LookupResponse, lookup: Lookup, answer: Answer) -> None:
    record = answer.record
    fill_record(out, record, lookup.policy, answer.now)
    if record is None:
        return
    fill_downstream_key(out, lookup.policy.namespace, lookup.scope, lookup.key)
    if lookup.fingerprint and record.status is not Status.TOMBSTONE:
        out.matches = rules.matches(record, lookup)


def _fill_result(out: pb.Result, result: Result) -> None:
    out.body = result.body  # marks the result as present, even when it is empty
    out.code = result.code
    out.failed = result.failed
    out.omitted = result.omitted
    for name, value in result.headers:
        out.headers.add(name=name, value=value)


def _fill_checkpoint(out: pb.ClaimResponse | pb.LookupResponse, record: Record) -> None:
    if record.checkpoint is not None:
        out.checkpoint.sequence = record.checkpoint.sequence
        out.checkpoint.data = record.checkpoint.data


FILLERS: dict[str, Callable[[Any, Any, Answer], None]] = {
    "claim": _claim,
    "complete": _complete,
    "fail": _fail,
    "renew": _renew,
    "lookup": _lookup,
}
