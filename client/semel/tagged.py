"""JSON that carries its own types, for values that an annotation such as `dict` cannot rebuild.

Each value that is not a JSON scalar becomes `[tag, content]`. Only the types here are known.
"""

import base64
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_ATOMS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: (repr, float),
    int: (hex, lambda text: int(text, 16)),
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda parts: timedelta(*parts),
    ),
}
_READERS = {kind.__name__: read for kind, (_, read) in _ATOMS.items()}


def encode(value: object) -> bytes:
    return msgspec.json.encode(_tag(value))


def decode(body: bytes) -> Any:
    return _untag(msgspec.json.decode(body))


def _tag(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (str, bool) or (kind is int and abs(value) < 2**53):
        return value
    if kind is dict:
        return ["dict", [[_tag(key), _tag(item)] for key, item in value.items()]]
    if kind in _COLLECTIONS.values():
        return [kind.__name__, [_tag(item) for item in value]]
    if kind in _ATOMS:
        return [kind.__name__, _ATOMS[kind][0](value)]
    raise TypeError(f"{kind.__qualname__} has no tag")


def _untag(node: Any) -> Any:
    if not isinstance(node, list):
        return node
    tag, content = node
    if tag == "dict":
        return {_untag(key): _untag(item) for key, item in content}
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](_untag(item) for item in content)
    return _READERS[tag](content)
