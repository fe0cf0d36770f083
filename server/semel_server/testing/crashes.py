"""Stops a handler at a call of the test's choosing, as the death of its process would."""

import asyncio
import inspect
import pkgutil
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from semel_server.testing.faults import Faults


class Crash(asyncio.CancelledError):
    """The exception that stands in for the death of a process.

    It is a cancellation, since no `except Exception` catches one and test clients' event loops
    survive it.
    """


class CrashPoint:
    """Crashes the first call of the function that `target` names, before it runs or after."""

    reached = False

    def __init__(self, target: str, *, after: bool, faults: Faults) -> None:
        self._target = target
        self._after = after
        self._faults = faults

    @contextmanager
    def armed(self) -> Iterator[None]:
        """Patch the target for the block. Swallows the crash, and any error that it causes."""
        lost_before = self._faults.lose_results
        try:
            with self._patch():
                yield
        except (Exception, asyncio.CancelledError, BaseExceptionGroup) as error:
            if not self.reached or isinstance(error, AssertionError):
                raise
        finally:
            self._faults.lose_results = lost_before
        if not self.reached:
            raise AssertionError(
                f"nothing crashed, because {self._target} was not called by that name. "
                "Name it where the handler looks it up, as for mock.patch"
            )

    def _patch(self) -> Any:
        path, _, name = self._target.rpartition(".")
        if not path:
            raise ValueError(f'{self._target!r} is not a dotted name, such as "shop.charge"')
        owner = pkgutil.resolve_name(path)
        function = getattr(owner, name)
        if not callable(function):
            raise TypeError(f"{self._target} is not a function")

        def crashing(*args: Any, **kwargs: Any) -> Any:
            if not self._after:
                self._crash()
            value = function(*args, **kwargs)
            if inspect.isawaitable(value):
                return self._crash_once_awaited(value)
            self._crash()
            return value

        # On a class, only a plain function is given the instance that it is called on.
        is_method = inspect.isfunction(inspect.getattr_static(owner, name, None))
        binds_nothing = inspect.isclass(owner) and not is_method
        return mock.patch.object(owner, name, staticmethod(crashing) if binds_nothing else crashing)

    async def _crash_once_awaited(self, pending: Awaitable[Any]) -> Any:
        value = await pending
        self._crash()
        return value

    def _crash(self) -> None:
        if not self.reached:
            # A handler that catches even this must not get a result stored.
            self.reached = self._faults.lose_results = True
            raise Crash(f"the sandbox crashed the handler at {self._target}")
