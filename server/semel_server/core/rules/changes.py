"""The changes to a record that several commands make: its deadlines, its history, its end."""

from msgspec.structs import replace

from semel_server.core.commands import (
    Abandon,
    Answer,
    Command,
    Policy,
    Verdict,
)
from semel_server.core.limits import FOREVER
from semel_server.core.record import Action, Event, Record, Result, Status
from semel_server.core.rules.runs import tally_of
from semel_server.core.rules.standing import is_open, omitted

MAX_HISTORY = 32
MAX_REVOKED = 16

# The events that are cut first from a full history, since an audit needs the others more.
_ROUTINE = frozenset([*range(Action.LATE_COMPLETE_REFUSED), Action.RAN_UNPROTECTED])

# The record to store, or None to store nothing, and the answer to give once it is stored.
Decision = tuple[Record | None, Answer]


def extended(record: Record, lease: int, now: int) -> Record:
    """The record with its lease extended from `now`."""
    # Never shorter: a delayed resend must not take back time that a later Renew was promised.
    return replace(record, lease=lease, lease_ends_at=max(record.lease_ends_at, now + lease))


def finished_with(record: Record, result: Result, message: str, policy: Policy, now: int) -> Record:
    """The record once it has finished with this result."""
    expires_at, forget_at = deadlines(policy, record.retention, now, held=False, tombstone=True)
    return replace(
        record,
        status=Status.FINISHED,
        result=result,
        message=message,
        attempt_id="",
        lease_ends_at=0,
        previous_unknown=False,
        checkpoint=None,
        checkpoint_erased=False,
        unbound=False,
        withdrawn=(),
        taken_over=(),
        updated_at=now,
        expires_at=expires_at,
        forget_at=forget_at,
    )


def abandoned(record: Record, abandon: Abandon, now: int) -> Record:
    """The record once its current attempt has failed as retryable or as unknown."""
    action = Action.FAILED_UNKNOWN if abandon.unknown else Action.FAILED_RETRYABLE
    return replace(
        noted(record, abandon, now, action, record.attempt),
        status=Status.UNKNOWN if abandon.unknown else Status.RETRYABLE,
        lease_ends_at=0,
        message=abandon.message,
        # A checkpoint is work done for this payload, and must not be handed to another.
        unbound=record.unbound and abandon.unbind and not (abandon.unknown or record.checkpoint),
    )


def without_content(record: Record) -> Record:
    """The record as an erasure leaves it: no result body, message, labels or checkpoint."""
    bare = replace(record, result=record.result and omitted(record.result), message="", labels=())
    if record.checkpoint is None:
        return bare
    # Some steps are done, and nothing says which. A further attempt would repeat them.
    return replace(
        bare,
        checkpoint=None,
        checkpoint_erased=True,
        previous_unknown=True,
        hold=True,
        unbound=False,
        has_receipt=False,
    )


def store_unfinished(verdict: Verdict, record: Record, policy: Policy, now: int) -> Decision:
    """Stamp an unfinished record with the deadlines that apply if nothing more happens to it."""
    hold = record.hold or policy.hold
    doubtful = is_open(record)
    expires_at, forget_at = deadlines(
        policy,
        record.retention,
        max(now, record.lease_ends_at),
        held=hold and doubtful,
        tombstone=doubtful or record.checkpoint is not None,
    )
    stamped = replace(record, hold=hold, updated_at=now, expires_at=expires_at, forget_at=forget_at)
    return stamped, Answer(verdict, stamped, now)


def deadlines(
    policy: Policy, retention: int, start: int, *, held: bool, tombstone: bool
) -> tuple[int, int]:
    """When a record expires, and when it is forgotten."""
    if held:
        return FOREVER, FOREVER
    expires_at = min(start + max(policy.retention, retention), FOREVER)
    return expires_at, min(expires_at + policy.tombstone, FOREVER) if tombstone else expires_at


def revoked_owners(record: Record) -> tuple[tuple[int, str], ...]:
    """The record's earlier owners, with the current one added."""
    if not record.token:
        return record.revoked
    return (*record.revoked, (record.attempt, record.token))[-MAX_REVOKED:]


def noted(
    record: Record,
    command: Command,
    now: int,
    action: Action,
    attempt: int,
    note: str = "",
    *,
    source: int = 0,
    code: int = 0,
    reconciling: bool | None = None,
) -> Record:
    """The record with one more entry in its history."""
    actor, history = command.actor, record.history
    event = Event(now, action, attempt, actor.who, actor.where, note, source, code, reconciling)
    if len(history) < MAX_HISTORY:
        return replace(record, history=(*history, event))
    # The first grant is always kept.
    oldest = next((i for i in range(1, len(history)) if history[i].action in _ROUTINE), 1)
    kept = (*history[:oldest], *history[oldest + 1 :], event)
    return replace(record, history=kept, tally=tally_of(record))
