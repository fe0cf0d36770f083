"""Merges the reads and writes of copies that all of a server's stores send to the Redis front."""

import asyncio
import logging
import math
from collections.abc import Callable

from semel_server.core.limits import MIB
from semel_server.engine.batcher import Batcher
from semel_server.stores.redis.front import Entry, RedisFront

log = logging.getLogger(__name__)

_KEYS_PER_CALL = 1000
# One call to Redis carries about this many bytes at most.
BYTES_PER_CALL = 2 * MIB
# In seconds: the least time between writes. A call to Redis costs as much as twenty copies in it.
_WRITE_INTERVAL = 0.02


class FrontCalls:
    """`Routing` makes one, and every store's `Copies` goes through it."""

    def __init__(self, front: RedisFront, monotonic: Callable[[], float]) -> None:
        self.front = front
        self.reads = Batcher(front.get, _KEYS_PER_CALL)
        # The copies that the next write will send, by key.
        self.queued: dict[bytes, Entry] = {}
        self.unsent_bytes = 0
        self._writes = Batcher(self._put, _KEYS_PER_CALL)
        self._monotonic = monotonic
        self._timer: asyncio.TimerHandle | None = None
        self._last_write = -math.inf

    def write_soon(self) -> None:
        if self.queued and self._timer is None:
            rest = self._last_write + _WRITE_INTERVAL - self._monotonic()
            self._timer = asyncio.get_running_loop().call_later(max(rest, 0), self.write)

    def write(self) -> asyncio.Future[list[None]]:
        """Send the queued copies now. The future is done once they and all earlier ones are."""
        if self._timer is not None:
            self._timer.cancel()
        entries, self.queued, self._timer = list(self.queued.values()), {}, None
        self._last_write = self._monotonic()
        return self._writes.submit(entries)

    async def flush(self) -> None:
        """Return once all that has been submitted or queued so far is answered."""
        await self.reads.flush()
        await self.write()

    async def _put(self, entries: list[Entry]) -> list[None]:
        try:
            start = size = 0
            for end, entry in enumerate(entries, 1):
                size += len(entry.value)
                if size > BYTES_PER_CALL or end == len(entries):
                    await self.front.put(entries[start:end])
                    start, size = end, 0
        except Exception:
            log.exception("copies_failed")
        finally:
            self.unsent_bytes -= sum([len(entry.value) for entry in entries])
        return []
