"""`semel resolve`: says what attempts in doubt really did."""

from collections.abc import Iterator
from itertools import groupby
from typing import IO, Annotated

import typer

from semel.v1 import admin_pb2 as pb
from semel_server import sheets, wording
from semel_server.cli import views
from semel_server.cli.filters import Label, OlderThan, Operation, Since, Until, filters
from semel_server.cli.output import (
    CommandError,
    Format,
    FormatOption,
    Json,
    note,
    option,
    print_bytes,
    print_json,
    print_table,
    say,
    sheet_form,
    switch,
)
from semel_server.cli.remote import (
    Address,
    AdminConnection,
    DryRun,
    Namespace,
    Operator,
    Reason,
    Revision,
    Scope,
    connect,
    namespace_or_none,
    operator_name,
    pasted_key,
)
from semel_server.cli.results import (
    Body,
    BodyFile,
    Code,
    Failed,
    Headers,
    Omitted,
    Raw,
    make_usable,
    typed_result,
)
from semel_server.core import limits
from semel_server.sheets import SheetRow

# With one more result, a request is still within the server's limit.
_REQUEST_BYTES = 2 * limits.MIB
_SHOWS_A_RUN = "its record shows that the work ran. If that is wrong, resolve this key by itself"


def resolve(
    reason: Reason,
    keys: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY...", help="Idempotency keys.", show_default=False),
    ] = None,
    attempt: Annotated[
        int | None,
        typer.Option(min=1, max=2**63 - 1, metavar="N", help="As `semel lookup` shows it."),
    ] = None,
    listing: Annotated[
        typer.FileBinaryRead | None,
        option("FILE", "In place of keys: CSV or JSON from `semel list`, or -.", "--from"),
    ] = None,
    operation: Operation = None,
    label: Label = None,
    since: Since = None,
    until: Until = None,
    older_than: OlderThan = None,
    not_run: Annotated[
        bool, switch("--not-run", "Nothing happened. The next retry runs the work.")
    ] = False,
    result: Body = None,
    result_file: BodyFile = None,
    omitted: Omitted = False,
    code: Code = 0,
    header: Headers = None,
    failed: Failed = False,
    raw: Raw = False,
    dry_run: DryRun = False,
    namespace: Namespace = None,
    scope: Scope = "",
    revision: Revision = "",
    operator: Operator = None,
    address: Address = None,
    format: FormatOption = Format.TABLE,
    json: Json = False,
) -> None:
    """Say what attempts in doubt really did: nothing, or the work, with its result.

    Choose them by key, by a file, or by filters. A file may give each its own outcome.
    """
    form = sheet_form(format, json)
    wanted = filters(operation, label, since, until, older_than)
    filtered = wanted != pb.ListRequest()
    if bool(keys and attempt) + (listing is not None) + filtered != 1:
        raise CommandError("give a key and --attempt, or --from, or filters such as --operation")
    if not (keys and attempt) and (keys or attempt or scope or revision):
        raise CommandError("--from and filters name each record and its attempt, so give neither")
    if listing is not None:
        rows = _read(listing, namespace)
    else:
        named = pb.ResolveRequest(
            scope=wording.pasted(scope), attempt=attempt, revision=revision.strip()
        )
        rows = [_named(key, named) for key in dict.fromkeys(map(pasted_key, keys or ()))]

    bodies = (result is not None) + (result_file is not None)
    finding = pb.ResolveRequest()
    if any(row.has_finding for row in rows):
        if not_run or omitted or bodies or code or header or failed:
            raise CommandError("the file has outcomes of its own, so give none here")
    elif not_run + omitted + bodies != 1:
        problems = "".join(f". Line {it.line}: {it.problem}" for it in rows[:1] if it.problem)
        raise CommandError(
            "give one of --not-run, --result, --result-file and --omitted, or fill in the"
            f" `outcome` column of a file{problems}"
        )
    elif not_run:
        if code or header or failed:
            raise CommandError("--code, --header and --failed do not go with --not-run")
        finding.not_run = True
    elif bodies and len(rows) != 1:
        raise CommandError("a body is one key's result; with many, use --not-run or --omitted")
    else:
        finding.result.CopyFrom(typed_result(result, result_file, omitted, code, header, failed))

    finding.operator = operator_name(operator)
    with connect(address) as admin:
        if filtered:
            wanted.namespace = namespace_or_none(namespace) or "default"
            rows = list(_matching(admin, wanted))
        for row in rows:
            request = row.request
            request.MergeFrom(finding)
            request.namespace = request.namespace or namespace_or_none(namespace) or "default"
            request.reason = request.reason or reason
        alone = bool(keys) and len(rows) == 1
        _check(admin, rows, results=not raw, runs=not alone)
        if alone and not (dry_run or form):
            _resolve_one(admin, rows[0], json)
        else:
            _resolve_many(admin, rows, dry_run=dry_run, form=form, json=json)


def _named(key: str, fields: pb.ResolveRequest) -> SheetRow:
    row = SheetRow(0, pb.ResolveRequest(key=key))
    row.request.MergeFrom(fields)
    return row


def _read(file: IO[bytes], namespace: str | None) -> list[SheetRow]:
    try:
        rows = sheets.read_rows(file.read())
    except ValueError as error:
        raise CommandError(f"--from: {error}") from None
    if namespace and any(row.request.namespace not in ("", namespace.strip()) for row in rows):
        raise CommandError("--from has records of another namespace than --namespace")
    return rows


