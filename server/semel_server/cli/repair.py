"""`semel resolve`, `correct` and `redact`: the commands that change records that you name."""

import json as jsonlib
from itertools import groupby
from operator import attrgetter
from typing import IO, Annotated

import typer
from google.protobuf.json_format import ParseDict, ParseError

from semel.v1 import admin_pb2 as pb
from semel.v1.idempotency_pb2 import Result
from semel_server import wording
from semel_server.cli import views
from semel_server.cli.output import CommandError, Json, option, print_json, say
from semel_server.cli.remote import (
    Address,
    Admin,
    DryRun,
    Key,
    Namespace,
    Operator,
    Reason,
    connect,
    namespace_or_none,
    operator_name,
    pasted_key,
)
from semel_server.core import limits

Scope = Annotated[str, option("TEXT", "As `semel lookup` shows it. [default: the empty scope]")]
Revision = Annotated[
    str, option("HEX", "As `semel lookup` shows it. Refuses a record that has changed since.")
]
Body = Annotated[str | None, option("BODY", "Retries replay this body.")]
BodyFile = Annotated[
    typer.FileBinaryRead | None, option("FILE", "The same, from a file or from - (stdin).")
]
Omitted = Annotated[bool, typer.Option("--omitted", help="There is no body to replay.")]
Code = Annotated[
    int, typer.Option(min=-(2**31), max=2**31 - 1, metavar="N", help="Such as the HTTP status.")
]
Headers = Annotated[list[str] | None, option("'NAME: VALUE'", "May be repeated.")]
Failed = Annotated[bool, typer.Option("--failed", help="The result is a final error.")]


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
        option("FILE", "In place of keys: what `semel list --json` printed, or -.", "--from"),
    ] = None,
    not_run: Annotated[
        bool, typer.Option("--not-run", help="Nothing happened. The next retry runs the work.")
    ] = False,
    result: Body = None,
    result_file: BodyFile = None,
    omitted: Omitted = False,
    code: Code = 0,
    header: Headers = None,
    failed: Failed = False,
    dry_run: DryRun = False,
    namespace: Namespace = None,
    scope: Scope = "",
    revision: Revision = "",
    operator: Operator = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Say what attempts in doubt really did: nothing, or the work, with its result."""
    if not_run + omitted + (result is not None) + (result_file is not None) != 1:
        raise CommandError("give one of --not-run, --result, --result-file and --omitted")
    if listing is not None:
        if keys or attempt or namespace or scope or revision:
            raise CommandError("--from names each record and its attempt, so give neither again")
        requests = _listed(listing)
    elif keys and attempt:
        requests = [
            pb.ResolveRequest(
                namespace=namespace_or_none(namespace),
                scope=wording.pasted(scope),
                key=key,
                attempt=attempt,
                revision=revision.strip(),
            )
            for key in dict.fromkeys(map(pasted_key, keys))
        ]
    else:
        raise CommandError("give a key and --attempt, or --from")
    finding = pb.ResolveRequest(reason=reason, operator=operator_name(operator))
    if not_run:
        if code or header or failed:
            raise CommandError("--code, --header and --failed do not go with --not-run")
        finding.not_run = True
    elif len(requests) > 1 and not omitted:
        raise CommandError("a body is one key's result; with many, use --not-run or --omitted")
    else:
        finding.result.CopyFrom(_result(result, result_file, omitted, code, header, failed))
    for request in requests:
        request.MergeFrom(finding)
    effect = "The next retry runs the work" if not_run else "Retries replay the result"
    with connect(address) as admin:
        if len(requests) != 1 or dry_run or listing is not None:
            _resolve_many(admin, requests, effect, dry_run=dry_run, json=json)
        else:
            _report(admin.call("Resolve", requests[0]), f"Resolved. {effect}.", json)


def correct(
    key: Key,
    reason: Reason,
    result: Body = None,
    result_file: BodyFile = None,
    omitted: Omitted = False,
    code: Code = 0,
    header: Headers = None,
    failed: Failed = False,
    namespace: Namespace = None,
    scope: Scope = "",
    revision: Revision = "",
    operator: Operator = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Replace a finished key's whole result. The key stays finished."""
    if omitted + (result is not None) + (result_file is not None) != 1:
        raise CommandError("give one of --result, --result-file and --omitted")
    request = pb.CorrectRequest(
        namespace=namespace_or_none(namespace),
        scope=wording.pasted(scope),
        key=key,
        result=_result(result, result_file, omitted, code, header, failed),
        reason=reason,
        operator=operator_name(operator),
        revision=revision.strip(),
    )
    with connect(address) as admin:
        _report(admin.call("Correct", request), "Corrected. Retries replay this result.", json)


