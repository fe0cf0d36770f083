"""Calls the user's functions from the reconciler's event loop, blocking or async."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from semel._attempt.after import close_thread_connections


class Callbacks:
    """Awaits async callbacks, and runs blocking ones in at most `limit` threads.

    A thread cannot be stopped at a timeout. So it keeps its place until it ends, and it is a
    daemon, which a ThreadPoolExecutor's threads are not: one that hangs must not block an exit.
    """

    def __init__(self, limit: int) -> None:
        self._places = threading.BoundedSemaphore(limit)

    async def call(self, function: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function()
        while not self._places.acquire(blocking=False):  # Only threads that hang fill them all.
            await asyncio.sleep(0.05)
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()
        arguments = self._run, function, outcome
        try:
            threading.Thread(
                target=contextvars.copy_context().run,
                args=arguments,
                name="semel-find",
                daemon=True,
            ).start()
        except RuntimeError:
            self._places.release()
            raise
        value, error = await asyncio.wrap_future(outcome)
        if error is not None:
            raise error
        return await value if inspect.isawaitable(value) else value

    def _run(self, function: Callable[[], Any], outcome: Future[Any]) -> None:
        value = error = None
        try:
            value = function()
        except BaseException as raised:  # As a value, since a future cannot raise StopIteration.
            error = raised
        with suppress(Exception):
            close_thread_connections()
        self._places.release()
        outcome.set_result((value, error))
