"""A gRPC request's fingerprints. They are stored formats (client-formats.md)."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from semel._middleware.grpc.replies import Metadata, parse, to_text
from semel._middleware.refusals import Problem, Refusal
from semel._values.fingerprints import Fingerprints
from semel.fingerprint import FingerprintError, value_fingerprint

_UNCHANGED = frozenset({str, int, bool})


def fingerprints(
    method: str,
    request: object,
    key: str,
    metadata: Metadata,
    compared_headers: Collection[str],
    ignore_fields: Sequence[str],
    types: DescriptorPool | None = None,
) -> Fingerprints:
    try:
        value = _plain(request, types)
        # Beside another key, request_id may say what to act on, so then it is compared.
        if isinstance(value, dict) and value.get("request_id") == key:
            del value["request_id"]
        payload = value_fingerprint(value, ignore_fields)
    except (FingerprintError, RecursionError):
        raise Refusal(Problem.BODY_UNREADABLE, "It is nested more than 100 levels.") from None
    basic = "grpc-" + value_fingerprint([method, payload])
    if not compared_headers:
        return Fingerprints(basic)
    headers: dict[str, list[str]] = {}
    for name, item in metadata:
        if name in compared_headers:
            headers.setdefault(name, []).append(to_text(name, item))
    return Fingerprints(basic, "grpc2-" + value_fingerprint([method, payload, headers]))


def _plain(value: Any, types: DescriptorPool | None = None) -> object:
    """Turn a message into JSON values. Its bytes will not do: map entries come in any order."""
    if isinstance(value, Message):
        return _fields(value, types)
    if isinstance(value, (str, int)):
        return value
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(value)
    if hasattr(value, "items"):
        return {str(name): _plain(item, types) for name, item in value.items()}
    if isinstance(value, Iterable):
        return [_plain(item, types) for item in value]
    raise TypeError(f"a request must be a protobuf message or bytes, not {type(value).__name__}")


def _fields(message: Any, types: DescriptorPool | None) -> dict[str, object]:
    fields = {}
    for descriptor, value in message.ListFields():
        name = descriptor.full_name if descriptor.is_extension else descriptor.name
        fields[name] = value if type(value) in _UNCHANGED else _plain(value, types)
    if message.DESCRIPTOR.full_name == "google.protobuf.Any":
        fields["value"] = _plain(parse(message.TypeName(), message.value, types), types)
    if unknown := UnknownFieldSet(message):
        fields["?"] = _unknown(unknown)
    return fields


def _unknown(fields: Any) -> list[object]:
    return [
        [
            each.field_number,
            each.wire_type,
            _plain(each.data) if isinstance(each.data, bytes | int) else _unknown(each.data),
        ]
        for each in fields
    ]
