"""Prints AdminService's replies as text and tables."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from semel.v1 import admin_pb2 as pb
from semel_server.cli.output import print_table, say
from semel_server.verdict import shows_a_run, verdict
from semel_server.wording import action, state

_SHOWN_BYTES = 1000
_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


def as_dict(message: Message) -> dict[str, Any]:
    """Protobuf's JSON mapping, with the field names of the proto file."""
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def print_entries(entries: Sequence[pb.Entry]) -> None:
    header = ["NAMESPACE", "SCOPE", "KEY", "STATE", "ATTEMPT", "SINCE"]
    rows = [
        [e.namespace, e.scope, e.key, state(e), e.record.attempt, _time(e.since)] for e in entries
    ]
    if any(e.record.labels for e in entries):
        header += ["DOWNSTREAM KEY", "LABELS"]
        for row, entry in zip(rows, entries, strict=True):
            labels = sorted(entry.record.labels.items())
            row += [entry.record.downstream_key, " ".join(map("=".join, labels))]
    print_table(rows, header)


def print_history(history: pb.HistoryResponse) -> None:
    told = verdict(history)
    say(f"{told.title}.")
    say(told.text)
    say()
    print_table(_facts(history.entry, history.payloads_withheld))
    if history.events:
        say()
        print_table(
            [
                (_time(e.at), e.attempt, action(e.action), e.who, e.where, e.reason)
                for e in history.events
            ],
            ["WHEN", "ATTEMPT", "WHAT", "WHO", "WHERE", "WHY"],
        )
    for event in history.events:
        if event.action == pb.ACTION_LATE_COMPLETE_REFUSED:
            say()
            say(f"Attempt {event.attempt} finished its work after it had lost the key.")
    if history.entry.in_doubt and history.entry.has_receipt:
        say()
        say("The work commits with a receipt, so the next retry settles this by itself.")
    elif history.entry.in_doubt:
        _print_next_steps(history.entry)


def print_stats(by_namespace: Mapping[str, pb.StatsResponse]) -> None:
    rows = []
    for name, stats in by_namespace.items():
        counted = (stats.in_progress, stats.in_doubt, stats.held)
        sampled = (stats.completed, stats.failed, stats.expired, stats.corrupt)
        more = "+" if stats.missing_shards else ""
        rows.append(
            [
                name,
                *(_open(group, stats.partial) for group in counted),
                *(f"{'~' if stats.estimated else ''}{count:,}{more}" for count in sampled),
            ]
        )
    header = ["IN PROGRESS", "IN DOUBT", "HELD", "COMPLETED", "FAILED", "EXPIRED", "CORRUPT"]
    print_table(rows, ["NAMESPACE", *header])


def _facts(entry: pb.Entry, withheld: bool) -> Iterator[tuple[str, object]]:
    record = entry.record
    show = (lambda _: "(not shown to your role)") if withheld else _bytes
    yield "Key", entry.key
    yield "Namespace", entry.namespace
    yield "Scope", entry.scope
    yield "State", f"{state(entry)} since {_time(entry.since)}"
    for name, value in sorted(record.labels.items()):
        yield "Label", f"{name}={value}"
    if record.downstream_key:
        yield "Downstream key", record.downstream_key
    yield "Attempt", record.attempt
    yield "Revision", entry.revision
    yield "In logs", f"key_hash {entry.key_hash}, record_hash {entry.record_hash}"
    yield "First granted", _time(record.created_at)
    if record.HasField("lease_expires_at"):
        yield "Lease ends", _time(record.lease_expires_at)
    yield "Retention ends", _time(record.expires_at)
    yield "Key is free again", _time(record.forgotten_at)
    if record.message:
        yield "Last failure", record.message
    if record.HasField("checkpoint"):
        yield f"Checkpoint {record.checkpoint.sequence}", show(record.checkpoint.data)
    if entry.checkpoint_erased:
        yield "Checkpoint", "(erased)"
    if record.HasField("result"):
        yield "Result code", record.result.code
        for header in record.result.headers:
            yield "Result header", f"{header.name}: {header.value}"
        yield "Result body", "(omitted)" if record.result.omitted else show(record.result.body)


def _print_next_steps(entry: pb.Entry) -> None:
    words = [f"--namespace={entry.namespace}", f"--attempt={entry.record.attempt}"]
    if entry.scope:
        words.insert(1, f"--scope={entry.scope}")
    command = " ".join(["semel resolve", *map(_shell_word, words)])
    key = ("-- " if entry.key.startswith("-") else "") + _shell_word(entry.key)
    say()
    # The empty reason is refused, so a line that is pasted as it stands changes nothing.
    say("Find out whether the work happened. Then run one of these, with your reason:")
    http = " --code=STATUS --header='Content-Type: application/json'" if entry.http else ""
    say(f"  {command} --reason=''{http} --result-file=FILE {key}")
    if not shows_a_run(entry):
        say(f"  {command} --reason='' --not-run {key}")


def _shell_word(word: str) -> str:
    """Quote a word for a shell, so that it pastes as the same bytes even if it is unprintable."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode()) + "'"


def _bytes(data: bytes) -> str:
    more = f" ... ({len(data):,} bytes; --json has all)" if len(data) > _SHOWN_BYTES else ""
    return data[:_SHOWN_BYTES].decode(errors="backslashreplace") + more


def _time(instant: Timestamp) -> str:
    if not instant.seconds:
        return "never"
    return instant.ToDatetime().isoformat(timespec="milliseconds") + "Z"


def _open(group: pb.OpenRecords, partial: bool) -> str:
    count = f"{group.count:,}{'+' if partial else ''}"
    seconds = group.oldest.seconds
    age = next((f"{seconds // size}{unit}" for unit, size in _UNITS if seconds >= 2 * size), None)
    return f"{count} (oldest {age or f'{seconds}s'})" if group.count else count
