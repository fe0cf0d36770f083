"""Measures the queue inside gRPC by standing in it, and says whose new work to shed.

grpc.aio takes one call from its core every few turns of the event loop, and does not say how many
are waiting or since when. So the server sends itself a call now and then, as a marker.
"""

import asyncio
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Protocol

import grpc

# Shedding starts once the queue holds this much work and is this many seconds long. So a burst
# that is small or soon over is served whole.
LONGEST_QUEUE = 10_000
LONGEST_DELAY = 1.0
# In one round. Refusing a small call costs nearly as much as serving it, so more refusals would
# leave no time for useful work. The core drops what is left over.
MOST_REFUSED_CALLS = 2500

# In seconds: the least time from one marker to the next, and how long one is awaited.
INTERVAL = 0.25
PATIENCE = 60.0
# There is no such method. The answer to it comes through the same queue, and leaves no trace.
_MARKER = "/semel.Backlog/Marker"
# Writable even in a container whose root is read-only.
_SHARED_MEMORY = "/dev/shm"


class Backlog:
    """A round is the time that one marker spends in the queue. What leaves meanwhile was before it.

    Of a queue that is too long, LONGEST_QUEUE is served. The next round spreads its refusals out,
    so that they are made while the store works on what was admitted.
    """

    def __init__(self) -> None:
        self.calls = 0
        self._started: float | None = None
        self._offered = self._admitted = self._refused_calls = 0
        self._shares: Counter[str] = Counter()
        # If the last round was too long: the share of work that would have fitted, and whose.
        self._pace = 1.0
        self._paced: Collection[str] = ()

    def to_shed(self) -> Collection[str]:
        """The namespaces whose new work the next call may not start."""
        if self._refused_calls >= MOST_REFUSED_CALLS:
            return ()
        if self._admitted >= LONGEST_QUEUE and self._late():
            return self._busiest()
        return self._paced if self._admitted > self._pace * self._offered else ()

    def dequeued(self, offered: int, admitted: Mapping[str, int]) -> None:
        self.calls += 1
        if self._started is not None:
            self._offered += offered
            self._refused_calls += not admitted
            for namespace, units in admitted.items():
                self._admitted += units
                self._shares[namespace] += units

    @contextmanager
    def round(self) -> Iterator[None]:
        self._started = time.monotonic()
        try:
            yield
        finally:
            if self._offered > LONGEST_QUEUE and self._late():
                self._pace, self._paced = LONGEST_QUEUE / self._offered, self._busiest()
            else:
                self._paced = ()
            self._started = None
            self._offered = self._admitted = self._refused_calls = 0
            self._shares.clear()

    def _late(self) -> bool:
        assert self._started is not None
        return bool(self._paced) or time.monotonic() - self._started >= LONGEST_DELAY

    def _busiest(self) -> set[str]:
        """The namespaces that have had over half as much as the one that had most."""
        most = max(self._shares.values(), default=0)
        return {namespace for namespace, units in self._shares.items() if 2 * units > most}


class _HasBacklog(Protocol):
    backlog: Backlog


@asynccontextmanager
async def watch_backlog(
    server: grpc.aio.Server, address: str, admission: _HasBacklog, *, tls: bool
) -> AsyncIterator[None]:
    """Enter this after the server has bound `address`, and before it starts."""
    with ExitStack() as cleanup:
        if tls:
            # The server may hold no certificate that it would accept from a caller. It gets in
            # through a socket that only its own user can reach.
            parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
            private = cleanup.enter_context(TemporaryDirectory(prefix="semel-", dir=parent))
            address = f"unix:{private}/marker"
            server.add_insecure_port(address)
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(address, options) as channel:
            sending = asyncio.create_task(_send_markers(channel, admission.backlog))
            try:
                yield
            finally:
                sending.cancel()
                await asyncio.wait([sending])


async def _send_markers(channel: grpc.aio.Channel, backlog: Backlog) -> None:
    send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_MARKER)
    loop = asyncio.get_running_loop()
    calls = 0
    while True:
        started = loop.time()
        if calls != backlog.calls:
            calls = backlog.calls
            with backlog.round(), suppress(grpc.aio.AioRpcError):
                await send(b"", timeout=PATIENCE)
        await asyncio.sleep(started + INTERVAL - loop.time())
