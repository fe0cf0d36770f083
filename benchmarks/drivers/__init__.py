"""How each system is called. A driver is an async context manager that yields a Driver."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

RESULT_BYTES = 256
AMOUNT = 1999


@dataclass(frozen=True)
class Driver:
    """`step` makes one call, or `units` of them. A plain function runs on threads.

    `runs` says how often the work has run, if that happens in another process. A baseline that
    promises nothing is not `protected`.
    """

    step: Callable[[], Any]
    units: int = 1
    runs: Callable[[], Coroutine[Any, Any, int]] | None = None
    protected: bool = True
