"""Counts open records when a scrape asks, so that a server nobody watches scans nothing."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from semel_server.core.errors import StoreError
from semel_server.service.routes import Route
from semel_server.service.survey import Census, Scanner, take_census

# In seconds. A scrape that would wait longer gets the last counts.
_PATIENCE = 1.0
# Counts are reused for this many times as long as they took, up to _MAX_REUSE seconds.
_REUSE = 10
_MAX_REUSE = 60.0


class OpenRecords:
    """Counts each namespace's open records for `/metrics`, and reuses recent counts."""

    def __init__(self, scanner: Scanner, routes: Mapping[str, Route]) -> None:
        self._scanner = scanner
        self._routes = routes
        self._loop = asyncio.get_running_loop()
        self._latest: dict[str, Census] = {}
        self._counting: asyncio.Task[None] | None = None
        self._fresh_until = 0.0
        self._closed = False

    def by_namespace(self) -> dict[str, Census]:
        """The latest counts. A namespace whose store is down is left out.

        It blocks on the event loop, so call it from another thread.
        """
        with contextlib.suppress(TimeoutError):
            if not self._closed:
                asyncio.run_coroutine_threadsafe(self._refresh(), self._loop).result(_PATIENCE)
        return self._latest.copy()

    async def close(self) -> None:
        self._closed = True
        if self._counting is not None:
            self._counting.cancel()
            await asyncio.wait([self._counting])

    async def _refresh(self) -> None:
        if self._counting is None or self._counting.done():
            if self._closed or time.monotonic() < self._fresh_until:
                return
            self._counting = asyncio.create_task(self._count())
        await asyncio.wait([self._counting], timeout=_PATIENCE)

    async def _count(self) -> None:
        started = time.monotonic()
        # A reload changes the routes in place.
        local = {name: route for name, route in self._routes.items() if not route.remote}
        self._latest = {name: it for name, it in self._latest.items() if name in local}
        for name, route in local.items():
            try:
                self._latest[name] = await take_census(
                    self._scanner, route.engine.link, route.policy
                )
            except StoreError:
                self._latest.pop(name, None)
        ended = time.monotonic()
        self._fresh_until = ended + min(_REUSE * (ended - started), _MAX_REUSE)
