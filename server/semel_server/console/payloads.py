"""Decodes a result's body or a checkpoint's data for display."""

from contextlib import suppress
from typing import NamedTuple

import msgspec

from semel._for_server.http import Undecodable, decode
from semel.v1.idempotency_pb2 import Result
from semel_server.core.limits import KIB, RESULT_BYTES
from semel_server.wording import plain

SHOWN_CHARACTERS = 64 * KIB


class DisplayText(NamedTuple):
    # None if the bytes are not text.
    text: str | None
    is_json: bool = False
    cut: bool = False


def uncompressed(result: Result) -> Result:
    """The result with its Content-Encoding undone, or as it is where that cannot be done."""
    codings = [it.value for it in result.headers if it.name.lower() == "content-encoding"]
    if not codings:
        return result
    try:
        body = decode(result.body, ",".join(codings), RESULT_BYTES)
    except Undecodable:
        return result
    kept = [it for it in result.headers if it.name.lower() != "content-encoding"]
    return Result(code=result.code, headers=kept, body=body, failed=result.failed)


def show(data: bytes, *, as_stored: bool = False) -> DisplayText:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return DisplayText(None)
    is_json = False
    if len(text) <= SHOWN_CHARACTERS:
        # This only moves white space. Parsing would round numbers and drop repeated names.
        with suppress(msgspec.DecodeError, RecursionError):
            indented, is_json = msgspec.json.format(text), True
            text = text if as_stored else indented
    lines = text[:SHOWN_CHARACTERS].replace("\r\n", "\n").expandtabs(4).split("\n")
    return DisplayText("\n".join(map(plain, lines)), is_json, len(text) > SHOWN_CHARACTERS)
