"""Polling for a condition, in place of sleeping."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")
Errors = type[Exception] | tuple[type[Exception], ...]
_INTERVAL = 0.02


def eventually(
    check: Callable[[], T | None], timeout: float = 30, *, ignoring: Errors = (), what: str = ""
) -> T:
    """Return the first true value of `check()`. An error in `ignoring` counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        last: object
        try:
            if last := check():
                return last
        except ignoring as error:
            last = error
        _give_up_after(deadline, what or check, last)
        time.sleep(_INTERVAL)


async def eventually_async(
    check: Callable[[], Awaitable[T | None] | T | None],
    timeout: float = 30,
    *,
    ignoring: Errors = (),
    what: str = "",
) -> T:
    """Like `eventually`, without blocking the loop. `check` may be async."""
    deadline = time.monotonic() + timeout
    while True:
        last: object
        try:
            value = check()
            if last := (await value if inspect.isawaitable(value) else value):
                return last
        except ignoring as error:
            last = error
        _give_up_after(deadline, what or check, last)
        await asyncio.sleep(_INTERVAL)


def _give_up_after(deadline: float, what: object, last: object) -> None:
    if time.monotonic() > deadline:
        raise AssertionError(f"gave up waiting for {what}; last saw {last!r}")
