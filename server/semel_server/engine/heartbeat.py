"""Opens a store, and keeps a server's link to it up to date."""

import asyncio
import contextlib
import logging
import time

from semel_server.core.errors import ConfigError, StoreError
from semel_server.engine.background_loops import BackgroundLoops
from semel_server.engine.store_link import StoreLink
from semel_server.engine.trail import first_kept_writer
from semel_server.stores.base import GoneError, Opened, OutageError

log = logging.getLogger(__name__)


class Heartbeat:
    """`Routing` runs one for each store, from `start` to `stop`, whether the store is up or not."""

    def __init__(self, link: StoreLink) -> None:
        self.opened: Opened | None = None
        self._link = link
        self._timings = link.timings
        self._loops: BackgroundLoops | None = None
        self._last_commit = float("-inf")
        self._first_kept = 0

    async def start(self) -> None:
        """Returns once the store can grant keys, or it is clear that it cannot yet.

        Raises ConfigError for a mistake in the settings.
        """
        link = self._link
        try:
            self.opened = await link.store.open()
        except OutageError as error:
            await self._stay_down(error)
        except ConfigError:
            await link.store.close()
            raise
        else:
            link.guard.starts_with(self.opened)
            deadline = time.monotonic() + self._timings.settling + self._timings.store_call
            while await self._beat() and self._is_settling() and time.monotonic() < deadline:
                await asyncio.sleep(self._timings.heartbeat_while_down / 2)
        self._loops = BackgroundLoops(self._watch, self._pulse, self._testify)

    async def stop(self) -> None:
        if self._loops is not None:
            await self._loops.stop()
            await self._link.guard.testify()
        await self._link.store.close()

    async def _watch(self) -> None:
        link = self._link
        while True:
            if link.up and not link.view.refusal:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._timings.heartbeat):
                        await link.suspect.wait()
            else:
                await asyncio.sleep(self._timings.heartbeat_while_down)
            await self._beat()

    async def _beat(self) -> bool:
        link = self._link
        try:
            self.opened = self.opened or await link.store.open()
            await link.refresh()
        except ConfigError as error:
            if not isinstance(error, OutageError) and link.cause not in str(error):
                log.error("store_down", extra={"store": link.name, "cause": str(error)})
            await self._stay_down(error)
        except GoneError:
            if not link.stops_on_loss:
                self.opened = None
        except StoreError as error:
            await self._stay_down(error)
        else:
            await link.guard.claim_address(link.standing)
        link.suspect.clear()
        return link.up

    async def _stay_down(self, error: ConfigError | StoreError) -> None:
        self._link.fail(error)
        await self._link.guard.ask_witness_alone()
        self._link.hear_of_voids()

    def _is_settling(self) -> bool:
        return not (self._link.guard.settled or self._link.finding)

    async def _pulse(self) -> None:
        """Leave marks while idle too, to notice the loss of others' writes and to outrun clones."""
        link = self._link
        while True:
            idle = time.monotonic() - self._last_commit > self._timings.heartbeat / 2
            if link.up and link.guard.settled and not link.finding:
                with contextlib.suppress(StoreError):
                    await self._forget_old_marks()
                    if idle:
                        await link.mark()
            await asyncio.sleep(self._timings.heartbeat)

    async def _forget_old_marks(self) -> None:
        """One try in each generation. What it misses, the next removes."""
        first_kept = first_kept_writer(self._link.standing.generation)
        if first_kept != self._first_kept:
            self._first_kept = first_kept
            await self._link.store.forget_marks(first_kept)

    async def _testify(self) -> None:
        """Off the path of a call, so the witness may lag the last few replies."""
        while True:
            await self._link.committed.wait()
            self._link.committed.clear()
            self._last_commit = time.monotonic()
            await self._link.guard.testify()
            await asyncio.sleep(self._timings.witness_interval)
