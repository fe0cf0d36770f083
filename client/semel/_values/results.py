"""Encodes return values and final exceptions as Results, and decodes them again.

A body is plain JSON, rebuilt from the function's return annotation. Any other format is named,
with its version, in the header `semel-format`. Nothing stored is ever imported or executed, unless
a user's own serialiser does so.
"""

import inspect
import logging
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from semel import _json
from semel._signatures import signature_of
from semel._values import result_repairs, tagged_json
from semel.errors import ResultOmittedError, StoredError
from semel.model import Result

log = logging.getLogger("semel")

FORMAT_HEADER = "semel-format"
_TAGGED = "tagged/1"
ERROR_FORMAT = "error/1"
_OWN_BYTES = "own-bytes/1"
_OWN_TEXT = "own-text/1"
_HANDED_OVER = "handed-over/1"
# Names the member of a union that the value belongs to.
_MEMBER = "semel-type"
REPAIRS_HEADER = "semel-repairs-1"
_NULL = Result(body=b"null")
_ERROR_MESSAGE_CHARACTERS = 10_000
_ERROR_ATTRIBUTE_BYTES = 64 << 10
# The `loads` of these modules runs code that the data names, or is unsafe on forged data.
_UNSAFE_LOADERS = frozenset({"pickle", "_pickle", "marshal", "dill", "cloudpickle", "jsonpickle"})

HANDED_OVER: Any = object()
"""The value of work that has finished, and has left it to other work to give the result."""

ErrorData = Sequence[str] | Callable[[Any], Mapping[str, Any]]
"""`error_data=`: the names of an exception's attributes, or a function of the exception."""


class Serialiser(Protocol):
    """`results=`: a user's own format. `loads` is given the bytes or text that `dumps` made."""

    def dumps(self, value: Any, /) -> bytes | str: ...
    def loads(self, data: Any, /) -> Any: ...


def names_its_format(result: Result) -> bool:
    """Whether a result has a `semel-format` header, so that its body need not be plain JSON."""
    return any(name == FORMAT_HEADER for name, _ in result.headers)


def fits_its_format(result: Result) -> bool:
    """Whether a result's body is in the format that it names.

    This checks only what it can without the function's annotation and serialiser.
    """
    form = dict(result.headers).get(FORMAT_HEADER)
    try:
        if result.failed:
            _stored_error(result, form)
        elif form == _TAGGED:
            tagged_json.decode(result.body)
        elif form == _OWN_TEXT:
            result.body.decode()
        else:
            return form in (None, _OWN_BYTES, _HANDED_OVER)
    except Exception:
        return False
    return True


def check_serialiser(serialiser: Serialiser | None) -> None:
    methods = (getattr(serialiser, name, None) for name in ("dumps", "loads"))
    if serialiser is not None and not all(map(_takes_one_argument, methods)):
        raise TypeError(
            "results= must be an object with dumps(value) and loads(data), neither async"
        )
    module = str(getattr(getattr(serialiser, "loads", None), "__module__", "")).partition(".")[0]
    if module in _UNSAFE_LOADERS:
        raise TypeError(
            f"with {module.lstrip('_')} as results=, whoever can write to Semel or its stores "
            "could run code in this process: annotate the return type and drop results=, or give "
            "a serialiser that checks a signature before it loads"
        )


