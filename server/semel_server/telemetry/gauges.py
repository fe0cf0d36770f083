"""Reads the store when a scrape asks, so that a server nobody watches scans nothing."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Generic, TypeVar

from semel_server.core import codec
from semel_server.core.errors import StoreError
from semel_server.core.record import Record
from semel_server.service.reach import Reach
from semel_server.service.routes import Route
from semel_server.service.survey import Scanner, estimate, take_census

T = TypeVar("T")

# In seconds. A scrape that would wait longer gets the last values.
_PATIENCE = 1.0
# Values are reused for this many times as long as they took, up to _MAX_REUSE seconds.
_REUSE = 10
_MAX_REUSE = 60.0
# A namespace's size changes slowly, so it is reused for this many seconds.
_SIZE_REUSE = 600.0


class StoreGauges:
    """The sources of the gauges that describe the whole store."""

    def __init__(self, scanner: Scanner, routes: Mapping[str, Route]) -> None:
        self.open_records = _Measurement(scanner, routes, take_census, 0.0)
        self.stored_bytes = _Measurement(scanner, routes, _estimate_bytes, _SIZE_REUSE)

    async def close(self) -> None:
        await asyncio.gather(self.open_records.close(), self.stored_bytes.close())


async def _estimate_bytes(scanner: Scanner, reach: Reach) -> int:
    def size_of(record: Record | None, now: int) -> int:
        return len(codec.encode(b"", record)) if record else 0

    by_size, _ = await estimate(scanner, reach, size_of)
    if reach.missing:
        raise StoreError("a part of the size would pass for the whole")
    return sum(size * records for size, records in by_size.items())


class _Measurement(Generic[T]):
    """Measures each namespace, and reuses a complete answer for at least `min_reuse` seconds."""

    def __init__(
        self,
        scanner: Scanner,
        routes: Mapping[str, Route],
        measure: Callable[[Scanner, Reach], Awaitable[T]],
        min_reuse: float,
    ) -> None:
        self._scanner = scanner
        self._routes = routes
        self._measure = measure
        self._min_reuse = min_reuse
        self._loop = asyncio.get_running_loop()
        self._latest: dict[str, T] = {}
        self._measuring: asyncio.Task[None] | None = None
        self._fresh_until = 0.0
        self._closed = False

    def by_namespace(self) -> dict[str, T]:
        """The latest values. A namespace whose store was down is left out.

        It blocks on the event loop, so call it from another thread.
        """
        with contextlib.suppress(TimeoutError):
            if not self._closed and time.monotonic() >= self._fresh_until:
                asyncio.run_coroutine_threadsafe(self._refresh(), self._loop).result(_PATIENCE)
        return self._latest.copy()

    async def close(self) -> None:
        self._closed = True
        if self._measuring is not None:
            self._measuring.cancel()
            await asyncio.wait([self._measuring])

    async def _refresh(self) -> None:
        if self._measuring is None or self._measuring.done():
            if self._closed or time.monotonic() < self._fresh_until:
                return
            self._measuring = asyncio.create_task(self._measure_all())
        await asyncio.wait([self._measuring], timeout=_PATIENCE)

    async def _measure_all(self) -> None:
        started = time.monotonic()
        # A reload changes the routes in place.
        local = {name: route for name, route in self._routes.items() if not route.remote}
        self._latest = {name: it for name, it in self._latest.items() if name in local}
        min_reuse = self._min_reuse
        for name, route in local.items():
            try:
                self._latest[name] = await self._measure(self._scanner, Reach(route))
            except StoreError:
                self._latest.pop(name, None)
                min_reuse = 0.0
        ended = time.monotonic()
        self._fresh_until = ended + max(min_reuse, min(_REUSE * (ended - started), _MAX_REUSE))
