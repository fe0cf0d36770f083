"""The gateway's gRPC port."""

import asyncio
import ssl

import grpc

from semel_server.config.certificates import keep_loaded
from semel_server.core.limits import DAY, SECOND
from semel_server.gateway.exchange import Traffic
from semel_server.gateway.headers import MAX_HEAD_BYTES
from semel_server.gateway.settings import GatewaySettings
from semel_server.gateway.timings import GatewayTimings
from semel_server.rpc.tls import Certificates
from semel_server.rpc.transport import add_port

# In seconds. The drain ends every call sooner, by its own steps.
_ENDLESS = 3 * DAY / SECOND


class GrpcListener:
    """Accepts callers once it is open, and gives each of their calls to `handler`."""

    def __init__(
        self,
        settings: GatewaySettings,
        handler: grpc.GenericRpcHandler,
        traffic: Traffic,
        timings: GatewayTimings,
    ) -> None:
        self._address = settings.listen
        self._traffic = traffic
        self._linger = timings.linger
        self._credentials = None
        if (cert := settings.listen_cert) and (key := settings.listen_key):
            # This checks the files first, so that an error names the gateway's own settings.
            keep_loaded("listen", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), cert, key)
            self._credentials = Certificates(cert, key, None).credentials()
        self._handler = handler
        self._options = {
            # On by default, which lets a second server bind a taken port in silence.
            "grpc.so_reuseport": 0,
            "grpc.max_receive_message_length": min(settings.max_buffered // 4, 2**31 - 1),
            "grpc.max_metadata_size": MAX_HEAD_BYTES,
            "grpc.absolute_max_metadata_size": MAX_HEAD_BYTES,
            "grpc.max_connection_idle_ms": int(timings.client_idle * 1000),
            # Callers ping as often as their service allows, and the gateway cannot know how often.
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 1000,
        }

    async def open(self) -> int:
        """Start to accept calls, and return the port."""
        self._server = grpc.aio.server(handlers=[self._handler], options=[*self._options.items()])
        port = add_port(self._server, self._address, self._credentials)
        await self._server.start()
        return port

    def close(self) -> None:
        """Accept no more calls."""
        self._stopped = asyncio.create_task(self._server.stop(_ENDLESS))

    async def until_idle(self, seconds: float) -> None:
        """Wait for the last replies to be sent, and for calls whose callers have left."""
        loop = asyncio.get_running_loop()
        deadline = idle_until = loop.time() + seconds
        while loop.time() < min(deadline, idle_until):
            if self._traffic.in_flight:
                idle_until = deadline
            elif self._stopped.done():
                return
            else:  # Only a caller that does not take its reply, or close its connection, is left.
                idle_until = min(idle_until, loop.time() + self._linger)
            await asyncio.sleep(0.02)

    async def abort(self) -> None:
        """End every call and connection that is left."""
        tasks = list(filter(None, self._traffic.in_flight.values()))
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._server.stop(None)
        await self._stopped
