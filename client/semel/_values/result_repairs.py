"""Finds and applies repairs, which restore the types that a round trip through JSON loses.

A repair is `[tagged value]`, which replaces a part, or an object of repairs to its own parts, by
name, key or position. It restores types and never data: what a model leaves out of its JSON, or
masks there, is not stored here either.
"""

import marshal
import types
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

import msgspec

from semel import _json
from semel._values import tagged_json

_SCALARS = frozenset({str, int, float, bool, types.NoneType})
_MODEL_STATE = ("__pydantic_extra__", "__pydantic_private__")
_UNSET = "-"  # In a pydantic model's repair, the member that lists the fields that were not set.


def find(rebuilt: Any, value: Any) -> Any:
    """Returns the repair that `rebuilt` needs, or None. Raises if no repair makes it `value`."""
    # `==` would take 1 for 1.0 and True. marshal's second format spells out each part's type.
    if _json.is_plain(value):
        with suppress(ValueError):
            if marshal.dumps(rebuilt, 2) == marshal.dumps(value, 2):
                return None
    return _find(rebuilt, value)


def _find(rebuilt: Any, value: Any) -> Any:
    kind = type(value)
    if type(rebuilt) is kind:
        new = None if kind in _SCALARS else _parts(value)
        if new is None:
            if _same(rebuilt, value):
                return None
        elif (old := _parts(rebuilt) or {}).keys() == new.keys() and (
            kind is not dict or _same_keys(old, new)
        ):
            return _find_in_parts(old, new) | _unset(rebuilt, value) or None
    equal = rebuilt == value
    if equal or _json.encode(rebuilt) == _json.encode(value):
        with suppress(TypeError):
            return [tagged_json.tag(value)]
    # Named tuples of different classes are equal.
    if not equal or (type(rebuilt) is not kind and hasattr(rebuilt, "_fields")):
        raise ValueError("the value is not what its JSON gives back")
    return None  # Such as a defaultdict, which comes back as a dict.


def apply(rebuilt: Any, repair: Any) -> Any:
    """Returns `rebuilt` with a repair applied.

    Parts that the class has lost since the value was stored are passed over.
    """
    if isinstance(repair, list):
        return tagged_json.untag(repair[0])
    mended = {
        key: apply(part, repair[name])
        for position, (key, part) in enumerate((_parts(rebuilt) or {}).items())
        if (name := _name(key, position)) in repair
    }
    if isinstance(rebuilt, dict):
        rebuilt.update(mended)
    elif isinstance(rebuilt, list | tuple):
        items = [mended.get(position, item) for position, item in enumerate(rebuilt)]
        return getattr(rebuilt, "_make", type(rebuilt))(items)
    else:
        struct = isinstance(rebuilt, msgspec.Struct)
        for key, part in mended.items():
            (msgspec.structs.force_setattr if struct else object.__setattr__)(rebuilt, key, part)
        getattr(rebuilt, "__pydantic_fields_set__", set()).difference_update(repair.get(_UNSET, ()))
    return rebuilt


def _find_in_parts(old: dict[Any, Any], new: dict[Any, Any]) -> dict[str, Any]:
    found = {}
    for position, (key, part) in enumerate(old.items()):
        wanted = new[key]
        kind = type(part)
        exact = kind in _SCALARS and kind is type(wanted) and part == wanted
        if not exact and (repair := _find(part, wanted)):
            found[_name(key, position)] = repair
    return found


def _name(key: Any, position: int) -> str:
    return key if type(key) is str else str(position)


def _parts(value: Any) -> dict[Any, Any] | None:
    """A container's items or an object's fields, by key, or None for any other value.

    A class is compared field by field, since it may have no `==`, or leave fields out of it.
    """
    if isinstance(value, dict):
        return value
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    kind: type = type(value)
    names = _json.field_names(kind)
    if names is None:
        return None
    if not hasattr(kind, "__pydantic_private__"):
        return {name: getattr(value, name) for name in names}
    # Not its fields alone: a model that holds an ORM's state has more than JSON gives back.
    held = {
        name: part
        for name, part in vars(value).items()
        if name in names or not isinstance(getattr(kind, name, None), cached_property)
    }
    return held | {name: state for name in _MODEL_STATE if (state := getattr(value, name))}


def _unset(rebuilt: Any, value: Any) -> dict[str, list[str]]:
    given = getattr(value, "__pydantic_fields_set__", None)
    names = given is not None and rebuilt.__pydantic_fields_set__ - given
    return {_UNSET: sorted(names)} if names else {}


def _same(one: Any, other: Any) -> bool:
    kind = type(one)
    if kind is datetime:  # `==` ignores the zone, and fails in the hour that repeats.
        return tagged_json.write_datetime(one) == tagged_json.write_datetime(other)
    if kind is Decimal:
        return str(one) == str(other)
    if kind is set or kind is frozenset:
        return {*map(_exactly, one)} == {*map(_exactly, other)}
    return bool(one == other)


def _same_keys(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    kinds = [*map(type, old)]
    return kinds == [*map(type, new)] and (datetime not in kinds or all(map(_same, old, new)))


def _exactly(item: Any) -> tuple[type, Any]:
    return type(item), tagged_json.write_datetime(item) if type(item) is datetime else item
