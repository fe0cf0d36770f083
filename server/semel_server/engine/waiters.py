"""Calls parked until a record changes."""

import asyncio
import contextlib
from itertools import islice

from semel_server.core.errors import StoreError
from semel_server.engine.store_link import StoreLink

# Changes made by other servers are found by polling: unlike NOTIFY or pub/sub it costs writers
# nothing, cannot miss one, and works behind a pooler and without Redis.
POLL_INTERVAL = 0.025
KEYS_PER_POLL = 250


class Waiters:
    def __init__(self, link: StoreLink) -> None:
        self.released = False
        self._link = link
        # For each key, its waiters and the version that each last saw.
        self._parked: dict[bytes, dict[asyncio.Future[None], int]] = {}
        self._any = asyncio.Event()

    def __len__(self) -> int:
        return sum(map(len, self._parked.values()))

    async def park(self, record_id: bytes, version: int, seconds: float) -> None:
        """Return when the record may no longer be at `version`, or after `seconds`."""
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[None] = loop.create_future()
        waiters = self._parked.setdefault(record_id, {})
        waiters[woken] = version
        self._any.set()
        timer = loop.call_later(seconds, _wake, woken)
        try:
            await woken
        finally:
            timer.cancel()
            del waiters[woken]
            if not waiters:
                del self._parked[record_id]

    def wake(self, record_id: bytes) -> None:
        for woken in self._parked.get(record_id, ()):
            _wake(woken)

    def release(self) -> None:
        """Wake everyone, for good."""
        self.released = True
        for record_id in self._parked:
            self.wake(record_id)

    async def poll(self) -> None:
        while True:
            await self._any.wait()
            await asyncio.sleep(POLL_INTERVAL)
            if not self._parked:
                self._any.clear()
                continue
            with contextlib.suppress(StoreError):
                await self._check(sorted(islice(self._parked, KEYS_PER_POLL)))

    async def _check(self, ids: list[bytes]) -> None:
        _, rows, cut = await self._link.read(ids)
        for record_id in ids[: ids.index(max(rows)) + 1] if cut else ids:
            if waiters := self._parked.pop(record_id, None):
                self._parked[record_id] = waiters  # to the back of the line
                version = rows[record_id].version if record_id in rows else 0
                for woken, seen in waiters.items():
                    if seen != version:
                        _wake(woken)


def _wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)
