"""Background loops that must outlive their own faults."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

Chore = Callable[[], Awaitable[None]]


class Chores:
    def __init__(self, *chores: Chore) -> None:
        self._tasks = [asyncio.create_task(_persist(chore)) for chore in chores]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)


async def _persist(chore: Chore) -> None:
    while True:
        try:
            await chore()
        except Exception:
            log.exception("chore_failed")
        await asyncio.sleep(1)
