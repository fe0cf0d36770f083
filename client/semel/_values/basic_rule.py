"""The basic fingerprint's rule: which JSON data stands for a value, and for a call.

Records, receipts and journals hold digests of this data, and so do clients that know no other
rule. It is a stored format: whatever has a form here must keep that form for ever.
"""

import enum
import hashlib
import ipaddress
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from inspect import Parameter
from operator import methodcaller
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec
from google.protobuf import json_format, message

from semel import _json
from semel.fingerprint import canonical_value

AS_THEY_ARE = frozenset({str, int, bool, type(None)})
_ONLY_TEXT = frozenset({str})
_NO_DEFAULT = object()
_AS_TEXT = (
    UUID,
    PurePath,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
)


class Default:
    """A parameter's default. An argument that equals it is left out of the call's data."""

    def __init__(self, parameter: Parameter) -> None:
        self.value: Any = _NO_DEFAULT
        self._data: Any = _NO_DEFAULT
        if parameter.kind is Parameter.VAR_POSITIONAL:
            self.value = ()
        elif parameter.default is not Parameter.empty:
            self.value = parameter.default
        self.required = self.value is _NO_DEFAULT
        with suppress(TypeError, ValueError):
            self._data = plain(self.value)

    def equals(self, data: Any) -> bool:
        return data == self._data and (type(data) is bool) == (type(self._data) is bool)


def plain(value: Any) -> Any:
    """Returns the value as JSON data. Raises TypeError or ValueError if it has no such form."""
    kind: type = type(value)
    return value if kind in AS_THEY_ARE else _converter(kind)(value)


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
    """Returns a function that gives an object's named fields as JSON data.

    None is left out, so that a class can gain an optional field while retries are under way.
    """
    return lambda value: {
        name: field if type(field) in AS_THEY_ARE else plain(field)
        for name in names
        if (field := getattr(value, name)) is not None and field is not msgspec.UNSET
    }


def members(value: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns a mapping's values, as they are, by their names in JSON."""
    if type(value) is dict and _ONLY_TEXT.issuperset(map(type, value)):
        return value
    # A multi-value mapping, such as a web form, shows only one value of each name in items().
    read = value.__getitem__
    for name in ("getlist", "getall", "get_list"):
        if hasattr(type(value), name):
            read = getattr(value, name)
    named = {}
    for key in value:
        name = plain(key)
        if type(name) is not str:
            name = canonical_value(name).decode()
        named[name] = read(key)
    if len(named) != len(set(value)):
        raise ValueError("two keys of a mapping have the same JSON spelling")
    return named


def _mapping(value: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        name: item if type(item) in AS_THEY_ARE else plain(item)
        for name, item in members(value).items()
    }


def _sequence(items: Sequence[Any]) -> list[Any]:
    return [item if type(item) in AS_THEY_ARE else plain(item) for item in items]


def is_model(kind: type) -> bool:
    """Whether instances count by their fields. A class that is also, say, a str does not."""
    by_base = any(issubclass(kind, bases) for bases, _ in _BY_BASE)
    return not by_base and _json.field_names(kind) is not None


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
    ((list, tuple, deque), _sequence),
    (Set, lambda items: sorted((plain(item) for item in items), key=canonical_value)),
    ((bytes, bytearray, memoryview), lambda data: {"sha256": hashlib.sha256(data).hexdigest()}),
    (datetime, _instant),
    ((date, time), methodcaller("isoformat")),
    (timedelta, lambda span: Decimal(f"{span // timedelta(microseconds=1)}e-6")),
    (_AS_TEXT, str),
    (message.Message, lambda m: json_format.MessageToDict(m, preserving_proto_field_name=True)),
]
