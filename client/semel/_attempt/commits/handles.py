"""Finds the connections and sessions among a call's arguments, behind tracers' proxies too."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

_PROXIES = frozenset(
    {"ObjectProxy", "BaseObjectProxy"}
)  # wrapt's, of which some tracers have a copy.
# Scoped sessions and Django's `connection` are left out: all threads share that one object.
_HANDLES = frozenset(
    {"sqlalchemy.Session", "sqlalchemy.AsyncSession", "sqlalchemy.Connection"}
    | {"sqlalchemy.AsyncConnection", "psycopg.Connection", "psycopg.AsyncConnection"}
)


def lineage(value: Any) -> frozenset[str]:
    """The names of a value's class and its bases, each both as "Name" and as "package.Name"."""
    return _lineage(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _lineage(kind: type) -> frozenset[str]:
    names = [(str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__]
    return frozenset(text for package, name in names for text in (name, f"{package}.{name}"))


def unwrapped(value: Any) -> Any:
    """The object behind a tracer's proxies, or else the value itself.

    It avoids `isinstance` and `__class__`, which would evaluate a lazy object.
    """
    while not _PROXIES.isdisjoint(lineage(value)):
        value = value.__wrapped__
    return value


def attributes_of(value: object) -> Mapping[str, Any]:
    """An object's own attributes, read without evaluating a lazy proxy."""
    value = unwrapped(value)
    return getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}


def is_handle(value: Any) -> bool:
    return not _HANDLES.isdisjoint(lineage(unwrapped(value)))


def handles_in(arguments: Iterable[object]) -> list[object]:
    """The connections and sessions among a call's arguments, or their attributes."""
    found = []
    for argument in arguments:
        inside = () if is_handle(argument) else attributes_of(argument).values()
        found += [unwrapped(value) for value in (argument, *inside) if is_handle(value)]
    return found
