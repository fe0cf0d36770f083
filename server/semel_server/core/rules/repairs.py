"""What an operator may do: resolve, redact, correct and erase."""

from msgspec.structs import replace

from semel_server.core.commands import (
    Answer,
    Command,
    Correct,
    Erase,
    Redact,
    Resolve,
    Verdict,
)
from semel_server.core.record import Action, Record, Result, Status, revision
from semel_server.core.rules.changes import (
    Decision,
    finished_with,
    history_with,
    revoked_owners,
    store_unfinished,
)
from semel_server.core.rules.standing import (
    has_content,
    in_doubt,
    omitted,
)


def decide_repair(record: Record | None, command: Command, now: int) -> Decision:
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
        revoked=revoked_owners(record),
        history=history_with(record, resolve, now, action, record.attempt, resolve.reason),
    )
    if resolve.result is None:
        return store_unfinished(Verdict.RESOLVED, cleared, resolve.policy, now)
    finished = finished_with(cleared, resolve.result, "", cleared.history, resolve.policy, now)
    return finished, Answer(Verdict.RESOLVED, finished, now)


def _redact(record: Record | None, redact: Redact, now: int) -> Decision:
    if record is None or record.result is None:
        return None, Answer(Verdict.NOT_FINISHED, record, now)
    redacted = replace(
        record,
        result=omitted(record.result),
        message="",
        history=history_with(record, redact, now, Action.REDACTED, record.attempt, redact.reason),
    )
    return redacted, Answer(Verdict.REDACTED, redacted, now)


def _correct(record: Record | None, correct: Correct, now: int) -> Decision:
    if record is None or record.result is None:
        return None, Answer(Verdict.NOT_FINISHED, record, now)
    corrected = replace(
        record,
        result=correct.result,
        message="",
        history=history_with(
            record, correct, now, Action.CORRECTED, record.attempt, correct.reason
        ),
    )
    return corrected, Answer(Verdict.CORRECTED, corrected, now)


def _erase(record: Record | None, erase: Erase, now: int) -> Decision:
    if record is None or not has_content(record):
        return None, Answer(Verdict.ERASED, record, now)
    erased = replace(
        record,
        result=record.result and omitted(record.result),
        message="",
        checkpoint=None,
        history=history_with(record, erase, now, Action.ERASED, record.attempt, erase.reason),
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
    return store_unfinished(Verdict.ERASED, held, erase.policy, now)
