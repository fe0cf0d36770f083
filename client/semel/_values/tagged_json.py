"""JSON that carries its own types, for values that an annotation such as `dict` cannot rebuild.

Each value that is not a JSON scalar becomes `[tag, content]`. Only the types here are known,
and enums that the process has already loaded.
"""

import base64
import enum
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec


def write_datetime(value: datetime) -> str:
    zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
    return f"{value.isoformat()}[{zone}]" if zone else value.isoformat()


def _read_datetime(text: str) -> datetime:
    """The instant is kept even where the zone is unknown, or its rules have changed."""
    stamp, _, zone = text.removesuffix("]").partition("[")
    value = datetime.fromisoformat(stamp)
    if zone:
        with suppress(ZoneInfoNotFoundError):
            for fold in (0, 1):
                local = value.replace(tzinfo=ZoneInfo(zone), fold=fold)
                if local.utcoffset() == value.utcoffset():
                    return local
    return value


def _read_enum(module: str, path: str, node: Any, equals_value: bool) -> Any:
    kind: Any = sys.modules.get(module)
    for name in path.split("."):
        kind = getattr(kind, "__dict__", {}).get(name)
    if isinstance(kind, enum.EnumType):
        with suppress(ValueError):
            return kind(untag(node))
    if equals_value:  # A str or int enum that has moved, or is local to a function.
        return untag(node)
    raise TypeError(f"{module}.{path} is not a loaded enum with that value")


_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_ATOMS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: (repr, float),
    int: (hex, lambda text: int(text, 16)),
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    datetime: (write_datetime, _read_datetime),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: timedelta(*parts),
    ),
}
_READERS = {kind.__name__: read for kind, (_, read) in _ATOMS.items()}


def encode(value: object) -> bytes:
    return msgspec.json.encode(tag(value))


def decode(body: bytes) -> Any:
    return untag(msgspec.json.decode(body))


def tag(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (str, bool) or (kind is int and abs(value) < 2**53):
        return value
    if kind is dict:
        return ["dict", [[tag(key), tag(item)] for key, item in value.items()]]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, [tag(item) for item in value]]
    if kind in _ATOMS:
        return [kind.__name__, _ATOMS[kind][0](value)]
    if isinstance(value, enum.Enum):
        content: list[Any] = [
            kind.__module__,
            kind.__qualname__,
            tag(value.value),
            value == value.value,
        ]
        if _read_enum(*content) == value:
            return ["enum", content]
    raise TypeError(f"{kind.__qualname__} has no tag")


def untag(node: Any) -> Any:
    if not isinstance(node, list):
        return node
    name, content = node
    if name == "dict":
        return {untag(key): untag(item) for key, item in content}
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](untag(item) for item in content)
    if name == "enum":
        return _read_enum(*content)
    return _READERS[name](content)
