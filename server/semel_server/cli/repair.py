"""`semel resolve` and `semel redact`: the commands that change a record."""

from typing import Annotated

import typer

from semel.v1 import admin_pb2 as pb
from semel.v1.idempotency_pb2 import Result
from semel_server.cli import views
from semel_server.cli.output import CommandError, Json, option, print_json, say
from semel_server.cli.remote import (
    Address,
    Key,
    Namespace,
    Operator,
    Reason,
    connect,
    namespace_or_none,
    operator_name,
    pasted,
)
from semel_server.core import limits

Scope = Annotated[str, option("TEXT", "As `semel lookup` shows it. [default: the empty scope]")]


def resolve(
    key: Key,
    attempt: Annotated[
        int, typer.Option(min=1, max=2**63 - 1, metavar="N", help="As `semel lookup` shows it.")
    ],
    reason: Reason,
    not_run: Annotated[
        bool, typer.Option("--not-run", help="Nothing happened. The next retry runs the work.")
    ] = False,
    result: Annotated[
        str | None, option("BODY", "The work happened. Retries replay this body.")
    ] = None,
    result_file: Annotated[
        typer.FileBinaryRead | None, option("FILE", "The same, from a file or from - (stdin).")
    ] = None,
    omitted: Annotated[
        bool, typer.Option("--omitted", help="The work happened, and there is no body to replay.")
    ] = False,
    code: Annotated[
        int,
        typer.Option(min=-(2**31), max=2**31 - 1, metavar="N", help="Such as the HTTP status."),
    ] = 0,
    header: Annotated[list[str] | None, option("'NAME: VALUE'", "May be repeated.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="The result is a final error.")] = False,
    namespace: Namespace = None,
    scope: Scope = "",
    operator: Operator = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Say what an attempt in doubt really did. A result, once stored, cannot be changed."""
    if not_run + omitted + (result is not None) + (result_file is not None) != 1:
        raise CommandError("give one of --not-run, --result, --result-file and --omitted")
    request = pb.ResolveRequest(
        namespace=namespace_or_none(namespace),
        scope=pasted(scope),
        key=key,
        attempt=attempt,
        reason=reason,
        operator=operator_name(operator),
    )
    if not_run:
        if code or header or failed:
            raise CommandError("--code, --header and --failed do not go with --not-run")
        request.not_run = True
    else:
        body = result_file.read(limits.RESULT_BYTES + 1) if result_file else (result or "").encode()
        if len(body) > limits.RESULT_BYTES:
            raise CommandError("a result must be at most 1 MiB; use --omitted")
        request.result.CopyFrom(Result(code=code, body=body, failed=failed, omitted=omitted))
        for line in header or ():
            name, colon, value = line.partition(":")
            if not (colon and name.strip()):
                raise CommandError("--header must look like 'content-type: application/json'")
            request.result.headers.add(name=name.strip(), value=value.strip())
    with connect(address) as admin:
        response = admin.call("Resolve", request)
    if json:
        print_json(views.as_dict(response))
    else:
        say(f"Resolved. {'The next retry runs the work' if not_run else 'Retries now replay it'}.")


def redact(
    key: Key,
    reason: Reason,
    namespace: Namespace = None,
    scope: Scope = "",
    operator: Operator = None,
    address: Address = None,
    json: Json = False,
) -> None:
    """Erase a result's body and headers for good. The key stays finished."""
    request = pb.RedactRequest(
        namespace=namespace_or_none(namespace),
        scope=pasted(scope),
        key=key,
        reason=reason,
        operator=operator_name(operator),
    )
    with connect(address) as admin:
        response = admin.call("Redact", request)
    if json:
        print_json(views.as_dict(response))
    else:
        say("Redacted. Retries now replay the result as omitted.")
