"""The gateway's port: uvicorn's connections and request tasks, without uvicorn's own server."""

import asyncio
import socket
import ssl
from typing import Any

import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from semel.asgi import App
from semel_server.gateway.insides import require
from semel_server.gateway.insides.connection import ClientConnection, ConnectionLimits

_BACKLOG = 2048


class Listener:
    """Accepts clients once it is open, and runs `app` for each of their requests."""

    def __init__(self, app: App, bounds: ConnectionLimits) -> None:
        self._bounds = bounds
        self._state = ServerState()
        self._config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=int(bounds.timings.client_idle) + 1,
            # Or else a request could inherit the attempt of the one before it on its connection.
            reset_contextvars=True,
        )
        _check_names(self._config)

    async def open(self, bound: socket.socket, tls: ssl.SSLContext | None) -> None:
        # Connections inherit this. It ends a quiet stream whose client has vanished.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._server = await asyncio.get_running_loop().create_server(
            lambda: ClientConnection(self._config, self._state, self._bounds),
            sock=bound,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=self._bounds.client_timeout if tls else None,
        )

    def close(self) -> None:
        """Accept no more clients."""
        self._server.close()

    def connections(self) -> list[ClientConnection]:
        return [it for it in list(self._state.connections) if isinstance(it, ClientConnection)]

    async def until_idle(self, seconds: float) -> None:
        """Close each connection after its response, and wait for requests whose client left."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while (self._state.connections or self._state.tasks) and loop.time() < deadline:
            for connection in self.connections():
                connection.shutdown()
            await asyncio.sleep(0.02)

    async def abort(self) -> None:
        """End every request and connection that is left."""
        for task in self._state.tasks:
            task.cancel()
        await asyncio.gather(*self._state.tasks, return_exceptions=True)
        for connection in self.connections():
            connection.transport.abort()


def _check_names(config: uvicorn.Config) -> None:
    """Parse a request with uvicorn's protocol, and check each name that `ClientConnection` uses."""
    state = ServerState()
    require("uvicorn", state, "connections tasks")
    protocol: Any = HttpToolsProtocol(config, state, {})
    require(
        "uvicorn",
        protocol,
        "connections transport flow parser pipeline scope headers cycle expect_100_continue"
        " shutdown _unset_keepalive_if_required _start_asgi_task on_message_begin on_header"
        " on_headers_complete on_body on_message_complete",
    )
    require("httptools", protocol.parser, "feed_data get_method get_http_version should_upgrade")
    require("uvicorn", FlowControl(asyncio.Transport()), "read_paused")
    protocol._start_asgi_task = lambda *_: None
    protocol.parser.feed_data(b"GET / HTTP/1.1\r\n\r\n")
    require("uvicorn", protocol, "url")
    require(
        "uvicorn",
        protocol.cycle,
        "transport keep_alive disconnected message_event response_started response_complete"
        " waiting_for_100_continue chunked_encoding expected_content_length",
    )
