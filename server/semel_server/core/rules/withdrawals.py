"""What happens when a caller takes back a Claim whose answer it never heard.

That Claim may have been granted, and its lease may have lapsed or been taken over since. It may
also never have arrived, or still be on its way. In each case its work never began.
"""

from msgspec.structs import replace

from semel_server.core.commands import Abandon, Answer, Verdict
from semel_server.core.record import Action, Record, Status
from semel_server.core.rules.changes import (
    MAX_HISTORY,
    MAX_REVOKED,
    Decision,
    abandoned,
    noted,
    store_unfinished,
)


def decide_withdrawal(record: Record | None, withdrawal: Abandon, now: int) -> Decision:
    attempt_id = withdrawal.attempt_id
    if record is None:
        record = _never_granted(withdrawal, now)
    elif record.status in (Status.FINISHED, Status.TOMBSTONE) or attempt_id in record.withdrawn:
        return None, Answer(Verdict.WITHDRAWN, record, now)
    # This is written even if the Claim is not seen, so that it is refused if it lands later.
    record = replace(record, withdrawn=(*record.withdrawn, attempt_id)[-MAX_REVOKED:])
    if record.status is Status.STARTED and record.attempt_id == attempt_id:
        record = abandoned(record, withdrawal, now)
    elif attempt := next((n for n, named in record.taken_over if named == attempt_id), 0):
        record = noted(record, withdrawal, now, Action.FAILED_RETRYABLE, attempt)
        if not _earlier_attempt_may_have_acted(record):
            record = replace(record, previous_unknown=False)
    elif record.attempt:
        return record, Answer(Verdict.WITHDRAWN, record, now)
    return store_unfinished(Verdict.WITHDRAWN, record, withdrawal.policy, now)


def _never_granted(withdrawal: Abandon, now: int) -> Record:
    """A record that leaves its key free for any payload. The first grant is still attempt 1."""
    record = Record(
        withdrawal.policy.namespace,
        withdrawal.scope,
        withdrawal.key,
        fingerprint="",
        status=Status.RETRYABLE,
        attempt=0,
        created_at=now,
        updated_at=now,
        expires_at=0,
        forget_at=0,
        # An earlier release does not read `withdrawn`, but it refuses the Claim named here.
        attempt_id=withdrawal.attempt_id,
        unbound=True,
    )
    return abandoned(record, withdrawal, now)


def _earlier_attempt_may_have_acted(record: Record) -> bool:
    """Whether an attempt before the current one may have done the work.

    It reads the history, which servers of every release keep. A full one may have lost entries.
    """
    if record.checkpoint_erased or len(record.history) >= MAX_HISTORY:
        return True
    unaccounted: set[int] = set()
    reported = False
    for event in record.history:
        if event.action == Action.FAILED_RETRYABLE:
            unaccounted.discard(event.attempt)
        elif event.action == Action.RESOLVED_AS_NOT_RUN:
            unaccounted, reported = set(), False
        elif event.action in (Action.GRANTED, Action.TAKEN_OVER):
            unaccounted.add(event.attempt)
        elif event.action == Action.LATE_COMPLETE_REFUSED:
            reported = True
    return reported or bool(unaccounted - {record.attempt})
