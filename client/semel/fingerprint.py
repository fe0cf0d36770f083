"""The JSON fingerprint: equal for two spellings of one value, different for any other value.

The canonical form is a stored format, specified in docs/reference/fingerprint.md.
"""

import json
import math
import re
from array import array
from codecs import BOM_UTF8
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate
from typing import Any, NoReturn

import msgspec

__all__ = ["FingerprintError", "canonical_json", "json_fingerprint", "value_fingerprint"]

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 100
MAX_NUMBER_LENGTH = 1000
MAX_EXPONENT = 9999
MAX_IGNORE_FIELDS = 100
MAX_POINTER_LENGTH = 1024

_PLAIN_DIGITS = 20  # Whole numbers up to this length, so all 64-bit ones, have no exponent.
_PLAIN_BOUND = 10**_PLAIN_DIGITS
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_LONG_NUMBER = f"has a number longer than {MAX_NUMBER_LENGTH:,} characters"
_NOT_FINITE = "has NaN or Infinity, which are not JSON numbers"
_SURROGATE = "has a string with an unpaired surrogate"

_UNCHANGED = frozenset({str, bool, type(None)})
_POINTER = re.compile(r"/(?:[^~]|~[01])*")
_INDEX = re.compile(r"0|[1-9][0-9]{0,17}")
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1 as signed bytes
_NOT_MARKS = bytes(set(range(256)) - set(b'[{]}"'))
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_DIGITS = b"0" * _PLAIN_DIGITS


class FingerprintError(ValueError):
    """The input has no fingerprint. The message never quotes the payload."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field} {self.problem}"


def json_fingerprint(text: str | bytes, ignore_fields: Sequence[str] = ()) -> str:
    """Return the fingerprint of a JSON text, leaving out what the JSON Pointers name."""
    return _digest(canonical_json(text, ignore_fields))


def value_fingerprint(value: object, ignore_fields: Sequence[str] = ()) -> str:
    """Return the fingerprint that `value` would have as JSON text, whatever its size.

    It takes None, bool, int, float, Decimal, str, lists, tuples, and dicts with str keys.
    A float counts as its shortest decimal spelling. `value` is not changed.
    """
    return _digest(canonical_value(value, ignore_fields))


def canonical_value(value: object, ignore_fields: Sequence[str] = ()) -> bytes:
    paths = parse_pointers(ignore_fields)
    return _write(_without(_copy(value, 0), paths))


def canonical_json(
    text: str | bytes, ignore_fields: Sequence[str] = (), *, max_bytes: int = MAX_BYTES
) -> bytes:
    """Return the bytes that are hashed. Compare two of these to explain a mismatch."""
    paths = parse_pointers(ignore_fields)
    data = _within_limits(text, max_bytes)
    document, whole = _read_quickly(data) or _read(data)
    return _write(_without(document, paths)) if paths else whole


def parse_pointers(ignore_fields: Sequence[str]) -> Sequence[tuple[str, ...]]:
    """Check RFC 6901 pointers and split each into its unescaped steps."""
    if not ignore_fields:
        return ()
    if isinstance(ignore_fields, str):
        raise FingerprintError("ignore_fields", "must be a list of JSON Pointers, not one string")
    if len(ignore_fields) > MAX_IGNORE_FIELDS:
        raise FingerprintError("ignore_fields", f"has more than {MAX_IGNORE_FIELDS} entries")
    return [_steps(pointer) for pointer in ignore_fields]


@lru_cache(maxsize=1024)
def _steps(pointer: str) -> tuple[str, ...]:
    if len(pointer) > MAX_POINTER_LENGTH:
        problem = f"has an entry longer than {MAX_POINTER_LENGTH:,} characters"
    elif not pointer:
        problem = "has an empty entry, which would ignore the whole payload"
    elif not _POINTER.fullmatch(pointer):
        problem = (
            "has an entry that is not a JSON Pointer: start with '/', as in '/sent_at', "
            "and write '~' as '~0'"
        )
    else:
        return tuple(s.replace("~1", "/").replace("~0", "~") for s in pointer[1:].split("/"))
    raise FingerprintError("ignore_fields", problem)


def _digest(canonical: bytes) -> str:
    return "v1:" + sha256(canonical).hexdigest()


def _refuse(problem: str) -> NoReturn:
    raise FingerprintError("json_payload", problem) from None


def _within_limits(text: str | bytes, max_bytes: int) -> bytes:
    try:
        data = text.encode() if isinstance(text, str) else text
    except UnicodeEncodeError:
        _refuse(_SURROGATE)
    if len(data) > max_bytes:
        _refuse(f"is larger than {max_bytes / 2**20:g} MiB ({max_bytes:,} bytes)")
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and _depth(data) > MAX_DEPTH:
        _refuse(_TOO_DEEP)
    return data.removeprefix(BOM_UTF8)


def _read_quickly(data: bytes) -> tuple[object, bytes] | None:
    """`_read` with a faster parser, or None for any text on which the two might differ.

    This parser keeps long whole numbers as they are, and drops a duplicate member in silence. A
    member that is dropped takes its colon with it, and only an escape could add one.
    """
    if _LONG_DIGITS in data.translate(_DIGITS_AS_ZEROS):
        return None
    if b"\\" in data and (b"\\u003a" in data or b"\\u003A" in data):
        return None
    try:
        whole = _encode(document := _decode_quickly(data))
    except (ValueError, msgspec.DecodeError):  # In msgspec 0.19 that is no ValueError.
        return None
    return (document, whole) if whole.count(b":") == data.count(b":") else None


def _read(data: bytes) -> tuple[object, bytes]:
    """Return the document and its canonical form, which checks even the parts that are ignored."""
    try:
        document = _decode(data.decode())
    except UnicodeDecodeError:
        _refuse("is not UTF-8")
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        _refuse(f"is not valid JSON: {cause} at line {error.lineno}, column {error.colno}")
    return document, _write(document)


def _depth(data: bytes) -> int:
    """Measure nesting before the parser, which recurses, sees the text."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Two quotes in a row change nothing, and most strings have no bracket between theirs.
    marks = data.translate(_DEPTH_STEPS, _NOT_MARKS).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    return max(accumulate(array("b", outside_strings)), default=0)


