"""The options that give a result to `semel resolve` and `semel correct`, and its check."""

from typing import IO, Annotated

import typer

from semel import InvalidArgumentError
from semel._for_server import read_result, result_message, usable_result
from semel.v1 import admin_pb2 as pb
from semel.v1.idempotency_pb2 import Result
from semel_server import wording
from semel_server.cli.output import CommandError, option, switch
from semel_server.core import limits

Body = Annotated[str | None, option("BODY", "Retries replay this body.")]
BodyFile = Annotated[
    typer.FileBinaryRead | None, option("FILE", "The same, from a file or from - (stdin).")
]
Omitted = Annotated[bool, switch("--omitted", "There is no body to replay.")]
Code = Annotated[
    int, typer.Option(min=-(2**31), max=2**31 - 1, metavar="N", help="Such as the HTTP status.")
]
Headers = Annotated[list[str] | None, option("'NAME: VALUE'", "May be repeated.")]
Failed = Annotated[bool, switch("--failed", "The result is a final error.")]
Raw = Annotated[
    bool, switch("--raw", "Store it unchecked, for callers with a format of their own.")
]


def typed_result(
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


def make_usable(result: Result, entry: pb.Entry) -> str:
    """Completes the result in place, or returns why no retry of the entry's key could use it."""
    try:
        result.CopyFrom(result_message(usable_result(entry, read_result(result))))
    except InvalidArgumentError as error:
        return f"no retry could use that result: {error}"
    return ""
