"""What a record means at a given time."""

from semel_server.core.commands import Claim, Lookup, Policy
from semel_server.core.record import Record, Result, Status

_OPEN = (Status.STARTED, Status.UNKNOWN)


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


def has_content(record: Record) -> bool:
    """Whether an erasure would remove anything."""
    result = record.result
    return bool(record.message or record.checkpoint or (result and result != omitted(result)))


def omitted(result: Result) -> Result:
    return Result(result.code, failed=result.failed, omitted=True)
