"""What an operator may do: resolve, redact, correct and erase. A reconciler may only resolve."""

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
from semel_server.core.record import Action, Record, Result, Source, Status, revision
from semel_server.core.rules.changes import (
    Decision,
    finished_with,
    noted,
    revoked_owners,
    store_unfinished,
    without_content,
)
from semel_server.core.rules.runs import runs_of
from semel_server.core.rules.standing import (
    free_at,
    has_content,
    in_doubt,
    is_erased,
    is_open,
    matches,
    omitted,
)


def decide_repair(
    record: Record | None, command: Command, now: int, serving_since: int
) -> Decision:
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
    return _resolve(record, command, now, serving_since)


def _is_http_response(result: Result) -> bool:
    typed = any(name.lower() == "content-type" for name, _ in result.headers)
    return 200 <= result.code <= 599 and (typed or not result.body)


def _resolve(record: Record | None, resolve: Resolve, now: int, serving_since: int) -> Decision:
    if record is None or record.attempt != resolve.attempt or not in_doubt(record, now):
        return None, Answer(Verdict.NOT_IN_DOUBT, record, now)
    if resolve.fingerprint and not matches(record, resolve):
        return None, Answer(Verdict.RECORD_CHANGED, record, now)
    verdict, source, result = Verdict.RESOLVED, Source.UNSPECIFIED, resolve.result
    if resolve.reconciler:
        if record.status is Status.STARTED and now < free_at(record, serving_since):
            return None, Answer(Verdict.OWNER_MAY_RENEW, record, now)
        if result is None and (record.checkpoint_erased or runs_of(record).at_least):
            return None, Answer(Verdict.WORK_RAN, record, now)
        verdict, source = Verdict.RECONCILED, Source.RECONCILED
        if result is not None and is_erased(record):
            result = omitted(result)
    action = Action.RESOLVED_AS_NOT_RUN if result is None else Action.RESOLVED_WITH_RESULT
    cleared = replace(
        noted(record, resolve, now, action, record.attempt, resolve.reason, source=source),
        status=Status.RETRYABLE,
        token="",
        lease_ends_at=0,
        previous_unknown=False,
        unbound=False,
        checkpoint_erased=False,
        revoked=revoked_owners(record),
    )
    if result is None:
        return store_unfinished(verdict, cleared, resolve.policy, now)
    finished = finished_with(cleared, result, "", resolve.policy, now)
    return finished, Answer(verdict, finished, now)


def _redact(record: Record | None, redact: Redact, now: int) -> Decision:
    if record is None or record.result is None:
        return None, Answer(Verdict.NOT_FINISHED, record, now)
    redacted = replace(
        noted(record, redact, now, Action.REDACTED, record.attempt, redact.reason),
        result=omitted(record.result),
        message="",
    )
    return redacted, Answer(Verdict.REDACTED, redacted, now)


def _correct(record: Record | None, correct: Correct, now: int) -> Decision:
    if record is None or record.result is None:
        return None, Answer(Verdict.NOT_FINISHED, record, now)
    corrected = replace(
        noted(record, correct, now, Action.CORRECTED, record.attempt, correct.reason),
        result=correct.result,
        message="",
    )
    return corrected, Answer(Verdict.CORRECTED, corrected, now)


def _erase(record: Record | None, erase: Erase, now: int) -> Decision:
    if record is None or not (has_content(record) or (is_open(record) and not is_erased(record))):
        return None, Answer(Verdict.ERASED, record, now)
    erased = without_content(noted(record, erase, now, Action.ERASED, record.attempt, erase.reason))
    if record.result is None:
        erased = replace(erased, erased_attempt=record.attempt)
    if record.checkpoint is None:
        return erased, Answer(Verdict.ERASED, erased, now)
    return store_unfinished(Verdict.ERASED, erased, erase.policy, now)
