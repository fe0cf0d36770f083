"""The stored form of records: a format byte, a CRC-32, then MessagePack.

The checksum covers the name that the value is stored under, so that a damaged or misplaced value
is never taken for a record. Fields that a later release added are carried along unread, so that
they survive a rewrite by this one.
"""

from collections.abc import Callable
from typing import Any, TypeVar
from zlib import crc32

from msgspec import DecodeError, Struct, ValidationError, convert, defstruct, msgpack
from msgspec.structs import astuple, replace

from semel_server.core.commands import Claim, Command, Lookup
from semel_server.core.errors import Reason, Refusal
from semel_server.core.record import Checkpoint, Event, Record, Result, Stored

FORMAT = b"\x01"
# How a value begins that `stores.sealed` has encrypted. The id of its key follows.
SEALED = b"\x02"
KEY_ID = slice(1, 5)
# Stands for a strict fingerprint that a copy may have left out. No request can have it, so such a
# record is never confirmed to another region as one that has none.
_LEFT_OUT = "\0"

T = TypeVar("T")
Part = TypeVar("Part", bound=Stored)


class Copy(Struct, frozen=True, array_like=True, gc=False):
    """A finished record as the Redis front holds it."""

    copied_at: int
    valid_until: int
    record: Record
    # False in the first release's copies, which leave out a record's strict fingerprint.
    whole: bool = False
    # The branch of the store that it was read from. Empty in the copies of 0.1 and 0.2.
    branch: str = ""

    def can_answer(self, command: Command) -> bool:
        """Whether the copy can answer the command, which may need its strict fingerprint."""
        return self.whole or not (
            isinstance(command, Claim | Lookup) and command.strict_fingerprint
        )


# For each part of a record, a subclass whose last field holds the values that this release does
# not know. `replace` keeps an instance's class, so the rules carry them without knowing.
_EXTENDED: dict[type[Stored], Any] = {
    kind: defstruct(f"Extended{kind.__name__}", [("unknown", tuple, ())], bases=(kind,))
    for kind in (Record, Result, Checkpoint, Event)
}
_EXTENDED_TYPES = frozenset(_EXTENDED.values())

_encode = msgpack.Encoder().encode
_records = msgpack.Decoder(Record)
_copies = msgpack.Decoder(Copy)


def encode(name: bytes, value: Record | Copy) -> bytes:
    record = value.record if type(value) is Copy else value
    # Any other class of record may hold fields that a later release added.
    packed = _encode(value if type(record) is Record else _flatten(value))
    return _header(name, packed) + packed


def decode_record(name: bytes, data: bytes) -> Record | None:
    """The record, or None if the bytes are corrupt."""
    return _decode(name, data, _records, _extended_record)


def decode_copy(name: bytes, data: bytes) -> Copy | None:
    """The copy, or None if the bytes are corrupt."""
    copy = _decode(name, data, _copies, _extended_copy)
    if copy is None or copy.whole:
        return copy
    return replace(copy, record=replace(copy.record, strict_fingerprint=_LEFT_OUT))


def record_in(copy: Copy) -> Record:
    """The record of a decoded copy, fit to be stored."""
    return copy.record if copy.whole else replace(copy.record, strict_fingerprint="")


def why_unreadable(data: bytes) -> Refusal:
    """The error for a row that `decode_record` gave up on."""
    if data.startswith(SEALED):
        # Another server may have the key, so the caller should try again.
        return Refusal(
            Reason.STORE_UNAVAILABLE,
            f"this record is sealed with the key {data[KEY_ID].hex()}, which is not among this"
            " server's encryption_keys",
        )
    return Refusal(Reason.CORRUPT_RECORD, "this key's stored record cannot be read")


def _header(name: bytes, packed: bytes) -> bytes:
    return FORMAT + crc32(packed, crc32(name)).to_bytes(4)


def _decode(
    name: bytes, data: bytes, decoder: msgpack.Decoder[T], extended: Callable[[Any], T]
) -> T | None:
    packed = data[5:]
    if data[:5] != _header(name, packed):
        return None
    try:
        try:
            return decoder.decode(packed)
        except ValidationError:
            return extended(msgpack.decode(packed))
    except (DecodeError, ValueError, TypeError, RecursionError):
        return None


def _extended_copy(values: Any) -> Copy:
    known = _known(Copy, values)
    copied_at, valid_until, record, *rest = known
    checked = convert([copied_at, valid_until, _trimmed(record), *rest], Copy)
    return replace(checked, record=_extended_record(record))


def _extended_record(values: Any) -> Record:
    record = convert(_trimmed(values), Record)
    sent = dict(zip(Record.__struct_fields__, values, strict=False))
    parts = replace(
        record,
        result=record.result and _extend(record.result, sent["result"]),
        checkpoint=record.checkpoint and _extend(record.checkpoint, sent["checkpoint"]),
        history=tuple(map(_extend, record.history, sent.get("history", ()))),
    )
    return _extend(parts, values)


def _trimmed(values: Any) -> list[Any]:
    """A record's values without those that this release does not know."""
    fields = dict(zip(Record.__struct_fields__, convert(values, list), strict=False))
    for name, kind in (("result", Result), ("checkpoint", Checkpoint)):
        if fields.get(name) is not None:
            fields[name] = _known(kind, fields[name])
    if "history" in fields:
        fields["history"] = [_known(Event, event) for event in convert(fields["history"], list)]
    return list(fields.values())


def _known(kind: type[Struct], values: Any) -> list[Any]:
    return convert(values, list[Any])[: len(kind.__struct_fields__)]


def _extend(part: Part, values: list[Any]) -> Part:
    unknown = tuple(values[len(part.__struct_fields__) :])
    # The record is always marked, so that `encode` need look no deeper than that.
    if unknown or isinstance(part, Record):
        part = _EXTENDED[type(part)](*astuple(part), unknown)
    return part


def _flatten(value: object) -> object:
    """Put unknown fields back where they came from, at the end of each array."""
    if isinstance(value, tuple):
        return [_flatten(item) for item in value]
    if not isinstance(value, Struct):
        return value
    fields = astuple(value)
    if type(value) in _EXTENDED_TYPES:
        return [*map(_flatten, fields[:-1]), *fields[-1]]
    return _flatten(fields)
