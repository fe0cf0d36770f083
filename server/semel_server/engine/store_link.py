"""A server's contact with one store: its time, its health and its shared notes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from semel_server.core.errors import StoreError
from semel_server.core.limits import SECOND
from semel_server.core.observer import Observer
from semel_server.core.timings import Timings
from semel_server.engine.clock import StoreClock
from semel_server.stores.base import IDENTITY, INSTANCE, Page, Store, Write

log = logging.getLogger(__name__)

Timed = TypeVar("Timed", Page, tuple[int, set[bytes]], tuple[int, dict[str, str]])

# In seconds.
HEARTBEAT = 1.0
HEARTBEAT_WHILE_DOWN = 0.2


class StoreLink:
    """Every call to the store goes through here, and fails at once while the store is down."""

    def __init__(self, name: str, store: Store, observer: Observer, timings: Timings) -> None:
        self.timings = timings
        self.name = name
        self.store = store
        self.clock = StoreClock()
        self.up = True
        self.identity = ""
        self.notes: dict[str, str] = {}
        # The store's time when this server last regained it.
        self.serving_since = 0
        self._observer = observer
        self._last_contact = float("-inf")
        self._last_warning = float("-inf")
        self._suspect = asyncio.Event()

    @property
    def instance(self) -> str:
        """Names the store apart from its clones, where it can tell them apart."""
        return self.identity + self.notes.get(INSTANCE, "")

    async def read(self, ids: Sequence[bytes]) -> Page:
        self._require_up()
        return await self._call("read", self.store.read(ids))

    async def write(self, writes: Sequence[Write], now: int) -> tuple[int, set[bytes]]:
        """Commit what was decided at `now`. Returns the new version and the ids that lost."""
        self._require_up()
        # Starting from the time keeps a key's versions rising even after it was forgotten.
        version = max(now, max([write.expected for write in writes]) + 1)
        # The deadline voids a write that was held up so long that its decision is stale.
        deadline = now + int(self.timings.store_call * SECOND)
        _, lost = await self._call("write", self.store.write(writes, version, deadline))
        return version, lost

    async def scan(self, after: bytes, before: bytes, limit: int, *, open_only: bool) -> Page:
        self._require_up()
        return await self._call("scan", self.store.scan(after, before, limit, open_only=open_only))

    async def due(self, limit: int) -> Page:
        self._require_up()
        return await self._call("due", self.store.due(limit))

    async def put_note(self, name: str, value: str) -> bool:
        """Set a note, unless it has changed since it was last read here."""
        written = await self.store.put_note(name, value, self.notes.get(name))
        await self.refresh()
        return written

    async def refresh(self) -> None:
        """Read the store's time and notes."""
        _, notes = await self._call("notes", self.store.notes())
        identity = notes.get(IDENTITY, "")
        if not identity or self.identity not in ("", identity):
            raise StoreError("the store was emptied or replaced since this server started")
        self.identity, self.notes = identity, notes

    async def keep_watch(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT):
                    await self._suspect.wait()
            while not await self._beat():
                await asyncio.sleep(HEARTBEAT_WHILE_DOWN)

    async def _beat(self) -> bool:
        try:
            await self.refresh()
        except StoreError as error:
            if self.up:
                log.error("store_down", extra={"store": self.name, "cause": str(error)})
            self.up = False
        else:
            if not self.up:
                log.info("store_up", extra={"store": self.name})
            self.up = True
        self._suspect.clear()
        return self.up

    def _require_up(self) -> None:
        if not self.up:
            raise StoreError("the store is down")

    async def _call(self, name: str, call: Awaitable[Timed]) -> Timed:
        sent = time.monotonic()
        try:
            reply = await call
        except StoreError as error:
            self._observer.store_called(name, time.monotonic() - sent, False)
            if self.up and sent - self._last_warning > HEARTBEAT:
                self._last_warning = time.monotonic()
                log.warning("store_call_failed", extra={"store": self.name, "cause": str(error)})
            self._last_contact = float("-inf")
            self._suspect.set()
            raise
        received = time.monotonic()
        self._observer.store_called(name, received - sent, True)
        self.clock.sample(sent, reply[0], received)
        if received - self._last_contact > self.timings.longest_silence:
            self.serving_since = self.clock.now()
        self._last_contact = received
        return reply