def _object(members: list[tuple[str, object]]) -> dict[str, object]:
    unique = dict(members)
    if len(unique) != len(members):
        _refuse("has an object with a duplicate member name")
    return unique


def _integer(literal: str) -> object:
    return int(literal) if len(literal) <= _PLAIN_DIGITS else _number(literal)


def _number(literal: str) -> object:
    """Respell a number by moving digits, so nothing is rounded and no power is computed."""
    if len(literal) > MAX_NUMBER_LENGTH:
        _refuse(_LONG_NUMBER)
    whole, _, fraction = literal.partition(".")
    if fraction.isdigit() and fraction[-1] != "0" and whole[0] > "0":  # The usual one, as 12.5.
        return msgspec.Raw(f"{whole}{fraction}e-{len(fraction)}".encode())
    mantissa, _, power = literal.lower().partition("e")
    exponent = int(power) if power else 0
    if abs(exponent) > MAX_EXPONENT:
        _refuse(f"has a number whose exponent is outside -{MAX_EXPONENT} to {MAX_EXPONENT}")
    whole, _, fraction = mantissa.partition(".")
    padded = (whole + fraction).lstrip("-0")
    digits = padded.rstrip("0")
    if not digits:
        return 0
    exponent += len(padded) - len(digits) - len(fraction)
    sign = "-" if literal[0] == "-" else ""
    if 0 <= exponent <= _PLAIN_DIGITS - len(digits):
        return int(sign + digits + "0" * exponent)
    return msgspec.Raw(f"{sign}{digits}e{exponent}".encode())


_decode = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_int=_integer,
    parse_float=_number,
    parse_constant=lambda _: _refuse(_NOT_FINITE),
).decode
_decode_quickly = msgspec.json.Decoder(float_hook=_number).decode
_encode = msgspec.json.Encoder(order="sorted").encode


def _write(document: object) -> bytes:
    try:
        return _encode(document)
    except UnicodeEncodeError:
        _refuse(_SURROGATE)


def _copy(value: object, depth: int) -> object:
    """Turn a Python value into the document that `_read` gives for its JSON text."""
    if type(value) is float and math.isfinite(value):
        return _number(repr(value))
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or value is True or value is False:
        return value
    if isinstance(value, int):
        if -_PLAIN_BOUND < value < _PLAIN_BOUND:
            return int(value)
        if value.bit_length() > 4 * MAX_NUMBER_LENGTH:  # Too long even to print quickly.
            _refuse(_LONG_NUMBER)
        return _number(int.__repr__(value))
    if isinstance(value, (dict, list, tuple)):
        if depth == MAX_DEPTH:
            _refuse(_TOO_DEEP)
        if not isinstance(value, dict):
            return [item if type(item) in _UNCHANGED else _copy(item, depth + 1) for item in value]
        members = {}
        for name, item in value.items():
            if type(name) is not str:
                if not isinstance(name, str):
                    _refuse(f"has a member name of type {type(name).__name__}, not a string")
                name = str.__str__(name)
            members[name] = item if type(item) in _UNCHANGED else _copy(item, depth + 1)
        return members
    if isinstance(value, float | Decimal):
        literal = float.__repr__(value) if isinstance(value, float) else str(value)
        if "n" in literal.lower():  # nan, inf, sNaN, Infinity
            _refuse(_NOT_FINITE)
        return _number(literal)
    _refuse(f"has a value of type {type(value).__name__}, which is not JSON")


def _without(document: object, paths: Sequence[tuple[str, ...]]) -> object:
    for *parents, last in paths:
        node: Any = document
        for step in parents:
            slot = _slot(node, step)
            node = None if slot is None else node[slot]
        slot = _slot(node, last)
        if isinstance(slot, str):
            del node[slot]
        elif slot is not None:
            node[slot] = None  # Later elements keep their index, so pointers apply in any order.
    return document


def _slot(node: object, step: str) -> str | int | None:
    """Return the member name or index that `step` selects in `node`, if there is one."""
    if isinstance(node, dict):
        return step if step in node else None
    if isinstance(node, list) and _INDEX.fullmatch(step) and int(step) < len(node):
        return int(step)
    return None
