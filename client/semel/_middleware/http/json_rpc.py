"""Reads a JSON-RPC request's id, and writes it into a replayed response.

A JSON-RPC client numbers each request anew, and takes only an answer that has that number.
"""

import re
from codecs import BOM_UTF8
from typing import Literal

import msgspec

from semel._middleware.http import bodies

NOT_COMPARED = ("/id", "/params/_meta/progressToken")
"""The members left out of a fingerprint. MCP's clients repeat the id as a progress token."""

_LINE_END = rb"(?:\r\n|\r|\n)"
_DATA_LINES = re.compile(rb"(?<![^\r\n])(?:data:[^\r\n]*%s)+" % _LINE_END)


class _JsonRpcRequest(msgspec.Struct):
    jsonrpc: Literal["2.0"]
    method: str
    id: msgspec.Raw


_read_request = msgspec.json.Decoder(_JsonRpcRequest).decode
_read_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def request_id(content_type: str, content: bytes) -> bytes | None:
    """Return the JSON text of the request's id, or None for any other body."""
    if b'"jsonrpc"' not in content or not bodies.is_json(content_type):
        return None
    try:
        return bytes(_read_request(content.removeprefix(BOM_UTF8)).id)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def with_id(content_type: str, body: bytes, new_id: bytes) -> bytes:
    """Return a response's body, JSON or an event stream, as the answer to the request `new_id`."""
    if bodies.media_type(content_type) == "text/event-stream":
        return _DATA_LINES.sub(lambda data: _event_with_id(data[0], new_id), body)
    return _message_with_id(body, new_id)


def _event_with_id(data_lines: bytes, new_id: bytes) -> bytes:
    message = b"\n".join(line.removeprefix(b"data:") for line in data_lines.splitlines())
    changed = _message_with_id(message, new_id)
    if changed == message:
        return data_lines
    line_end = data_lines[len(data_lines.rstrip(b"\r\n")) :]
    return b"".join(b"data: " + line + line_end for line in changed.splitlines())


def _message_with_id(message: bytes, new_id: bytes) -> bytes:
    """Replace the id of one JSON-RPC answer. Other members keep their text, so no number rounds."""
    try:
        members = _read_members(message.removeprefix(BOM_UTF8))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return message
    # A stream may also hold the server's own requests, whose ids are its own.
    is_answer = "id" in members and members.keys() & {"result", "error"}
    if not is_answer or bytes(members["id"]) == new_id:
        return message
    return msgspec.json.encode(members | {"id": msgspec.Raw(new_id)})
