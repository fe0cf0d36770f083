"""Finds the connections and sessions among a call's arguments, behind tracers' proxies too."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=1024)
def lineage(kind: type) -> frozenset[tuple[str, str]]:
    """The package and the name of a class, and of each of its bases."""
    return frozenset(
        (str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__
    )


@lru_cache(maxsize=1024)
def _is_proxy(kind: type) -> bool:
    return any(name.endswith("ObjectProxy") for _, name in lineage(kind))


def unwrapped(value: Any) -> Any:
    """What a tracer has wrapped. `isinstance` or `__class__` would also wake a lazy object."""
    while _is_proxy(type(value)):  # type: ignore[arg-type]
        value = value.__wrapped__
    return value


def attributes_of(value: object) -> Mapping[str, Any]:
    """An object's own attributes. A lazy proxy is not asked, since that would wake it."""
    return vars(value) if type(value).__dictoffset__ else {}


# Not a scoped session or Django's `connection`, which are one object for every thread.
_HANDLES = frozenset(
    (package, name)
    for package in ("sqlalchemy", "psycopg")
    for name in ("Session", "AsyncSession", "Connection", "AsyncConnection")
)


def is_handle(value: Any) -> bool:
    return not _HANDLES.isdisjoint(lineage(type(unwrapped(value))))  # type: ignore[arg-type]


def handles_in(arguments: Iterable[object]) -> list[object]:
    """The connections and sessions among a call's arguments, or their attributes."""
    found = []
    for argument in arguments:
        inside = () if is_handle(argument) else attributes_of(argument).values()
        found += [unwrapped(value) for value in (argument, *inside) if is_handle(value)]
    return found
