"""Measures the queue inside gRPC, for `service.backlog`.

grpc.aio takes one call from its core every few turns of the event loop, and does not say how many
are waiting or since when. So the server sends itself a call now and then, and times its wait. That
call is also the only sign that the core has reached the bound that `core_memory` sets.

Without it, a flood of Batches would be dropped by the core, Completes and all.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from tempfile import TemporaryDirectory

import grpc

from semel_server.service.admission import Admission
from semel_server.service.backlog import Backlog

log = logging.getLogger(__name__)

# In seconds: the least and the most time from one marker to the next, and how long one is awaited.
INTERVAL = 0.25
LONGEST_INTERVAL = 5.0
PATIENCE = 60.0
# There is no such method. The answer to it comes through the same queue, and leaves no trace.
_MARKER = "/semel.Backlog/Marker"
# Writable even in a container whose root is read-only.
_SHARED_MEMORY = "/dev/shm"


@asynccontextmanager
async def watch_backlog(
    server: grpc.aio.Server, address: str, admission: Admission, *, tls: bool
) -> AsyncIterator[None]:
    """Enter this after the server has bound `address`, and before it starts."""
    with ExitStack() as cleanup:
        if tls:
            # The server may hold no certificate that it would accept from a caller. It gets in
            # through a socket that only its own user can reach.
            parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
            try:
                private = cleanup.enter_context(TemporaryDirectory(prefix="semel-", dir=parent))
            except OSError:
                log.warning("queue_unwatched", extra={"cause": "no directory is writable"})
                yield
                return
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
    calls, last_sent, was_refused = 0, loop.time(), False
    while True:
        started = loop.time()
        if calls != backlog.calls or started - last_sent > LONGEST_INTERVAL:
            calls, last_sent = backlog.calls, started
            with backlog.round():
                ending = await send(b"", timeout=PATIENCE).code()
            refused = ending is grpc.StatusCode.RESOURCE_EXHAUSTED
            if refused and not was_refused:
                log.warning("memory_short")
            was_refused = refused
        await asyncio.sleep(started + INTERVAL - loop.time())
