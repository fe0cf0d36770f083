"""What a record means at a given time."""

from msgspec.structs import replace

from semel_server.core.commands import Claim, Lookup, Policy, Resolve
from semel_server.core.limits import SECOND
from semel_server.core.record import Observed, Record, Result, Status

MAX_GRACE = 10 * SECOND

_OPEN = (Status.STARTED, Status.UNKNOWN)
_ENDED = (Status.FINISHED, Status.TOMBSTONE)


def as_of(record: Record | None, now: int) -> Record | None:
    """The record as it stands at `now`: whole, shrunk to a tombstone, or forgotten (None)."""
    if record is None or now < record.expires_at:
        return record
    if now >= record.forget_at:
        return None
    if record.status not in _ENDED:
        # Only a result expires. Doubt is held, since a provider has forgotten its key by now.
        return replace(record, hold=record.hold or is_open(record), expires_at=record.forget_at)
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
        observed=record.observed and Observed(record.observed.runs),
    )


def reap_at(record: Record) -> int:
    """When `as_of` next changes the record."""
    return record.forget_at if record.status is Status.TOMBSTONE else record.expires_at


def is_live(record: Record, now: int) -> bool:
    return record.status is Status.STARTED and now < record.lease_ends_at


def free_at(record: Record, serving_since: int) -> int:
    """When a started attempt may be given up. After an outage, its owner gets time to renew."""
    return max(record.lease_ends_at, serving_since + min(record.lease, MAX_GRACE))


def is_open(record: Record) -> bool:
    """Whether the record is in progress or in doubt."""
    return record.previous_unknown or record.status in _OPEN


def in_doubt(record: Record, now: int) -> bool:
    return is_open(record) and not is_live(record, now)


def is_held(record: Record, policy: Policy, now: int) -> bool:
    """Whether the record needs someone to find out what happened. A receipt needs only a retry."""
    return (record.hold or policy.hold) and not record.has_receipt and in_doubt(record, now)


def matches(record: Record, request: Claim | Lookup | Resolve) -> bool:
    """Whether the key may be used for the request's payload."""
    if record.unbound and record.status is Status.RETRYABLE:
        return True
    if record.strict_fingerprint and request.strict_fingerprint:
        return record.strict_fingerprint == request.strict_fingerprint
    return record.fingerprint == request.fingerprint


def has_content(record: Record) -> bool:
    """Whether an erasure would remove anything."""
    result = record.result
    has_body = result is not None and result != omitted(result)
    return bool(has_body or record.message or record.checkpoint or record.labels)


def is_erased(record: Record) -> bool:
    """Whether the latest attempt began before an erasure."""
    return 0 < record.erased_attempt == record.attempt


def omitted(result: Result) -> Result:
    return Result(result.code, failed=result.failed, omitted=True)
