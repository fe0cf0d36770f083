"""Records as admin replies show them. Fields are copied by name, so no token can slip in."""

from typing import cast

from semel.v1 import admin_pb2 as pb
from semel_server.core import rules
from semel_server.core.commands import Command, Policy
from semel_server.core.record import Record
from semel_server.service.encode import fill_record, fill_time
from semel_server.service.survey import KEY_HASH, RECORD_HASH, since


def fill_entry(out: pb.Entry, record_id: bytes, record: Record, policy: Policy, now: int) -> None:
    _fill_name(out, record_id, policy.namespace, record.scope, record.key)
    fill_record(out.record, record, policy, now)
    out.in_doubt = rules.in_doubt(record, now)
    fill_time(out.since, since(record, now))


def fill_summary(out: pb.Entry, record_id: bytes, record: Record, policy: Policy, now: int) -> None:
    """An entry without its payloads."""
    fill_entry(out, record_id, record, policy, now)
    if record.result is not None:
        out.record.result.ClearField("body")
        out.record.result.ClearField("headers")
    if record.checkpoint is not None:
        out.record.checkpoint.ClearField("data")


def history_of(command: Command, record: Record | None, now: int) -> pb.HistoryResponse:
    out = pb.HistoryResponse()
    if record is None:
        _fill_name(out.entry, command.id, command.policy.namespace, command.scope, command.key)
        fill_record(out.entry.record, None, command.policy, now)
        return out
    fill_entry(out.entry, command.id, record, command.policy, now)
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


def _fill_name(out: pb.Entry, record_id: bytes, namespace: str, scope: str, key: str) -> None:
    out.namespace, out.scope, out.key = namespace, scope, key
    out.key_hash, out.record_hash = record_id[KEY_HASH].hex(), record_id[RECORD_HASH].hex()
