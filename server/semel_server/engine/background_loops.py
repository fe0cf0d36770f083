"""Background loops that must outlive their own faults."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

Loop = Callable[[], Awaitable[None]]


class BackgroundLoops:
    """Runs each loop in a task until it is stopped, and starts it again if it fails."""

    def __init__(self, *loops: Loop) -> None:
        self._tasks = [asyncio.create_task(_persist(loop)) for loop in loops]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def _persist(loop: Loop) -> None:
    while True:
        try:
            await loop()
        except Exception:
            log.exception("background_loop_failed")
        await asyncio.sleep(1)
