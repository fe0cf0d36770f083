"""What an attempt's owner may do: Complete, Fail and Renew."""

from msgspec.structs import replace

from semel_server.core.commands import (
    Abandon,
    Answer,
    Finish,
    Renew,
    Verdict,
)
from semel_server.core.record import Action, Record, Status
from semel_server.core.rules.changes import (
    Decision,
    abandoned,
    extended,
    finished_with,
    noted,
    store_unfinished,
    without_content,
)
from semel_server.core.rules.standing import is_erased, omitted


def decide_finish(record: Record | None, finish: Finish, now: int) -> Decision:
    if record is None or record.token != finish.token:
        return _refuse_late(record, finish, now)
    if is_erased(record):
        finish = replace(finish, result=omitted(finish.result), message="")
    failed = finish.result.failed
    verdict = Verdict.FAILED if failed else Verdict.COMPLETED
    if record.status is Status.STARTED or (record.status is Status.UNKNOWN and not failed):
        action = Action.FAILED_FINAL if failed else Action.COMPLETED
        record = noted(record, finish, now, action, record.attempt, source=finish.source)
        finished = finished_with(record, finish.result, finish.message, finish.policy, now)
        return finished, Answer(verdict, finished, now)
    repeated = record.result == finish.result
    return None, Answer(verdict if repeated else Verdict.ALREADY_FINISHED, record, now)


def _refuse_late(record: Record | None, finish: Finish, now: int) -> Decision:
    """Refuse a result. If an earlier owner sent it, say so in the history, once."""
    if record is not None and not finish.result.failed:
        for attempt, token in record.revoked:
            if token == finish.token:
                action, code = Action.LATE_COMPLETE_REFUSED, finish.result.code
                late = replace(
                    noted(record, finish, now, action, attempt, source=finish.source, code=code),
                    revoked=tuple(owner for owner in record.revoked if owner[1] != token),
                    unbound=False,
                )
                if record.status is Status.FINISHED or record.previous_unknown:
                    return late, Answer(Verdict.LATE_COMPLETE, late, now)
                # That attempt was thought not to have run. It did, so the doubt is back.
                doubted = replace(late, previous_unknown=True, has_receipt=False)
                return store_unfinished(Verdict.LATE_COMPLETE, doubted, finish.policy, now)
    return None, Answer(Verdict.LEASE_LOST, record, now)


def decide_abandon(record: Record | None, abandon: Abandon, now: int) -> Decision:
    if record is None or record.token != abandon.token:
        return None, Answer(Verdict.LEASE_LOST, record, now)
    status = Status.UNKNOWN if abandon.unknown else Status.RETRYABLE
    if record.status is not Status.STARTED:
        repeated = record.status is status
        return None, Answer(Verdict.FAILED if repeated else Verdict.ALREADY_FINISHED, record, now)
    if is_erased(record):
        abandon = replace(abandon, message="")
    return store_unfinished(Verdict.FAILED, abandoned(record, abandon, now), abandon.policy, now)


def decide_renew(record: Record | None, renew: Renew, now: int) -> Decision:
    if record is None or record.token != renew.token:
        return None, Answer(Verdict.LEASE_LOST, record, now)
    if record.status is not Status.STARTED:
        return None, Answer(Verdict.ALREADY_FINISHED, record, now)
    renewed = extended(record, renew.lease, now)
    sent, saved = renew.checkpoint, record.checkpoint
    if sent is not None and (saved is None or sent.sequence >= saved.sequence):
        renewed = replace(renewed, checkpoint=sent)
        if is_erased(record):
            renewed = without_content(renewed)
    return store_unfinished(Verdict.RENEWED, renewed, renew.policy, now)
