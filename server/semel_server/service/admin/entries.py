"""Records as admin replies show them. Fields are copied by name, so no token can slip in."""

from typing import cast

from semel.v1 import admin_pb2 as pb
from semel_server.core import rules
from semel_server.core.commands import Command, Policy
from semel_server.core.record import Action, Record, revision
from semel_server.service.admin.scopes import split_scope
from semel_server.service.encode import fill_record, fill_time
from semel_server.service.survey import KEY_HASH, RECORD_HASH, since


def fill_entry(out: pb.Entry, record_id: bytes, record: Record, policy: Policy, now: int) -> None:
    _fill_name(out, record_id, policy.namespace, record.scope, record.key)
    fill_record(out.record, record, policy, now)
    out.in_doubt = rules.in_doubt(record, now)
    fill_time(out.since, since(record, now))
    out.revision = revision(record)
    out.has_receipt, out.http = record.has_receipt, record.http
    out.checkpoint_erased = record.checkpoint_erased
    out.body_bytes = len(record.result.body) if record.result else 0


def fill_summary(out: pb.Entry, record_id: bytes, record: Record, policy: Policy, now: int) -> None:
    """An entry without its payloads."""
    fill_entry(out, record_id, record, policy, now)
    if record.result is not None:
        out.record.result.ClearField("body")
        out.record.result.ClearField("headers")
    if record.checkpoint is not None:
        out.record.checkpoint.ClearField("data")


def history_of(
    command: Command, record: Record | None, now: int, *, payloads: bool
) -> pb.HistoryResponse:
    out = pb.HistoryResponse(payloads_withheld=not payloads)
    if record is None:
        _fill_name(out.entry, command.id, command.policy.namespace, command.scope, command.key)
        fill_record(out.entry.record, None, command.policy, now)
        return out
    (fill_entry if payloads else fill_summary)(out.entry, command.id, record, command.policy, now)
    out.rerun = _rerun(record)
    for event in record.history:
        added = out.events.add(
            action=cast(pb.Action, event.action),
            attempt=event.attempt,
            who=event.who,
            where=event.where,
            reason=event.note,
        )
        fill_time(added.at, event.at)
    return out


def _rerun(record: Record) -> pb.Rerun:
    """An attempt may have acted unless the history, which is bounded, still says it did not."""

    def attempts(*actions: Action) -> set[int]:
        return {event.attempt for event in record.history if event.action in actions}

    if record.has_receipt:
        return pb.RERUN_NO
    ran = attempts(Action.COMPLETED, Action.LATE_COMPLETE_REFUSED)
    if len(ran) > 1:
        return pb.RERUN_REPORTED
    # Such a finding speaks for every attempt so far.
    cleared = max(attempts(Action.RESOLVED_AS_NOT_RUN), default=0)
    harmless = {attempt for attempt in attempts(Action.FAILED_RETRYABLE) - ran if attempt > cleared}
    may_have_acted = record.attempt - cleared - len(harmless) + sum(it <= cleared for it in ran)
    return pb.RERUN_POSSIBLE if may_have_acted > 1 else pb.RERUN_NO


def _fill_name(out: pb.Entry, record_id: bytes, namespace: str, scope: str, key: str) -> None:
    out.namespace, out.scope, out.key = namespace, scope, key
    out.operation, out.account = split_scope(scope)
    out.key_hash, out.record_hash = record_id[KEY_HASH].hex(), record_id[RECORD_HASH].hex()
