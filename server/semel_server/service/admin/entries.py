"""Records as admin replies show them. Fields are copied by name, so no token can slip in."""

from typing import cast

from semel.v1 import admin_pb2 as pb
from semel.v1.idempotency_pb2 import Source
from semel_server.core import rules
from semel_server.core.commands import Command, Policy
from semel_server.core.record import Action, Event, Record, revision
from semel_server.service.access import Caller, Role
from semel_server.service.admin.scopes import split_scope
from semel_server.service.encode import fill_downstream_key, fill_record, fill_time
from semel_server.service.survey import KEY_HASH, RECORD_HASH, since

_FINDINGS = (Action.RESOLVED_WITH_RESULT, Action.RESOLVED_AS_NOT_RUN)


def fill_entry(out: pb.Entry, record_id: bytes, record: Record, policy: Policy, now: int) -> None:
    _fill_name(out, record_id, policy.namespace, record.scope, record.key)
    fill_record(out.record, record, policy, now)
    fill_downstream_key(out.record, policy.namespace, record.scope, record.key)
    out.in_doubt = rules.in_doubt(record, now)
    fill_time(out.since, since(record, now))
    out.revision = revision(record)
    out.has_receipt, out.http = record.has_receipt, record.http
    out.checkpoint_erased = record.checkpoint_erased
    out.body_bytes = len(record.result.body) if record.result else 0
    _fill_runs(out.runs, record)
    if findings := [event for event in record.history if event.action in _FINDINGS]:
        _fill_event(out.resolved, findings[-1])


def fill_summary(out: pb.Entry, record_id: bytes, record: Record, policy: Policy, now: int) -> None:
    """An entry without its payloads."""
    fill_entry(out, record_id, record, policy, now)
    if record.result is not None:
        out.record.result.ClearField("body")
        out.record.result.ClearField("headers")
    if record.checkpoint is not None:
        out.record.checkpoint.ClearField("data")


def hide_result(entry: pb.Entry, caller: Caller) -> None:
    """Remove the result's summary from an entry, if the caller is only a reconciler."""
    if entry.record.HasField("result") and not caller.has(Role.SUPPORT):
        entry.record.ClearField("result")
        entry.record.ClearField("message")
        entry.ClearField("body_bytes")


def history_of(
    command: Command, record: Record | None, now: int, *, payloads: bool
) -> pb.HistoryResponse:
    out = pb.HistoryResponse(payloads_withheld=not payloads)
    if record is None:
        _fill_name(out.entry, command.id, command.policy.namespace, command.scope, command.key)
        fill_record(out.entry.record, None, command.policy, now)
        return out
    (fill_entry if payloads else fill_summary)(out.entry, command.id, record, command.policy, now)
    out.rerun = _rerun(out.entry.runs)
    for event in record.history:
        _fill_event(out.events.add(), event)
    return out


def _fill_event(out: pb.Event, event: Event) -> None:
    out.action, out.attempt = cast(pb.Action, event.action), event.attempt
    out.who, out.where, out.reason = event.who, event.where, event.note
    out.source, out.code = cast(Source, event.source), event.code
    out.reconciling = bool(event.reconciling)
    fill_time(out.at, event.at)


def _fill_runs(out: pb.Runs, record: Record) -> None:
    out.at_least, out.at_most, counts, source = rules.runs_of(record)
    out.attempts, out.source = record.attempt, cast(Source, source)
    out.reported, out.late, out.not_run = counts.reported, counts.late, counts.not_run
    out.unknown, out.ruled_out = counts.unknown, counts.ruled_out
    if record.observed is not None:
        out.observed, out.unprotected = True, record.observed.runs


def _rerun(runs: pb.Runs) -> pb.Rerun:
    if runs.at_least > 1:
        return pb.RERUN_REPORTED
    return pb.RERUN_POSSIBLE if runs.at_most > 1 or runs.observed else pb.RERUN_NO


def _fill_name(out: pb.Entry, record_id: bytes, namespace: str, scope: str, key: str) -> None:
    out.namespace, out.scope, out.key = namespace, scope, key
    out.operation, out.account = split_scope(scope)
    out.key_hash, out.record_hash = record_id[KEY_HASH].hex(), record_id[RECORD_HASH].hex()
