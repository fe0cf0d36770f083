"""Keeps a function's stored result readable, with its types, when an operator edits it."""

from collections.abc import Iterable
from typing import Any

import msgspec

from semel._values import tagged_json
from semel._values.results import ERROR_FORMAT, FORMAT_HEADER, REPAIRS_HEADER


def corrected_headers(
    headers: Iterable[tuple[str, str]], old_body: bytes, body: bytes, failed: bool
) -> list[tuple[str, str]]:
    """An edited result's headers, without the repairs or the format that no longer apply."""
    kept = []
    for name, value in headers:
        if name == REPAIRS_HEADER and body != old_body:
            try:
                old, new = msgspec.json.decode(old_body), msgspec.json.decode(body)
                repair = _carried_over(msgspec.json.decode(value), old, new)
            except msgspec.DecodeError:
                continue
            if repair:
                kept.append((name, msgspec.json.encode(repair).decode()))
        elif failed or (name, value) != (FORMAT_HEADER, ERROR_FORMAT):
            kept.append((name, value))
    return kept


def _carried_over(repair: Any, old: Any, new: Any) -> Any:
    """Adapts a repair to the edited JSON. A repair holds values, and must not undo the edit."""
    if old == new:
        return repair
    if isinstance(repair, list):
        return _retagged(repair[0], old, new)
    old_parts, new_parts = _parts(old), _parts(new)
    carried = {
        name: _carried_over(part, old_parts[name], new_parts[name])
        for name, part in repair.items()
        if name in old_parts and name in new_parts
    }
    return {name: part for name, part in carried.items() if part}


def _retagged(tagged: Any, old: Any, new: Any) -> Any:
    """A repair that keeps the type of an edited Decimal, UUID or time, if the new text is one."""
    if not (isinstance(tagged, list) and isinstance(old, str) and isinstance(new, str)):
        return None
    try:
        return [tagged_json.tag(tagged_json.untag([tagged[0], new]))]
    except (ArithmeticError, TypeError, ValueError):
        return None


def _parts(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(position): part for position, part in enumerate(value)}
    return value if isinstance(value, dict) else {}
