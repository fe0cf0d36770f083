"""The strict fingerprint's rule: a value counts by its class and the fields that were given.

It differs from the basic rule only for models, named tuples, protobuf messages and enums.
Digests of this data are stored too, so whatever has a form here must keep that form.
"""

import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from functools import lru_cache
from typing import Any

import msgspec
from google.protobuf import message

from semel import _json
from semel._values import basic_rule
from semel._values.annotations import UNANNOTATED, Annotation
from semel._values.basic_rule import AS_THEY_ARE
from semel.fingerprint import canonical_value

_CLASS = "__class__"
_SCALARS = AS_THEY_ARE | {float}


class _Shape(enum.Enum):
    LEAF = enum.auto()
    ENUM = enum.auto()
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()
    SET = enum.auto()
    CLASS = enum.auto()


@lru_cache(maxsize=1024)
def _shape(kind: Any) -> _Shape:
    named_tuple = issubclass(kind, tuple) and isinstance(getattr(kind, "_fields", None), tuple)
    if issubclass(kind, enum.Enum):
        return _Shape.ENUM
    if named_tuple or issubclass(kind, message.Message) or basic_rule.is_model(kind):
        return _Shape.CLASS
    if issubclass(kind, Mapping):
        return _Shape.MAPPING
    if issubclass(kind, list | tuple | deque):
        return _Shape.SEQUENCE
    return _Shape.SET if issubclass(kind, Set) else _Shape.LEAF


def differs(value: Any) -> bool:
    """Whether the value holds anything that the two rules may treat differently."""
    kind: type = type(value)
    if kind is dict:
        return _any_differs(value.values()) or _any_differs(value)
    shape = _Shape.SEQUENCE if kind is list else _shape(kind)
    if shape is _Shape.MAPPING:
        return _any_differs(value) or _any_differs(basic_rule.members(value).values())
    if shape is _Shape.SEQUENCE or shape is _Shape.SET:
        return _any_differs(value)
    return shape is not _Shape.LEAF


def _any_differs(items: Iterable[Any]) -> bool:
    for item in items:  # noqa: SIM110 - every call passes here, and a generator is slower.
        if type(item) not in _SCALARS and differs(item):
            return True
    return False


def plain(value: Any, annotation: Annotation) -> Any:
    """Returns the value as JSON data. It takes whatever `basic_rule.plain` takes."""
    kind: type = type(value)
    if kind in AS_THEY_ARE:
        return value
    shape = _shape(kind)
    if shape is _Shape.LEAF:
        return basic_rule.plain(value)
    if shape is _Shape.ENUM:  # Elsewhere a member and its value stay the same, as they are in JSON.
        name = annotation.name_for(kind) if annotation.has_several_enums else None
        return _named(basic_rule.plain(value), name)
    if shape is _Shape.CLASS:
        return _named(_converter(kind)(value), annotation.name_for(kind))
    if shape is _Shape.MAPPING:
        return _mapping(value, annotation)
    items = [plain(item, annotation.part(position)) for position, item in enumerate(value)]
    return sorted(items, key=canonical_value) if shape is _Shape.SET else items


def _named(data: Any, name: str | None) -> Any:
    """Adds a class name beside the data's parts, so that a path in `ignore=` still finds them."""
    if name is None:
        return data
    if type(data) is list:
        return [*data, {_CLASS: name}]
    if type(data) is dict and _CLASS not in data:
        return data | {_CLASS: name}
    return {_CLASS: name, "__value__": data}


def _mapping(value: Mapping[Any, Any], annotation: Annotation) -> Any:
    members = basic_rule.members(value)
    data = {name: plain(item, annotation.part(name)) for name, item in members.items()}
    if not _any_differs(value):
        return data
    keys = [plain(key, UNANNOTATED) for key in dict.fromkeys(value)]
    if keys == [basic_rule.plain(key) for key in dict.fromkeys(value)]:
        return data
    return sorted(map(list, zip(keys, data.values(), strict=True)), key=canonical_value)


