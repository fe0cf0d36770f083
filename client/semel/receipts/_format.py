"""Encodes and decodes a receipt's row. This is a stored format."""

from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from semel._transport import wire
from semel._values.fingerprints import Fingerprints
from semel.errors import ReceiptError
from semel.model import Result
from semel.v1 import idempotency_pb2 as pb

VERSION = 1
OPEN = 2
"""The version of a receipt that has no result yet. Earlier clients refuse it, and do not run."""

# The strict fingerprint rides in the result as a field that semel.v1.Result does not have. So the
# table needs no column for it, and a reader that does not know it skips it.
_STRICT_FIELD = 1000
_STRICT_TAG = b"\xc2\x3e"


def encode(result: Result, strict: str) -> bytes:
    data: bytes = wire.result_message(result).SerializeToString()
    if not strict:
        return data
    # A fingerprint has under 128 bytes, so its length takes one.
    return data + _STRICT_TAG + bytes([len(strict)]) + strict.encode()


def decode(basic: str, version: int, data: Any) -> tuple[Fingerprints, Result | None]:
    if version not in (VERSION, OPEN):
        raise ReceiptError(f"the receipt has version {version}, which needs a newer client")
    message = pb.Result.FromString(bytes(data))
    unknown: Any = UnknownFieldSet(message)
    extra = {field.field_number: field.data for field in unknown}
    fingerprints = Fingerprints(basic, extra.get(_STRICT_FIELD, b"").decode())
    return fingerprints, None if version == OPEN else wire.read_result(message)
