"""The stored form of records: a format byte, a CRC-32, then MessagePack.

The checksum covers the name that the value is stored under, so that a damaged or misplaced value
is never taken for a record.
"""

from typing import TypeVar
from zlib import crc32

from msgspec import DecodeError, Struct, msgpack

from semel_server.core.record import Record

FORMAT = b"\x01"

T = TypeVar("T")


class Copy(Struct, frozen=True, array_like=True, gc=False):
    """A finished record as the Redis front holds it."""

    copied_at: int
    valid_until: int
    record: Record


_encode = msgpack.Encoder().encode
_records = msgpack.Decoder(Record)
_copies = msgpack.Decoder(Copy)


def encode(name: bytes, value: Record | Copy) -> bytes:
    packed = _encode(value)
    return _header(name, packed) + packed


def decode_record(name: bytes, data: bytes) -> Record | None:
    """The record, or None if the bytes are corrupt."""
    return _decode(name, data, _records)


def decode_copy(name: bytes, data: bytes) -> Copy | None:
    """The copy, or None if the bytes are corrupt."""
    return _decode(name, data, _copies)


def _header(name: bytes, packed: bytes) -> bytes:
    return FORMAT + crc32(packed, crc32(name)).to_bytes(4)


def _decode(name: bytes, data: bytes, decoder: msgpack.Decoder[T]) -> T | None:
    packed = data[5:]
    if data[:5] != _header(name, packed):
        return None
    try:
        return decoder.decode(packed)
    except (DecodeError, UnicodeDecodeError, RecursionError):
        return None
