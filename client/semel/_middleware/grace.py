"""Lets work go on for a while after its client has left, so that the retry finds a result."""

import asyncio
import time
from typing import TypeVar

from semel._middleware.refusals import log

T = TypeVar("T")


class Grace:
    """Times the grace period for which a client's disconnect is hidden from the app."""

    over = False
    """The app has seen the disconnect, so it may end early with an answer that only looks whole."""
    _ends_at: float | None = None

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def client_left(self) -> float:
        """Note a disconnect, and return for how many more seconds to hide it."""
        if self._ends_at is None:
            self._ends_at = time.monotonic() + self.seconds
        remaining = max(0.0, self._ends_at - time.monotonic())
        self.over = not remaining
        return remaining


async def outlast_disconnect(task: "asyncio.Future[T]", seconds: float) -> T:
    """Await a task, and give it `seconds` more if the server cancels the handler.

    Some servers do so when the client leaves.
    """
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        try:
            await asyncio.wait_for(task, seconds)
        except Exception:
            log.exception("a request did not finish after its client left")
        raise
