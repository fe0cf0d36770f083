"""Fingerprints of Python values: the same in every process, and never from a repr."""

import enum
import hashlib
import ipaddress
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from operator import methodcaller
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec
from google.protobuf import json_format, message

from semel import _json
from semel.errors import InvalidArgumentError
from semel.fingerprint import FingerprintError, canonical_value, value_fingerprint

_AS_THEY_ARE = frozenset({str, int, bool, type(None)})
_AS_TEXT = (
    UUID,
    PurePath,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
)


def fingerprint_value(name: str, value: object, ignore_fields: Sequence[str] = ()) -> str:
    return fingerprint_plain(name, named_plain(name, value), ignore_fields)


def fingerprint_plain(name: str, data: object, ignore_fields: Sequence[str] = ()) -> str:
    try:
        return value_fingerprint(data, ignore_fields)
    except FingerprintError as error:
        subject = "it" if error.field == "json_payload" else error.field
        raise InvalidArgumentError(
            f"{name} cannot be fingerprinted: {subject} {error.problem}"
        ) from None


def named_plain(name: str, value: object) -> Any:
    try:
        return plain(value)
    except RecursionError:
        problem = "it contains itself, or is nested too deeply"
    except (TypeError, ValueError) as error:
        problem = str(error)
    raise InvalidArgumentError(f"{name} cannot be fingerprinted: {problem}")


def plain(value: Any) -> Any:
    """Returns the value as JSON data. Raises TypeError or ValueError if it has no such form."""
    kind: type = type(value)
    return value if kind in _AS_THEY_ARE else _converter(kind)(value)


@lru_cache(maxsize=1024)
def _converter(kind: Any) -> Callable[[Any], Any]:
    for bases, convert in _BY_BASE:
        if issubclass(kind, bases):
            return convert
    if (names := _json.field_names(kind)) is not None:
        declared = _fields(names)
        if issubclass(kind, msgspec.Struct) and (config := kind.__struct_config__).tag_field:
            return lambda struct: declared(struct) | {config.tag_field: config.tag}
        # A pydantic dump would mask secrets, drop excluded fields and list sets in hash order.
        if not hasattr(kind, "__pydantic_root_model__"):
            return declared
        if kind.__pydantic_root_model__:
            return lambda model: plain(model.root)
        return lambda model: declared(model) | _mapping(model.__pydantic_extra__ or {})
    if hasattr(kind, "get_secret_value"):
        return lambda secret: plain(secret.get_secret_value())
    if hasattr(kind, "unicode_string"):  # pydantic's URLs
        return methodcaller("unicode_string")
    raise TypeError(f"{kind.__qualname__} is not data. Leave it out with ignore=, or give payload=")


def _fields(names: Sequence[str]) -> Callable[[Any], dict[str, Any]]:
    """None is left out, so that a class can gain an optional field while retries are under way."""
    return lambda value: {
        name: plain(field) for name in names if (field := getattr(value, name)) is not None
    }


def _mapping(value: Mapping[Any, Any]) -> Any:
    # A multi-value mapping, such as a web form, shows only one value of each name in items().
    read = value.__getitem__
    if type(value) is not dict:
        for name in ("getlist", "getall", "get_list"):
            if hasattr(type(value), name):
                read = getattr(value, name)
    converted = {}
    for key in value:
        name = plain(key)
        if type(name) is not str:
            name = canonical_value(name).decode()
        converted[name] = plain(read(key))
    if len(converted) != len(set(value)):
        raise ValueError("two keys of a mapping have the same JSON spelling")
    return converted


def _number(value: float | Decimal) -> Any:
    if not (value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)):
        raise ValueError("NaN and infinity have no JSON form")
    return Decimal(value) if isinstance(value, Decimal) else float(value)


def _instant(value: datetime) -> str:
    return (value if value.utcoffset() is None else value.astimezone(UTC)).isoformat()


_BY_BASE: list[tuple[Any, Callable[[Any], Any]]] = [
    (enum.Enum, lambda member: plain(member.value)),
    (str, lambda text: "".join(text)),
    (int, int),
    ((float, Decimal), _number),
    (Mapping, _mapping),
    ((list, tuple, deque), lambda items: [plain(item) for item in items]),
    (Set, lambda items: sorted((plain(item) for item in items), key=canonical_value)),
    ((bytes, bytearray, memoryview), lambda data: {"sha256": hashlib.sha256(data).hexdigest()}),
    (datetime, _instant),
    ((date, time), methodcaller("isoformat")),
    (timedelta, lambda span: Decimal(f"{span // timedelta(microseconds=1)}e-6")),
    (_AS_TEXT, str),
    (message.Message, lambda m: json_format.MessageToDict(m, preserving_proto_field_name=True)),
]