def _matching(admin: AdminConnection, wanted: pb.ListRequest) -> Iterator[SheetRow]:
    """Yield a row for each record in doubt that matches the filters.

    Each has the record's revision, so the server refuses one that changes afterwards.
    """
    wanted.in_doubt, wanted.page_size = True, limits.PAGE_ENTRIES
    while True:
        page: pb.ListResponse = admin.call("List", wanted)
        admin.note_missing(page.missing_shards)
        for it in page.entries:
            named = pb.ResolveRequest(
                namespace=it.namespace, scope=it.scope, attempt=it.record.attempt
            )
            named.revision = it.revision
            yield _named(it.key, named)
        if not page.next_page_token:
            return
        wanted.page_token = page.next_page_token


def _check(admin: AdminConnection, rows: list[SheetRow], *, results: bool, runs: bool) -> None:
    """Make a dry run, and mark each row that the server refuses or that does not suit its record.

    A marked row is not sent again: the server might take it then, and it has not been checked.
    """
    for row, answer in _send(admin, rows, dry_run=True):
        entry = answer.entry if answer.HasField("entry") else answer.current
        if answer.HasField("error") and answer.error.reason != "INVALID_ARGUMENT":
            row.refusal = answer
        elif row.request.not_run:
            row.problem = _SHOWS_A_RUN if runs and entry.runs.at_least else ""
        elif results:
            row.problem = make_usable(row.request.result, entry)


def _send(
    admin: AdminConnection, rows: list[SheetRow], *, dry_run: bool
) -> Iterator[tuple[SheetRow, pb.Resolution]]:
    for part in _parts([it for it in rows if it.has_finding and not (it.problem or it.refusal)]):
        many = pb.ResolveManyRequest(
            namespace=part[0].request.namespace,
            resolutions=[row.request for row in part],
            dry_run=dry_run,
        )
        yield from zip(part, admin.call("ResolveMany", many).resolutions, strict=True)


def _parts(rows: list[SheetRow]) -> Iterator[list[SheetRow]]:
    """Split the rows into groups that each fit in one ResolveMany request."""

    def namespace(row: SheetRow) -> str:
        return row.request.namespace

    for _, group in groupby(sorted(rows, key=namespace), namespace):
        part: list[SheetRow] = []
        size = 0
        for row in group:
            if len(part) == limits.RESOLUTIONS or size > _REQUEST_BYTES:
                yield part
                part, size = [], 0
            part.append(row)
            size += row.request.ByteSize()
        yield part


def _resolve_one(admin: AdminConnection, row: SheetRow, json: bool) -> None:
    if row.problem:
        raise CommandError(row.problem)
    if row.refusal:
        raise CommandError(f"{row.refusal.error.reason}: {row.refusal.error.message}")
    response = admin.call("Resolve", row.request)
    if json:
        print_json(views.as_dict(response))
    else:
        say(f"Resolved. {_effect([row])}.")


def _resolve_many(
    admin: AdminConnection,
    rows: list[SheetRow],
    *,
    dry_run: bool,
    form: sheets.Form | None,
    json: bool,
) -> None:
    answers: dict[int, pb.Resolution] = {}
    try:
        for row, answer in _send(admin, rows, dry_run=dry_run):
            answers[id(row)] = answer
    finally:
        # Even if a later call fails, the operator must learn what the earlier ones changed.
        done = [(row, answers.get(id(row)) or _unsent(row)) for row in rows]
        _print_outcomes(done, "would be resolved" if dry_run else "resolved", form, json)
        resolved = [row for row, answer in done if answer.HasField("entry")]
        effect = _effect(resolved) if resolved and not dry_run else "Nothing has changed"
        counts = f"{len(resolved):,} of {len(rows):,} {'would be ' if dry_run else ''}resolved"
        (note if form or json else say)(f"{counts}. {effect}.")
    admin.incomplete |= any(answer.HasField("error") for _, answer in done)


def _unsent(row: SheetRow) -> pb.Resolution:
    if row.refusal:
        return row.refusal
    if row.problem:
        where = f"line {row.line}: " if row.line else ""
        return pb.Resolution(error={"reason": "INVALID_ARGUMENT", "message": where + row.problem})
    if row.has_finding:
        message = "the server did not answer for it, so run this again"
        return pb.Resolution(error={"reason": "UNAVAILABLE", "message": message})
    return pb.Resolution()


def _print_outcomes(
    done: list[tuple[SheetRow, pb.Resolution]], word: str, form: sheets.Form | None, json: bool
) -> None:
    outcomes = [(row, _outcome(row, answer, word)) for row, answer in done]
    names = [
        {"namespace": row.request.namespace, "scope": row.request.scope, "key": row.request.key}
        for row, _ in done
    ]
    if json:
        print_json([name | views.as_dict(it) for name, (_, it) in zip(names, done, strict=True)])
    elif form:
        print_bytes(sheets.write_outcomes(outcomes, form))
    elif done:
        table = [[*name.values(), text] for name, (_, text) in zip(names, outcomes, strict=True)]
        print_table(table, ["NAMESPACE", "SCOPE", "KEY", "OUTCOME"])


def _outcome(row: SheetRow, answer: pb.Resolution, word: str) -> str:
    if answer.HasField("entry"):
        return f"{word} {'as not run' if row.request.not_run else 'with a result'}"
    earlier = answer.current.resolved
    if earlier.attempt and earlier.attempt == row.request.attempt and not answer.current.in_doubt:
        return f"already {wording.action(earlier.action)}, by {earlier.who}"
    return answer.error.message or "left as it is: the row has no outcome"


def _effect(rows: list[SheetRow]) -> str:
    kinds = {row.request.not_run for row in rows}
    if len(kinds) > 1:
        return "Retries replay each result, and run the work that was not run"
    return "The next retry runs the work" if True in kinds else "Retries replay the result"
