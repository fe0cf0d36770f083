"""Fingerprints of Python values: the same in every process, and never from a repr."""

from collections.abc import Callable, Sequence
from typing import Any

from semel import _json
from semel._values import basic_rule, strict_rule
from semel._values.annotations import UNANNOTATED, Annotation
from semel._values.fingerprints import Fingerprints
from semel.errors import InvalidArgumentError
from semel.fingerprint import FingerprintError, value_fingerprint


def identify(
    name: str,
    value: object,
    ignore_fields: Sequence[str] = (),
    annotation: Annotation = UNANNOTATED,
) -> Fingerprints:
    """Fingerprints a value. `name` is what an error calls it."""
    return digests(name, *forms(name, value, annotation), ignore_fields)


def message_identifier(
    handler: Callable[[Any], object], select: Callable[[Any], object] | None
) -> Callable[[Any], Fingerprints]:
    """Returns a function that fingerprints a message: whole, or as `payload=` selects."""
    if select is None:
        whole = Annotation.of_parameter(handler)
        return lambda message: identify("the message", message, (), whole)
    selected = Annotation.of_result(select)
    return lambda message: identify("the message", select(message), (), selected)


def forms(name: str, value: object, annotation: Annotation) -> tuple[Any, Any]:
    """A value as JSON data, by the basic rule and by the strict. Plain data gives one object."""
    if type(value) in basic_rule.AS_THEY_ARE:
        return value, value
    try:
        if _json.is_plain(value):
            return value, value
        basic = basic_rule.plain(value)
        return basic, strict_rule.plain(value, annotation) if strict_rule.differs(value) else basic
    except RecursionError:
        problem = "it contains itself, or is nested too deeply"
    except (TypeError, ValueError) as error:
        problem = str(error)
    raise InvalidArgumentError(f"{name} cannot be fingerprinted: {problem}")


def digests(name: str, basic: Any, strict: Any, ignore_fields: Sequence[str]) -> Fingerprints:
    """Hashes a value's basic and strict forms.

    The strict digest is given even when it equals the basic one, since without it the basic rule
    would decide a match.
    """
    try:
        first = value_fingerprint(basic, ignore_fields)
        second = first if strict is basic else value_fingerprint(strict, ignore_fields)
    except FingerprintError as error:
        subject = "it" if error.field == "json_payload" else error.field
        raise InvalidArgumentError(
            f"{name} cannot be fingerprinted: {subject} {error.problem}"
        ) from None
    return Fingerprints(first, second)
