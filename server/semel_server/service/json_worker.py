"""Fingerprints large JSON payloads off the event loop, a namespace at a time."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from semel_server.core.limits import KIB
from semel_server.service.jobs import Job

# A turn ends with the job that takes it past this many characters, which cost about 10 ms.
_TURN = 64 * KIB


class JsonWorker:
    """The dispatcher's one thread for JSON. Namespaces take turns, so none waits behind a flood."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "semel-json")
        self._free = asyncio.Lock()
        # Only the first in a namespace's line queues for the thread.
        self._lines: dict[str, asyncio.Lock] = {}

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def run(self, namespace: str, jobs: list[Job], work: Callable[[Job], None]) -> None:
        """Call `work` on the thread for each job, in order."""
        line = self._lines.setdefault(namespace, asyncio.Lock())
        loop = asyncio.get_running_loop()
        for turn in _turns(jobs):
            async with line, self._free:
                await loop.run_in_executor(self._thread, deque, map(work, turn), 0)


def _turns(jobs: list[Job]) -> Iterator[list[Job]]:
    start = size = 0
    for end, job in enumerate(jobs, 1):
        size += job.json_size
        if size > _TURN or end == len(jobs):
            yield jobs[start:end]
            start, size = end, 0
