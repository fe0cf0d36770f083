"""A registry of this process's decorated functions and routes, for reconcilers to consult.

A reconciler has a client of its own, with another token. So the list is the process's.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from semel._attempt.labels import fitted
from semel._transport.session import BaseClient
from semel._values.results import Codec


@dataclass(eq=False)
class Declared:
    """A decorated function or route, with what a reconciler needs to settle its keys."""

    client: BaseClient
    operation: str
    name: str
    """The function's name, as the labels semel.after and semel.results give it."""
    codec: Callable[[], Codec] | None
    """Returns the codec of the function's results. None for a route."""
    after: Callable[[Any], Any] | None


_declared: weakref.WeakValueDictionary[int, Declared] = weakref.WeakValueDictionary()
_numbers = count()


def name_of(function: object) -> str:
    return fitted(getattr(function, "__qualname__", None) or type(function).__qualname__)


def declare(declared: Declared) -> Declared:
    """Registers a function or route, for as long as the caller keeps a reference to the entry."""
    _declared[next(_numbers)] = declared
    return declared


def declared_for(namespace: str, operation: str) -> list[Declared]:
    """An operation's registered functions and routes, newest first.

    One that was decorated again under the same name is left out.
    """
    found: dict[str, Declared] = {}
    for reference in reversed(_declared.valuerefs()):
        each = reference()
        if each and each.operation == operation and each.client.namespace == namespace:
            found.setdefault(each.name, each)
    return list(found.values())
