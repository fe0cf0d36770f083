"""Detects lazy return values, such as generators, whose work has not run yet."""

import io
from collections.abc import AsyncIterator, Awaitable, Iterator
from concurrent.futures import Future
from functools import lru_cache


def lazy_part(value: object) -> str | None:
    """Names the generator, iterator or awaitable that a value is, or holds at its top level."""
    kind: type = type(value)
    if kind is list or kind is tuple or kind is dict:
        items = value.values() if isinstance(value, dict) else value
        kinds = set(map(type, items))  # type: ignore[call-overload]
        return next((inner.__name__ for inner in kinds if _is_lazy(inner)), None)
    return kind.__name__ if _is_lazy(kind) else None


@lru_cache(maxsize=1024)
def _is_lazy(kind: type) -> bool:
    # A database cursor and a file can be iterated, but only to read what is already done. An ORM's
    # row may be awaitable, as Tortoise's is, and a mock claims to be everything.
    if issubclass(kind, io.IOBase) or hasattr(kind, "fetchall") or hasattr(kind, "_meta"):
        return False
    if kind.__module__ == "unittest.mock":
        return False
    return issubclass(kind, Iterator | AsyncIterator | Awaitable | Future)
