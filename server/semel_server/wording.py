"""What the command line and the console both say to operators, and read from them."""

from collections.abc import Iterable

from semel.v1 import admin_pb2 as pb
from semel.v1 import idempotency_pb2 as base


def plain(text: str) -> str:
    """Spells out escapes, line breaks, direction marks and whatever else a display would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def pasted(text: str) -> str:
    """No key or scope holds a line break or a tab, so those came with the paste."""
    return text.strip("\r\n\t")


def bare(key: str) -> str:
    """A pasted key often brings white space, or the quotes of an Idempotency-Key header."""
    return key.strip().strip('"')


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
