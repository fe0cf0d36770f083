"""Merges the calls that arrive while one is in flight."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


class Batcher(Generic[In, Out]):
    """Sends from a task of its own, so that a caller's cancellation never interrupts a send."""

    def __init__(self, send: Callable[[list[In]], Awaitable[list[Out]]], limit: int) -> None:
        self._send = send
        self._limit = limit
        self._queue: deque[tuple[Sequence[In], asyncio.Future[list[Out]]]] = deque()
        self._task: asyncio.Task[None] | None = None
        self._last: asyncio.Future[list[Out]] | None = None

    def submit(self, items: Sequence[In]) -> asyncio.Future[list[Out]]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[list[Out]] = loop.create_future()
        self._queue.append((items, future))
        self._last = future
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._drain())
        return future

    async def flush(self) -> None:
        """Return once all that has been submitted so far is sent and answered."""
        if self._last is not None:
            await asyncio.wait([self._last])

    async def _drain(self) -> None:
        while self._queue:
            merged: list[In] = []
            shares = []
            while self._queue and len(merged) < self._limit:
                items, future = self._queue.popleft()
                shares.append((future, slice(len(merged), len(merged) + len(items))))
                merged += items
            try:
                results = await self._send(merged)
            except Exception as error:
                for future, _ in shares:
                    if not future.done():
                        future.set_exception(error)
            else:
                for future, share in shares:
                    if not future.done():
                        future.set_result(results[share])
        self._last = None
