"""`semel lookup`, `list`, `stats` and `hash`: the commands that only read."""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

import typer

from semel.v1 import admin_pb2 as pb
from semel_server import sheets
from semel_server.cli import views
from semel_server.cli.filters import Label, OlderThan, Operation, Since, Until, duration, filters
from semel_server.cli.output import (
    CommandError,
    Format,
    FormatOption,
    Json,
    note,
    option,
    print_bytes,
    print_json,
    say,
    sheet_form,
)
from semel_server.cli.remote import Address, AdminConnection, Key, Namespaces, connect, pasted_key
from semel_server.core.limits import PAGE_ENTRIES
from semel_server.core.record import key_digest
from semel_server.verdict import verdict
from semel_server.wording import bare, pasted

# `lookup` shows this many records of one key in full, and lists them if there are more.
_FULL_RECORDS = 10
# One `list` reads about this many rows of a namespace, and then says how to go on.
# An account's list goes to the end.
_ROWS_PER_LIST = 100_000
_PAGE_SIZE = 250
_DEFAULT_LIMIT = 100

AnyScope = Annotated[str | None, option("TEXT", "Only this scope. [default: any]")]


class ListedState(StrEnum):
    STARTED = "started"
    UNKNOWN = "unknown"
    IN_DOUBT = "in-doubt"
    HELD = "held"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"


@dataclass
class _Listing:
    """The records that a lookup or a list has found so far."""

    entries: list[pb.Entry] = field(default_factory=list)
    corrupt_ids: list[str] = field(default_factory=list)
    # For each namespace that was not read to its end, where to go on.
    more: dict[str, str] = field(default_factory=dict)
    missing_shards: dict[str, None] = field(default_factory=dict)


def lookup(
    key: Key,
    namespace: Namespaces = None,
    scope: AnyScope = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Show a key's record and history. It is found in any namespace and scope."""
    scope = scope and pasted(scope)
    with connect(address) as admin:
        namespaces = admin.namespaces(namespace)
        found = _find(admin, namespaces, key, scope)
        if not found.entries and bare(key) not in ("", key):
            note("Looking for the key without what was pasted around it.")
            key = bare(key)
            found = _find(admin, namespaces, key, scope)
        _report_corrupt(found)
        if not found.entries:
            _note_losses(admin, namespaces, key)
            raise CommandError(
                f"no readable record of that key in {', '.join(namespaces) or 'this region'}."
                f" Logs would show it as key_hash {key_digest(key).hex()}"
            )
        if found.more:
            note("The key is in more scopes than these. `semel list --key` shows them all.")
        _show(admin, found.entries, json)


def list_records(
    namespace: Namespaces = None,
    state: Annotated[
        ListedState | None, typer.Option(case_sensitive=False, help="Only this state.")
    ] = None,
    operation: Operation = None,
    label: Label = None,
    since: Since = None,
    until: Until = None,
    older_than: OlderThan = None,
    newer_than: Annotated[str | None, option("SPAN", "In that state at most this long.")] = None,
    scope: AnyScope = None,
    account: Annotated[str | None, option("ID", "Only this account, under any operation.")] = None,
    key: Annotated[str | None, option("KEY", "Only this key.", "--key")] = None,
    key_hash: Annotated[
        list[str] | None, option("HEX", "Only the key that logs show as this. May be repeated.")
    ] = None,
    oldest_first: Annotated[
        bool, typer.Option("--oldest-first", help="With one of the first four states.")
    ] = False,
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="For each namespace and --key-hash. [default: 100, or all with --format]",
        ),
    ] = None,
    after: Annotated[str | None, option("TOKEN", "Go on from where a listing stopped.")] = None,
    address: Address = None,
    format: FormatOption = Format.TABLE,
    json: Json = False,
) -> None:
    """List records, without their results."""
    form = sheet_form(format, json)
    # Readers assume that a file has the whole list, so it has no limit unless one is given.
    limit = limit or (None if form else _DEFAULT_LIMIT)
    if key_hash and not all(digits.strip() for digits in key_hash):
        raise CommandError("--key-hash must not be empty")
    if account is not None and not pasted(account):
        raise CommandError("--account must not be empty")
    request = pb.ListRequest(
        account=account and pasted(account),
        oldest_first=oldest_first,
        key=None if key is None else pasted_key(key),
        scope=scope and pasted(scope),
        in_doubt=state is ListedState.IN_DOUBT,
        held=state is ListedState.HELD,
        newer_than=duration("--newer-than", newer_than),
        page_token=after and after.strip(),
    )
    request.MergeFrom(filters(operation, label, since, until, older_than))
    if state and not (request.in_doubt or request.held):
        request.MergeFrom(pb.ListRequest(state=f"STATE_{state.name}"))
    with connect(address) as admin:
        namespaces = admin.namespaces(namespace)
        found = _Listing()
        for name in namespaces:
            with admin.skipping(name, namespaces):
                for digits in sorted({digits.strip().lower() for digits in key_hash or [""]}):
                    request.namespace, request.key_hash = name, digits
                    _collect(found, admin, request, limit)
        _show_list(found, form, json)


