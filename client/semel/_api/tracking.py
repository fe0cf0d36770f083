"""Lets a caller learn that a decorated function's answer was a replay."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from semel._attempt.current import Activity, running


@dataclass
class Tracked:
    """Reports whether the last decorated call in a `semel.track()` block was a replay."""

    replayed: bool = False
    """The last call's result or final error came from an earlier run."""


_tracking: ContextVar[tuple[Tracked, Activity | None] | None] = ContextVar(
    "semel.track", default=None
)


@contextmanager
def track() -> Iterator[Tracked]:
    """Watches the decorated functions that the block calls, but not those that they call."""
    tracked = Tracked()
    context = _tracking.set((tracked, running()))
    try:
        yield tracked
    finally:
        _tracking.reset(context)


def note_call(*, replayed: bool) -> None:
    tracking = _tracking.get()
    if tracking is not None and tracking[1] is running():
        tracking[0].replayed = replayed