def redact(
    key: Key,
    reason: Reason,
    namespace: Namespace = None,
    scope: Scope = "",
    revision: Revision = "",
    operator: Operator = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Erase a result's body and headers for good. The key stays finished."""
    request = pb.RedactRequest(
        namespace=namespace_or_none(namespace),
        scope=wording.pasted(scope),
        key=key,
        reason=reason,
        operator=operator_name(operator),
        revision=revision.strip(),
    )
    with connect(address) as admin:
        response = admin.call("Redact", request)
    _report(response, "Redacted. Retries now replay the result as omitted.", json)


def _result(
    text: str | None,
    file: IO[bytes] | None,
    omitted: bool,
    code: int,
    headers: list[str] | None,
    failed: bool,
) -> Result:
    body = file.read(limits.RESULT_BYTES + 1) if file else (text or "").encode()
    if len(body) > limits.RESULT_BYTES:
        raise CommandError("a result must be at most 1 MiB; use --omitted")
    try:
        parsed = wording.headers(headers or ())
    except ValueError as error:
        raise CommandError(f"--header {error}") from None
    return Result(code=code, headers=parsed, body=body, failed=failed, omitted=omitted)


def _listed(file: IO[bytes]) -> list[pb.ResolveRequest]:
    """Each record as it was listed. One that has changed since is refused by its revision."""
    try:
        found = jsonlib.load(file)
        listed = {"entries": found["entries"] if isinstance(found, dict) else found}
        entries = ParseDict(listed, pb.ListResponse(), ignore_unknown_fields=True).entries
    except (ValueError, KeyError, RecursionError, ParseError) as error:
        raise CommandError(f"--from must be what `semel list --json` prints: {error}") from None
    if not all(e.namespace and e.key and e.record.attempt for e in entries):
        raise CommandError("--from: each entry needs its namespace, key and record.attempt")
    distinct = {(e.namespace, e.scope, e.key): e for e in entries}
    return [
        pb.ResolveRequest(
            namespace=namespace, scope=scope, key=key, attempt=e.record.attempt, revision=e.revision
        )
        for (namespace, scope, key), e in distinct.items()
    ]


def _resolve_many(
    admin: Admin, requests: list[pb.ResolveRequest], effect: str, *, dry_run: bool, json: bool
) -> None:
    done: list[tuple[pb.ResolveRequest, pb.Resolution]] = []
    by_namespace = attrgetter("namespace")
    try:
        for namespace, group in groupby(sorted(requests, key=by_namespace), by_namespace):
            waiting = list(group)
            for start in range(0, len(waiting), limits.RESOLUTIONS):
                part = waiting[start : start + limits.RESOLUTIONS]
                many = pb.ResolveManyRequest(namespace=namespace, resolutions=part, dry_run=dry_run)
                done += zip(part, admin.call("ResolveMany", many).resolutions, strict=True)
    finally:
        # Even if a later call fails, the operator must learn what the earlier ones changed.
        if json:
            names = ({"namespace": r.namespace, "scope": r.scope, "key": r.key} for r, _ in done)
            print_json([n | views.as_dict(it) for n, (_, it) in zip(names, done, strict=True)])
        elif done or not requests:
            views.print_resolutions(done, effect, dry_run=dry_run)
    admin.incomplete = any(resolution.HasField("error") for _, resolution in done)


def _report(
    response: pb.ResolveResponse | pb.CorrectResponse | pb.RedactResponse, text: str, json: bool
) -> None:
    if json:
        print_json(views.as_dict(response))
    else:
        say(text)