@lru_cache(maxsize=1024)
def _converter(kind: Any) -> Callable[[Any], Any]:
    if issubclass(kind, message.Message):
        return basic_rule.plain
    if issubclass(kind, tuple):
        parts = [Annotation.of_field(kind, name) for name in kind._fields]
        return lambda items: [plain(item, part) for item, part in zip(items, parts, strict=True)]
    if not hasattr(kind, "__pydantic_root_model__"):
        return _record_converter(kind)
    if kind.__pydantic_root_model__:
        root = Annotation.of_field(kind, "root")
        return lambda model: plain(model.root, root)
    return _pydantic_converter(kind)


def _record_converter(kind: Any) -> Callable[[Any], dict[str, Any]]:
    """Returns the converter for a dataclass, an attrs class or a Struct.

    Such a class does not know which fields were given. So all count, except None, which lets
    the class gain an optional field. Any second value that was left out, such as an empty list or
    the default, could pass for None after a deploy.
    """
    defaults = _declared_defaults(kind)
    fields = [
        (name, Annotation.of_field(kind, name), defaults.get(name) is msgspec.UNSET)
        for name in _json.field_names(kind) or ()
    ]
    config = getattr(kind, "__struct_config__", None)
    tag = {config.tag_field: config.tag} if config and config.tag_field else {}

    def convert(record: Any) -> dict[str, Any]:
        data = {}
        for name, annotation, knows_unset in fields:
            value = getattr(record, name)
            if value is not msgspec.UNSET and (value is not None or knows_unset):
                data[name] = plain(value, annotation)
        return data | tag

    return convert


def _declared_defaults(kind: Any) -> dict[str, Any]:
    if issubclass(kind, msgspec.Struct):
        last = zip(
            reversed(kind.__struct_fields__), reversed(kind.__struct_defaults__), strict=False
        )
        return dict(last)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else kind.__attrs_attrs__
    return {field.name: field.default for field in fields}


def _pydantic_converter(kind: Any) -> Callable[[Any], dict[str, Any]]:
    fields = dict(kind.model_fields)
    annotations = {name: Annotation.of_field(kind, name) for name in fields}

    def convert(model: Any) -> dict[str, Any]:
        # An ORM, such as SQLModel's, loads a row's fields without marking them as set.
        given = fields if "_sa_instance_state" in vars(model) else model.model_fields_set
        data = {}
        for name, annotation in annotations.items():
            value = getattr(model, name)
            if name in given or _changed_in_place(model, value, fields[name], annotation):
                data[name] = plain(value, annotation)
        for name, value in (model.__pydantic_extra__ or {}).items():
            # An alias frees its field's name for an extra, which must not hide the field.
            data[f"**{name}" if name in annotations else name] = plain(value, UNANNOTATED)
        return data

    return convert


def _changed_in_place(model: Any, value: Any, field: Any, annotation: Annotation) -> bool:
    """Whether a field that was never set holds something other than what its default gave."""
    default, factory = field.default, field.default_factory
    if field.is_required():
        return True
    if factory is None and value is default:
        return False
    if not _can_change(value):
        validated = field.validate_default or model.model_config.get("validate_default")
        if factory is not None or validated:  # It may differ each time, as the time does.
            return False
    try:
        if factory is not None:
            takes_data = getattr(field, "default_factory_takes_validated_data", False)
            default = factory(dict(vars(model))) if takes_data else factory()
        data = plain(value, annotation)
        if default is value:  # The factory hands out one object, which shows every change.
            return bool(data)
        return canonical_value(data) != canonical_value(plain(default, annotation))
    except Exception:
        return True


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(map(_can_change, value))
    kind: type = type(value)
    return kind is bytearray or _shape(kind) not in (_Shape.LEAF, _Shape.ENUM)
