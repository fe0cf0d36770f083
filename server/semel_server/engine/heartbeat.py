"""Opens a store, and keeps a server's link to it up to date."""

import asyncio
import contextlib
import logging

from semel_server.core.errors import ConfigError, StoreError
from semel_server.engine.background_loops import BackgroundLoops
from semel_server.engine.store_link import StoreLink
from semel_server.stores.base import GoneError, Opened, OutageError
from semel_server.trust.marks import first_kept_writer

log = logging.getLogger(__name__)


class Heartbeat:
    """`Routing` runs one for each store, from `start` to `stop`, whether the store is up or not."""

    def __init__(self, link: StoreLink) -> None:
        self.opened: Opened | None = None
        self._link = link
        self._timings = link.timings
        self._loops: BackgroundLoops | None = None
        self._first_kept = 0

    async def start(self) -> None:
        """Returns once the store can grant keys, or it is clear that it cannot yet.

        Raises ConfigError for a mistake in the settings.
        """
        link, monotonic = self._link, self._link.machine.monotonic
        try:
            self.opened = link.opened = await link.store.open()
        except OutageError as error:
            await link.stay_down(error)
        except ConfigError:
            await link.store.close()
            raise
        else:
            deadline = monotonic() + self._timings.settling + self._timings.store_call
            while await self._beat() and self._is_settling() and monotonic() < deadline:
                await asyncio.sleep(self._timings.heartbeat_while_down / 2)
        self._loops = BackgroundLoops(self._watch, *[self._testify] * link.has_witness)

    async def stop(self) -> None:
        if self._loops is not None:
            await self._loops.stop()
            await self._link.testify()
        await self._link.store.close()

    async def _watch(self) -> None:
        link, timers = self._link, self._link.timers
        while True:
            if link.up and not link.view.refusal:
                await timers.heartbeat.sleep(self._timings.heartbeat, unless=link.suspect)
            else:
                await timers.heartbeat_while_down.sleep(self._timings.heartbeat_while_down)
            if await self._beat():
                await self._forget_old_marks()

    async def _beat(self) -> bool:
        link = self._link
        try:
            self.opened = self.opened or await link.store.open()
            await link.refresh(routine=not link.suspect.is_set())
        except ConfigError as error:
            if not isinstance(error, OutageError) and link.cause not in str(error):
                log.error("store_down", extra={"store": link.name, "cause": str(error)})
            await link.stay_down(error)
        except StoreError as error:
            if isinstance(error, GoneError) and not link.stops_on_loss:
                self.opened = None
            await link.stay_down(error)
        else:
            link.news_for_witness.set()
        link.suspect.clear()
        return link.up

    def _is_settling(self) -> bool:
        return not (self._link.trust.has_granted or self._link.finding)

    async def _forget_old_marks(self) -> None:
        """One try in each generation. What it misses, the next removes.

        It keeps one generation more than the store needs, because the call may land on a standby
        that has every record and has not yet heard of the latest generation.
        """
        first_kept = first_kept_writer(self._link.trust.standing.generation - 1)
        if first_kept != self._first_kept and not self._link.finding:
            self._first_kept = first_kept
            with contextlib.suppress(StoreError):
                await self._link.store.forget_marks(first_kept)

    async def _testify(self) -> None:
        """Off the path of a call, so the witness may lag the last few replies."""
        link = self._link
        while True:
            await link.news_for_witness.wait()
            link.news_for_witness.clear()
            await link.testify()
            await asyncio.sleep(self._timings.witness_interval)
