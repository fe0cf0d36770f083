"""Text helpers that the command line and the console share, for output and for pasted input."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from google.protobuf.timestamp_pb2 import Timestamp

from semel._for_server import spellings
from semel.v1 import admin_pb2 as pb
from semel.v1 import idempotency_pb2 as base

_SPACES = " \t\r\n\u00a0\u202f\u200b\u200e\u200f\ufeff"
_QUOTES = "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_AROUND = f"{_SPACES}{_QUOTES},;"
_HEADER_NAME = re.compile(f"^(x-)?idempotency[-_ ]?key[{_AROUND}]*[:=]", re.IGNORECASE)


def plain(text: str) -> str:
    """Escape control characters, line breaks and direction marks, so that a display obeys none."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def pasted(text: str) -> str:
    """Strip the line breaks and tabs that came with a paste. No key or scope holds one."""
    return text.strip("\r\n\t")


def bare(key: str) -> str:
    """A key without what comes with it from a header, a log line, a ticket or a chat."""
    return _HEADER_NAME.sub("", key.strip(_AROUND)).strip(_AROUND)


def account(entry: pb.Entry) -> str:
    """The account as people write it. The middleware and the gateway store it escaped."""
    written = unquote(entry.account)
    return written if entry.account in spellings(written) else entry.account


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def utc(instant: Timestamp) -> str:
    """Format a time in UTC, so that it matches the logs and reads the same for everyone."""
    moment = instant.ToDatetime()
    return f"{moment.day} {moment:%b %Y, %H:%M:%S} UTC"


def headers(lines: Iterable[str]) -> list[base.Header]:
    """A result's headers, from lines of the form NAME: VALUE, or ValueError."""
    found = []
    for line in lines:
        name, colon, value = line.partition(":")
        if not (colon and name.strip()):
            raise ValueError("must look like 'content-type: application/json'")
        found.append(base.Header(name=name.strip(), value=value.strip()))
    return found


def state(entry: pb.Entry) -> str:
    record = entry.record
    word = base.State.Name(record.state).removeprefix("STATE_").lower()
    if record.state == base.STATE_FAILED:
        word += " (final)" if record.HasField("result") else " (retryable)"
    if entry.in_doubt:
        word += ", held" if record.held else ", in doubt"
    return word


def action(number: pb.Action) -> str:
    if number not in pb.Action.values():
        return f"action {number}, from a later release"
    return pb.Action.Name(number).removeprefix("ACTION_").lower().replace("_", " ")


def unreached(shards: Sequence[str]) -> str:
    return f"shard{'s' * (len(shards) > 1)} {', '.join(shards)} cannot be reached"
