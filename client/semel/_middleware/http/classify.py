"""The user's `classify` option: a function of the status, a table by status, or a list of rules."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, Required, TypedDict

from semel._middleware.endings import VERDICTS, Verdict
from semel._middleware.headers import header_names
from semel._middleware.http import bodies, codings
from semel._middleware.http.response import Headers, header
from semel.fingerprint import parse_pointers
from semel.limits import RESULT_BYTES


class ClassifyRule(TypedDict, total=False):
    """One rule of `classify`: a verdict for each response that meets all of its conditions."""

    verdict: Required[Verdict]
    status: int | Collection[int]
    header: str
    pointer: str
    equals: str | int | bool
    contains: str


Classify = Callable[[int], Verdict | None] | Mapping[int, Verdict] | Sequence[ClassifyRule]
Classifier = Callable[[int, Headers, bytes], Verdict | None]
"""Takes a response's status, headers and body."""


def classifier(classify: object) -> Classifier:
    """Check the `classify` option, in any of its forms, and return it as one function."""
    if callable(classify):
        return lambda status, _headers, _body: classify(status)
    if isinstance(classify, Mapping):
        rules = [
            _Rule(f"classify.{status}", {"status": _number(status), "verdict": verdict})
            for status, verdict in classify.items()
        ]
    elif isinstance(classify, list | tuple):
        rules = [_Rule(f"classify rule {n}", rule) for n, rule in enumerate(classify, 1)]
    else:
        raise TypeError(
            "classify must be a function, a dict of verdicts by status or a list of rules, "
            f"not {type(classify).__name__}"
        )

    def first_match(status: int, headers: Headers, body: bytes) -> Verdict | None:
        document = cache(lambda: _document(headers, body))
        return next((r.verdict for r in rules if r.matches(status, headers, document)), None)

    return first_match


class _Rule:
    """A `ClassifyRule` that has been checked, and can be matched against a response."""

    def __init__(self, where: str, rule: Any) -> None:
        try:
            _check_members(rule)
            self.verdict = _verdict(rule.get("verdict"))
            self._statuses = _statuses(rule["status"]) if "status" in rule else None
            self._header = _header_name(rule["header"]) if "header" in rule else None
            self._steps = _steps(rule["pointer"]) if "pointer" in rule else None
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        self._equals = _text(rule["equals"]) if "equals" in rule else None
        self._contains = rule.get("contains", "")

    def matches(self, status: int, headers: Headers, document: Callable[[], object]) -> bool:
        if self._statuses is not None and status not in self._statuses:
            return False
        if self._header is not None:
            value: object = header(headers, self._header) or None
        elif self._steps is not None:
            value = bodies.member(document(), self._steps)
        else:
            return True
        if value is None:
            return False
        text = _text(value)
        return self._equals in (None, text) and self._contains in text


def _check_members(rule: object) -> None:
    if not isinstance(rule, Mapping):
        raise ValueError("must be a table with a verdict, and a status, header or pointer")
    known = ClassifyRule.__annotations__
    if stray := [name for name in rule if name not in known]:
        raise ValueError(f"has {stray[0]!r}, which is none of {', '.join(known)}")
    places, tests = rule.keys() & {"header", "pointer"}, rule.keys() & {"equals", "contains"}
    for either in (places, tests):
        if len(either) > 1:
            raise ValueError(f"takes {' or '.join(sorted(either))}, not both")
    if not places and tests:
        raise ValueError(f"{tests.pop()} needs a header or a pointer")
    if not places and "status" not in rule:
        raise ValueError("needs a status, a header or a pointer")
    if not isinstance(rule.get("equals", ""), str | int):
        raise ValueError("equals must be text, a whole number, true or false")
    if "contains" in rule and not (isinstance(rule["contains"], str) and rule["contains"]):
        raise ValueError("contains must be text, and not empty")


def _verdict(given: object) -> Verdict:
    for verdict in VERDICTS:
        if isinstance(given, str) and given.strip().lower() == verdict:
            return verdict
    raise ValueError(f"the verdict must be one of {', '.join(VERDICTS)}, not {given!r}")


def _statuses(given: object) -> frozenset[object]:
    listed = given if isinstance(given, list | tuple | set | frozenset | range) else [given]
    statuses = [_number(status) for status in listed]
    if not statuses or not all(isinstance(s, int) and 200 <= s <= 599 for s in statuses):
        raise ValueError(f"the status must be from 200 to 599, or a list of those, not {given!r}")
    return frozenset(statuses)


def _number(status: object) -> object:
    """Convert a status that is given as text, as the keys of a TOML table are."""
    return int(status) if isinstance(status, str) and status.strip().isdecimal() else status


def _header_name(given: Any) -> str:
    [name] = header_names("header", [given])
    return name


def _steps(pointer: Any) -> tuple[str, ...]:
    try:
        return parse_pointers([pointer])[0]
    except (ValueError, TypeError):
        raise ValueError(
            f'pointer must be a JSON Pointer such as "/errors/0/message", not {pointer!r}'
        ) from None


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _document(headers: Headers, body: bytes) -> object:
    try:
        return json.loads(codings.decode(body, header(headers, "content-encoding"), RESULT_BYTES))
    except (codings.Undecodable, ValueError, RecursionError):
        return None
