"""Lets logic that is written once, as coroutines, serve both clients.

The logic awaits nothing but its driver. The blocking driver never suspends, so `finish` can run
such a coroutine to its end in one step, with no event loop.
"""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Protocol, TypeVar

from semel._transport.call import Call
from semel._transport.sender import Transport

T = TypeVar("T")


class Driver(Protocol):
    suspends: bool

    def run(self, transport: Transport, call: Call[Any]) -> Awaitable[None]:
        """Sends the call and waits until it is done."""

    def wait(self, transport: Transport, call: Call[Any]) -> Awaitable[None]:
        """Waits for a call that has started."""

    def invoke(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        """Calls the user's function."""


class _Ready:
    def __init__(self, value: Any = None) -> None:
        self._value = value

    def __await__(self) -> Generator[None, None, Any]:
        yield from ()
        return self._value


_DONE = _Ready()


class _Blocking:
    suspends = False

    def run(self, transport: Transport, call: Call[Any]) -> Awaitable[None]:
        transport.run(call)
        return _DONE

    def wait(self, transport: Transport, call: Call[Any]) -> Awaitable[None]:
        transport.wait(call)
        return _DONE

    def invoke(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        value = function(*args, **kwargs)
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError(f"{function!r} returned a coroutine: use semel.AsyncClient")
        return _Ready(value)


class _Suspending:
    suspends = True

    def run(self, transport: Transport, call: Call[Any]) -> Awaitable[None]:
        return transport.run_async(call)

    def wait(self, transport: Transport, call: Call[Any]) -> Awaitable[None]:
        return transport.wait_async(call)

    def invoke(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        value = function(*args, **kwargs)
        return value if inspect.isawaitable(value) else _Ready(value)


BLOCKING: Driver = _Blocking()
SUSPENDING: Driver = _Suspending()


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that uses the blocking driver."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    except RuntimeError as error:
        # Python wraps a StopIteration that the user's function raised on its way through.
        if error.args == ("coroutine raised StopIteration",) and error.__cause__:
            raise error.__cause__ from None
        raise
    raise AssertionError("a blocking coroutine suspended")