def stats(namespace: Namespaces = None, address: Address = None, json: Json = False) -> None:
    """Count records by state. A count after "~" is estimated from a sample."""
    with connect(address) as admin:
        counted = {}
        namespaces = admin.namespaces(namespace)
        for name in namespaces:
            with admin.skipping(name, namespaces):
                counted[name] = admin.call("Stats", pb.StatsRequest(namespace=name))
                admin.note_missing(counted[name].missing_shards)
        if json:
            print_json({name: views.as_dict(counts) for name, counts in counted.items()})
        else:
            views.print_stats(counted)


def hash_key(key: Key) -> None:
    """Print the hash that logs and traces show in place of a key. It needs no server."""
    if key != bare(key):
        note("The quotes or white space around this key count as part of it.")
    say(key_digest(key).hex())


def _find(admin: AdminConnection, namespaces: list[str], key: str, scope: str | None) -> _Listing:
    found = _Listing()
    for name in namespaces:
        with admin.skipping(name, namespaces):
            if scope is None:
                _collect(found, admin, pb.ListRequest(namespace=name, key=key), _PAGE_SIZE)
                continue
            # Read directly: a listing would walk all the scopes that share the key.
            history = admin.call("History", pb.HistoryRequest(namespace=name, scope=scope, key=key))
            if history.entry.record.attempt:
                found.entries.append(history.entry)
    return found


def _note_losses(admin: AdminConnection, namespaces: list[str], key: str) -> None:
    """Warn about each namespace whose store has lost writes that may include this key."""
    for name in namespaces:
        # `_find` has named the namespaces that cannot be read.
        with suppress(CommandError):
            history = admin.call("History", pb.HistoryRequest(namespace=name, key=key))
            if history.HasField("loss"):
                note(f"{name}: {verdict(history).title}. {verdict(history).text}")


def _collect(
    found: _Listing, admin: AdminConnection, wanted: pb.ListRequest, limit: int | None
) -> None:
    request = copy(wanted)
    rows = listed = 0
    while True:
        request.page_size = min(limit - listed, PAGE_ENTRIES) if limit else PAGE_ENTRIES
        page: pb.ListResponse = admin.call("List", request)
        found.entries += page.entries
        found.corrupt_ids += page.corrupt_ids
        listed, rows = listed + len(page.entries), rows + page.rows_read
        request.page_token = page.next_page_token
        admin.note_missing(page.missing_shards)
        found.missing_shards |= dict.fromkeys(page.missing_shards)
        if page.partial and not page.missing_shards:
            note(f"Some are left out: {request.namespace} has too many open records to order.")
        if not page.next_page_token:
            return
        if limit and (listed == limit or (rows >= _ROWS_PER_LIST and not request.account)):
            found.more.setdefault(request.namespace, page.next_page_token)
            return


def _show(admin: AdminConnection, entries: list[pb.Entry], json: bool) -> None:
    if len(entries) > _FULL_RECORDS and not json:
        views.print_entries(entries)
        note("Choose one with --namespace and --scope to see its history.")
        return
    asked = (pb.HistoryRequest(namespace=e.namespace, scope=e.scope, key=e.key) for e in entries)
    histories = [admin.call("History", request) for request in asked]
    if json:
        print_json([views.as_dict(it) | {"verdict": verdict(it)._asdict()} for it in histories])
        return
    for position, history in enumerate(histories):
        if position:
            say()
            say("-" * 72)
        views.print_history(history)


def _show_list(found: _Listing, form: sheets.Form | None, json: bool) -> None:
    found.entries.sort(key=lambda entry: (entry.namespace, entry.since.ToMicroseconds()))
    if json:
        entries = [views.as_dict(entry) for entry in found.entries]
        missing = {"missing_shards": list(found.missing_shards)} if found.missing_shards else {}
        gaps = {"corrupt_ids": found.corrupt_ids, "more": found.more, **missing}
        print_json({"entries": entries, **gaps})
        return
    if form:
        print_bytes(sheets.write_entries(found.entries, form))
    elif found.entries:
        views.print_entries(found.entries)
    if not found.entries:
        note(
            "No records match so far."
            if found.more or found.missing_shards
            else "No records match."
        )
    _report_corrupt(found)
    for name, token in found.more.items():
        note(f"There may be more. Go on with: --namespace {name} --after {token}")


def _report_corrupt(found: _Listing) -> None:
    for record_id in found.corrupt_ids:
        note(f"The row with id {record_id} is corrupt.")
