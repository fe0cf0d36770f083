"""The gateway of an HTTP service."""

import asyncio
import logging
import ssl

from semel_server.config.certificates import keep_loaded
from semel_server.gateway.app import GatewayApp
from semel_server.gateway.callers import AccountReader
from semel_server.gateway.insides.connection import ConnectionLimits
from semel_server.gateway.insides.listener import Listener
from semel_server.gateway.routes import HttpRoute, make_routes
from semel_server.gateway.server import Gateway
from semel_server.gateway.upstream import Upstream, upstream_context
from semel_server.rpc.transport import bind

log = logging.getLogger(__name__)


class HttpGateway(Gateway):
    _listener: Listener

    async def _prepare(self, caller: AccountReader) -> None:
        settings = self.settings
        self._bound = self._cleanup.enter_context(bind("listen", settings.listen))
        self._upstream_context = self._upstream_tls()
        upstream = Upstream(settings.upstream, self._upstream_context, self._timings)
        self._cleanup.push_async_callback(upstream.close)
        app = GatewayApp(settings, self.routes(upstream, caller), self._traffic, self._telemetry)
        report = self._telemetry.unread_request
        bounds = ConnectionLimits(
            settings.max_connections,
            settings.client_timeout,
            self._timings,
            report,
            app.cors_headers,
        )
        self._listener = Listener(app, bounds)
        self._telemetry.connections = self._listener.connections
        self._tls = self._own_tls()

    async def _listen(self) -> int:
        self._keep_running(self._sweep())
        await self._listener.open(self._bound, self._tls)
        return int(self._bound.getsockname()[1])

    def routes(self, upstream: Upstream, caller: AccountReader) -> list[HttpRoute]:
        return make_routes(self.settings, self.client, upstream, caller, self._timings)

    def _upstream_tls(self) -> ssl.SSLContext | None:
        settings = self.settings
        if not settings.upstream.startswith("https:"):
            return None
        context = upstream_context(settings.upstream_ca)
        if (cert := settings.upstream_cert) and (key := settings.upstream_key):
            watcher = keep_loaded("upstream", context, cert, key)
            self._keep_running(watcher.follow(self._timings.sweep))
        return context

    def _own_tls(self) -> ssl.SSLContext | None:
        if (cert := self.settings.listen_cert) and (key := self.settings.listen_key):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._keep_running(
                keep_loaded("listen", context, cert, key).follow(self._timings.sweep)
            )
            return context
        return None

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self._timings.sweep)
            for connection in self._listener.connections():
                try:
                    connection.sweep(self._timings.sweep)
                except Exception:  # One connection must not end every other's time limits.
                    log.exception("sweep_failed")
