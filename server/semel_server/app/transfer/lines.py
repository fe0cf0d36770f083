"""The lines of an export. This is a stored format, which docs/reference/storage.md describes."""

from zlib import crc32

from msgspec import Struct, json

from semel_server.core import codec
from semel_server.core.record import Record
from semel_server.stores.base import Mark

FORMAT = 1


class Source(Struct, frozen=True):
    """One of the stores that a namespace's export was read from. The fields are `First`'s."""

    identity: str
    marks: list[Mark]
    notes: dict[str, str]


class First(Struct, tag="semel-export", frozen=True, omit_defaults=True):
    """The first line of an export, which describes the store."""

    format: int
    # An estimate, for a progress bar.
    about: int
    # What makes a store that is filled from this export the same store. Absent before 0.3.
    identity: str = ""
    marks: list[Mark] = []
    notes: dict[str, str] = {}
    # An export of one namespace has these in place of the three above.
    namespace: str = ""
    sources: list[Source] = []
    retired: bool = False


class Line(Struct, tag="record", frozen=True, omit_defaults=True, kw_only=True, gc=False):
    """One row. Only `id` and `body` are stored: the other fields are there to be searched."""

    id: str
    status: str
    namespace: str = ""
    scope: str = ""
    key: str = ""
    fingerprint: str = ""
    body: bytes
    crc32: int


class Last(Struct, tag="end", frozen=True):
    """The last line of an export. Without it, a truncated file would pass for a whole one."""

    records: int


encode_lines = json.Encoder().encode_lines
decode_line = json.Decoder(First | Line | Last).decode


def line_of(record_id: bytes, body: bytes, record: Record | None) -> Line:
    """Make the export line for a row.

    `record` is the body as decoded without a key, so a sealed row shows nothing of itself.
    """
    checksum = crc32(body, crc32(record_id))
    if record is None:
        status = "sealed" if body.startswith(codec.SEALED) else "corrupt"
        return Line(id=record_id.hex(), status=status, body=body, crc32=checksum)
    return Line(
        id=record_id.hex(),
        status=record.status.name.lower(),
        namespace=record.namespace,
        scope=record.scope,
        key=record.key,
        fingerprint=record.fingerprint,
        body=body,
        crc32=checksum,
    )