def _takes_one_argument(function: Any) -> bool:
    """Whether a function is not async and can be called with one argument.

    Checked at start, since by the time that it is called the work has run.
    """
    try:
        signature_of(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # A builtin that does not give its signature.
        return True
    return not inspect.iscoroutinefunction(function)


class Codec:
    """Turns one function's values into Results and back, for the decorator and its receipts.

    Without a serialiser it stores a value only in a form that is seen to give the value back.
    """

    def __init__(
        self, operation: str, annotation: Any, serialiser: Serialiser | None = None
    ) -> None:
        check_serialiser(serialiser)
        self._operation = operation
        self._serialiser = serialiser
        self._decoders: list[tuple[str, Callable[[bytes], Any]]] = []
        members = _members(annotation)
        if serialiser is None and "pydantic" in sys.modules:
            _refuse_pydantic_1(operation, members)
        self._admits_none = any(member in (types.NoneType, Any, object) for member in members)
        self._admits_any = any(member in (Any, object) for member in members)
        self.returns_none = members == [types.NoneType]
        names = [getattr(member, "__name__", "") for member in members]
        for member, name in zip(members, names, strict=True):
            if member is not types.NoneType:
                with suppress(TypeError):
                    # `list[Charge]` and `list[Refund]` are both called "list".
                    distinct = name if names.count(name) == 1 else repr(member)
                    self._decoders.append((distinct, _json.decoder(member).decode))

    def encode(self, value: object) -> Result:
        """Returns the Result for a return value.

        It never raises: the work has run, and must be recorded as finished whatever it returned.
        """
        if value is HANDED_OVER:
            return Result(0, ((FORMAT_HEADER, _HANDED_OVER),))
        if self._serialiser is not None:
            return self._serialise(self._serialiser, value)
        if value is None:
            return _NULL
        equal = None
        for encode in (_json.encode, _json.encode_by_name):
            for name, decode in self._decoders:
                try:
                    if (body := encode(value)) == _NULL.body:  # That would replay as None.
                        continue
                    rebuilt = decode(body)
                    repair = result_repairs.find(rebuilt, value)
                    headers = [(_MEMBER, name)] if len(self._decoders) > 1 else []
                    if repair is not None:
                        headers.append((REPAIRS_HEADER, msgspec.json.encode(repair).decode()))
                except Exception:
                    continue
                equal = Result(0, tuple(headers), body)
                if type(rebuilt) is type(value) and not isinstance(repair, list):
                    return equal
        with suppress(Exception):
            return Result(0, ((FORMAT_HEADER, _TAGGED),), tagged_json.encode(value))
        if equal is not None:
            return equal
        log.warning(
            "%s returned a %s that its return annotation does not rebuild, so retries will get "
            "ResultOmittedError",
            self._operation,
            type(value).__qualname__,
        )
        return Result(omitted=True)

    def encode_found(self, value: object) -> Result:
        """`encode` for what a reconciler found, which may be a dict in place of the annotated type.

        Raises ResultOmittedError unless callers would get what the annotation says.
        """
        result = self.encode(None if self.returns_none else value)
        if self._serialiser is None and (result.omitted or names_its_format(result)):
            # The annotation did not give this very value back.
            try:
                plain = Result(body=_json.encode(value))
            except Exception:
                plain = Result(omitted=True)
            if result.omitted or not (self._admits_any or type(self.decode(plain)) is type(value)):
                result = plain
        self.decode(result)
        return result

    def _serialise(self, serialiser: Serialiser, value: object) -> Result:
        """Encodes a value with the user's serialiser.

        It never falls back on JSON, which would store in the clear what was to be encrypted.
        """
        try:
            data = serialiser.dumps(value)
            if isinstance(data, str):
                return Result(0, ((FORMAT_HEADER, _OWN_TEXT),), data.encode())
            return Result(0, ((FORMAT_HEADER, _OWN_BYTES),), bytes(memoryview(data)))
        except Exception as error:
            log.warning(
                "results= made no bytes or text of what %s returned (%s), so retries will get "
                "ResultOmittedError",
                self._operation,
                type(error).__qualname__,  # Its message may quote the value.
            )
            return Result(omitted=True)

    def _deserialise(self, body: bytes, form: str) -> Any:
        finished = f"{self._operation} has finished, but"
        if self._serialiser is None:
            raise ResultOmittedError(f"{finished} its result needs the results= that stored it")
        try:
            return self._serialiser.loads(body.decode() if form == _OWN_TEXT else body)
        except Exception as error:
            raise ResultOmittedError(
                f"{finished} results= cannot read its result: {type(error).__qualname__}"
            ) from error

    def decode(self, result: Result) -> Any:
        """Returns the first call's value, or raises its final error."""
        if result.omitted:
            if self.returns_none and not result.failed:
                return None
            ending = "failed" if result.failed else "finished"
            raise ResultOmittedError(f"{self._operation} has {ending}, but its result is not kept")
        headers = dict(result.headers)
        form = headers.get(FORMAT_HEADER)
        if result.failed:
            raise _stored_error(result, form)
        if form == _HANDED_OVER:
            return HANDED_OVER
        if form in (_OWN_BYTES, _OWN_TEXT):
            return self._deserialise(result.body, form)
        try:
            if form == _TAGGED:
                return tagged_json.decode(result.body)
            if form is not None:
                raise ValueError(f"this client does not know the format {form!r}")
            if result.body == b"null" or (not result.body and self._admits_none):
                return None
            value = self._decode_json(result.body, headers.get(_MEMBER))
            if REPAIRS_HEADER in headers:
                return result_repairs.apply(value, msgspec.json.decode(headers[REPAIRS_HEADER]))
            return value
        except Exception as error:
            raise ResultOmittedError(
                f"{self._operation} has finished, but its result does not fit the return "
                f"annotation: {error}"
            ) from error

    def _decode_json(self, body: bytes, member: str | None) -> Any:
        failure: Exception = TypeError("it names no type that can be rebuilt")
        fits = []
        for name, decode in self._decoders:
            if member is None or name == member:
                try:
                    fits.append(decode(body))
                except msgspec.ValidationError as error:
                    failure = error
        if not fits:
            raise failure
        # No member is named if an operator stored it, or the annotation was not yet a union.
        if len(fits) > 1 and any(fit != fits[0] for fit in fits[1:]):
            raise TypeError("it fits several members of the union")
        return fits[0]


def _refuse_pydantic_1(operation: str, members: list[Any]) -> None:
    """Raises TypeError if the return annotation has a pydantic 1 model.

    Such a model cannot be stored, so every retry would find the result gone.
    """
    unknown_to_msgspec: list[type] = []

    def note(kind: type) -> dict[str, Any]:
        unknown_to_msgspec.append(kind)
        return {}

    for member in members:
        with suppress(TypeError):
            msgspec.json.schema(member, schema_hook=note)
    for kind in unknown_to_msgspec:
        if hasattr(kind, "parse_obj") and not hasattr(kind, "model_validate_json"):
            raise TypeError(
                f"{operation} returns {kind.__name__}, a model of pydantic 1, which Semel cannot "
                "store: use pydantic 2, or give results= a serialiser"
            )


def _members(annotation: Any) -> list[Any]:
    annotation = getattr(annotation, "__value__", annotation)  # A `type` statement's alias.
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        return _members(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return [member for part in typing.get_args(annotation) for member in _members(part)]
    return [types.NoneType if annotation is None else annotation]


def check_error_data(error_data: ErrorData) -> None:
    if callable(error_data):
        usable = _takes_one_argument(error_data)
    else:
        usable = isinstance(error_data, Sequence) and all(type(n) is str for n in error_data)
    if not usable:
        raise TypeError(
            "error_data= must be the names of the exception's attributes to store, or a function "
            "of the exception that returns a dict"
        )


def _chosen(error: BaseException, error_data: ErrorData) -> Mapping[str, Any]:
    if callable(error_data):
        return error_data(error)
    names = [error_data] if isinstance(error_data, str) else error_data
    # The classes in final_on= need not all have the same attributes.
    return {name: getattr(error, name) for name in names if hasattr(error, name)}


def from_exception(
    error: BaseException, error_data: ErrorData = (), sealed: bool = False
) -> Result:
    """Encodes a final exception: its class's name, its message and what `error_data` chooses.

    It never raises.

    A `sealed` function's message is left out: it may quote what the serialiser would encrypt, and
    a serialiser takes only the function's own type.
    """
    data = {}
    name_of_type = type(error).__name__
    try:
        chosen = dict(_chosen(error, error_data))
    except Exception as failure:
        chosen = {}
        log.warning("error_data= raised %s for a %s", type(failure).__name__, name_of_type)
    for name, value in chosen.items():
        with suppress(Exception):
            if name.encode() and len(encoded := _json.encode(value)) <= _ERROR_ATTRIBUTE_BYTES:
                data[str.__str__(name)] = msgspec.Raw(encoded)
        if name not in data:
            log.warning("%r of a %s is not JSON of 64 KiB or less: not stored", name, name_of_type)
    message = ""
    if not sealed:
        with suppress(Exception):
            message = str(error)[:_ERROR_MESSAGE_CHARACTERS].encode(errors="replace").decode()
    body = _json.encode({"type": name_of_type, "message": message, "data": data})
    return Result(0, ((FORMAT_HEADER, ERROR_FORMAT),), body, failed=True)


def _stored_error(result: Result, form: str | None) -> StoredError:
    if form != ERROR_FORMAT:  # An operator or a client in another language stored it.
        return StoredError("Error", result.body.decode(errors="replace"), {"code": result.code})
    stored = msgspec.json.decode(result.body)
    return StoredError(stored["type"], stored["message"], stored["data"])
