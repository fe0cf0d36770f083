"""Encodes and decodes JSON: msgspec's types, and pydantic models without importing pydantic."""

import dataclasses
import math
from functools import lru_cache, partial
from typing import Any

import msgspec

_SCALARS = frozenset({str, int, bool, type(None)})


def _encode_other(by_alias: bool, value: Any) -> Any:
    if hasattr(value, "model_dump_json"):
        return msgspec.Raw(value.model_dump_json(by_alias=by_alias, round_trip=True))
    raise TypeError(f"{type(value).__qualname__} cannot be stored as JSON")


def _decode_other(kind: Any, value: Any) -> Any:
    if hasattr(kind, "model_validate_json"):
        return kind.model_validate_json(msgspec.json.encode(value))
    if kind is object:
        return value
    raise TypeError(f"{kind!r} cannot be rebuilt from JSON")


encode = msgspec.json.Encoder(enc_hook=partial(_encode_other, True)).encode
# A model that has only serialization aliases reads its fields by name.
encode_by_name = msgspec.json.Encoder(enc_hook=partial(_encode_other, False)).encode


def is_plain(value: Any) -> bool:
    """Whether a value is made of exactly the types that parsing JSON gives, and no subclass."""
    kind: type = type(value)
    if kind is dict:
        for name in value:
            if type(name) is not str:
                return False
        value = value.values()
    elif kind is not list:
        return math.isfinite(value) if kind is float else kind in _SCALARS
    for item in value:  # noqa: SIM110 - a generator is slower, and large payloads pass here.
        if type(item) not in _SCALARS and not is_plain(item):
            return False
    return True


def decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=_decode_other)


def decode(data: bytes, kind: Any) -> Any:
    return msgspec.json.decode(data, type=kind, dec_hook=_decode_other)


@lru_cache(maxsize=1024)
def field_names(kind: Any) -> tuple[str, ...] | None:
    """The fields of a dataclass, a Struct, an attrs class or a pydantic model."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return tuple(kind.model_fields) if hasattr(kind, "__pydantic_root_model__") else None
