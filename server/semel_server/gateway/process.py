"""Runs a `semel gateway` process, from start-up to drain."""

import asyncio
import gc
import logging
import resource
import signal
from contextlib import AsyncExitStack, suppress

import semel
from semel_server.core.errors import ConfigError
from semel_server.core.timings import Timings
from semel_server.gateway.grpc.server import GrpcGateway
from semel_server.gateway.http_gateway import HttpGateway
from semel_server.gateway.server import Gateway
from semel_server.gateway.settings import GatewaySettings
from semel_server.gateway.telemetry import relog_recording
from semel_server.gateway.timings import GatewayTimings
from semel_server.telemetry.logs import configure_logging


async def run(settings: GatewaySettings, server_timings: Timings) -> int:
    """Serve until a signal says to stop, then drain. Return how many results were abandoned."""
    writer = configure_logging(settings.log_level)
    # `gateway_serving` is the only place to learn a port that the system chose.
    logging.getLogger(Gateway.__module__).setLevel(logging.INFO)
    logging.getLogger("semel").addFilter(relog_recording)
    _allow_more_files()
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        address, tls = settings.address, None
        if settings.embeds_server:
            # It starts first and so stops last, after the gateway's results have been recorded.
            address, tls = await _start_server(settings, server_timings, stack), False
        client = semel.AsyncClient(
            address, namespace=settings.namespace, tls=tls, record_timeout=settings.record_timeout
        )
        kind = GrpcGateway if settings.is_grpc else HttpGateway
        await stack.enter_async_context(kind(settings, client, GatewayTimings(), writer))
        # SIGHUP too, as from a closed terminal: to die of it would leave keys unknown.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, stop.set)
        # Objects from start-up are never freed, and each request makes many short-lived ones.
        gc.freeze()
        gc.set_threshold(20_000)
        await stop.wait()
    return client.unrecorded().abandoned


async def _start_server(settings: GatewaySettings, timings: Timings, stack: AsyncExitStack) -> str:
    from semel_server.app.server import Server
    from semel_server.config import load

    flags: dict[str, object] = {
        "listen": settings.embedded,
        "ops_listen": "127.0.0.1:0",
        "namespaces": {settings.namespace: {}} if settings.namespace else None,
    }
    try:
        server = await stack.enter_async_context(Server(load(flags, {}), timings))
    except ConfigError as error:
        raise ConfigError(f"embedded: {error}. To use a running server, give --address") from None
    return server.address


def _allow_more_files() -> None:
    """Raise the limit on open files as far as it goes.

    A request takes two sockets, and a usual soft limit is 1,024.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own hard limit, which is "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
