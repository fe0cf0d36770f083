"""Return values and final exceptions as Results, and back.

A body is plain JSON, rebuilt from the function's return annotation. Any other format is named,
with its version, in the header `semel-format`. Nothing stored is ever imported or executed.
"""

import dataclasses
import logging
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec

from semel import serial, tagged
from semel.errors import ResultOmittedError, StoredError
from semel.model import Result

log = logging.getLogger("semel")

_FORMAT = "semel-format"
_TAGGED = "tagged/1"
_ERROR = "error/1"
# Names the member of a union that the value belongs to.
_MEMBER = "semel-type"
_SCALARS = (str, int, float, bool, types.NoneType)
_NULL = Result(body=b"null")
_ERROR_MESSAGE_CHARACTERS = 10_000
_ERROR_ATTRIBUTE_BYTES = 64 << 10


class Codec:
    """Stores a function's values only in a form that is seen to give them back."""

    def __init__(self, operation: str, annotation: Any) -> None:
        self._operation = operation
        self._decoders: list[tuple[str, Callable[[bytes], Any]]] = []
        members = _members(annotation)
        self._admits_none = any(member in (types.NoneType, Any, object) for member in members)
        self.returns_none = members == [types.NoneType]
        names = [getattr(member, "__name__", "") for member in members]
        for member, name in zip(members, names, strict=True):
            if member is not types.NoneType:
                with suppress(TypeError, NameError):
                    # `list[Charge]` and `list[Refund]` are both called "list".
                    distinct = name if names.count(name) == 1 else repr(member)
                    self._decoders.append((distinct, serial.decoder(member).decode))

    def encode(self, value: object) -> Result:
        """Never raises: the work has run, and must be recorded as finished whatever it returned."""
        if value is None:
            return _NULL
        equal = None
        for encode in (serial.encode, serial.encode_by_name):
            for name, _ in self._decoders:
                try:
                    body = encode(value)
                    rebuilt = self._decode_json(body, name)
                    if not _equal(rebuilt, value):
                        continue
                except Exception:
                    continue
                headers = ((_MEMBER, name),) if len(self._decoders) > 1 else ()
                equal = Result(0, headers, body)
                if type(rebuilt) is type(value):
                    return equal
        with suppress(Exception):
            return Result(0, ((_FORMAT, _TAGGED),), tagged.encode(value))
        if equal is not None:
            return equal
        log.warning(
            "%s returned a %s that its return annotation does not rebuild, so retries will get "
            "ResultOmittedError",
            self._operation,
            type(value).__qualname__,
        )
        return Result(omitted=True)

    def decode(self, result: Result) -> Any:
        """Returns the first call's value, or raises its final error."""
        if result.omitted:
            ending = "failed" if result.failed else "finished"
            raise ResultOmittedError(f"{self._operation} has {ending}, but its result is not kept")
        headers = dict(result.headers)
        form = headers.get(_FORMAT)
        if result.failed:
            raise _stored_error(result, form)
        try:
            if form == _TAGGED:
                return tagged.decode(result.body)
            if form is not None:
                raise ValueError(f"this client does not know the format {form!r}")
            if result.body == b"null" or (not result.body and self._admits_none):
                return None
            return self._decode_json(result.body, headers.get(_MEMBER))
        except Exception as error:
            raise ResultOmittedError(
                f"{self._operation} has finished, but its result does not fit the return "
                f"annotation: {error}"
            ) from error

    def _decode_json(self, body: bytes, member: str | None) -> Any:
        failure: Exception = TypeError("it names no type that can be rebuilt")
        for name, decode in self._decoders:
            if member is None or name == member:
                try:
                    return decode(body)
                except msgspec.ValidationError as error:
                    failure = error
        raise failure


def _members(annotation: Any) -> list[Any]:
    annotation = getattr(annotation, "__value__", annotation)  # A `type` statement's alias.
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        return _members(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return [member for part in typing.get_args(annotation) for member in _members(part)]
    return [types.NoneType if annotation is None else annotation]


def _equal(one: Any, other: Any) -> bool:
    """Field by field, since a class may have no `==`, or leave fields out of it."""
    if type(one) in _SCALARS or type(one) is not type(other):
        return bool(one == other)
    if isinstance(one, datetime):  # `==` never holds in the hour that repeats.
        return one.isoformat() == datetime.isoformat(other)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if dataclasses.is_dataclass(one):
        names = [field.name for field in dataclasses.fields(one)]
    elif isinstance(one, msgspec.Struct):
        names = list(one.__struct_fields__)
    elif hasattr(one, "__pydantic_private__"):
        names = ["__dict__", "__pydantic_private__", "__pydantic_extra__"]
    else:
        return bool(one == other)
    return all(_equal(getattr(one, name), getattr(other, name)) for name in names)


def from_exception(error: BaseException) -> Result:
    """Keeps the class's name, the message, and the public attributes that are JSON."""
    data = {}
    for name, value in vars(error).items():
        if not name.startswith("_"):
            with suppress(Exception):
                if len(encoded := serial.encode(value)) <= _ERROR_ATTRIBUTE_BYTES:
                    data[name] = msgspec.Raw(encoded)
    message = ""
    with suppress(Exception):
        message = str(error)[:_ERROR_MESSAGE_CHARACTERS].encode(errors="replace").decode()
    body = serial.encode({"type": type(error).__name__, "message": message, "data": data})
    return Result(0, ((_FORMAT, _ERROR),), body, failed=True)


def _stored_error(result: Result, form: str | None) -> StoredError:
    if form != _ERROR:  # An operator or a client in another language stored it.
        return StoredError("Error", result.body.decode(errors="replace"), {"code": result.code})
    stored = msgspec.json.decode(result.body)
    return StoredError(stored["type"], stored["message"], stored["data"])
