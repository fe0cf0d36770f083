"""Puts a gateway together, starts it and drains it."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Coroutine
from typing import Any

import semel
from semel_server.app.lifetime import Lifetime
from semel_server.app.ops_port import PLAIN, OpsServer, Page
from semel_server.config.certificates import keep_loaded
from semel_server.core.errors import ConfigError
from semel_server.gateway import callers
from semel_server.gateway.app import GatewayApp
from semel_server.gateway.budget import Budget
from semel_server.gateway.insides.connection import Bounds
from semel_server.gateway.insides.listener import Listener
from semel_server.gateway.jwt_keys import JwtKeys
from semel_server.gateway.reconciling.beside import reconciling
from semel_server.gateway.routes import Caller, Route, make_routes
from semel_server.gateway.settings import GatewaySettings
from semel_server.gateway.telemetry import Telemetry
from semel_server.gateway.timings import GatewayTimings
from semel_server.gateway.transit import Traffic, Transit
from semel_server.gateway.upstream import Upstream, upstream_context
from semel_server.rpc.transport import bind
from semel_server.telemetry.logs import LogWriter

log = logging.getLogger(__name__)


class Gateway(Lifetime):
    """Serves inside `async with`, and drains at its end. With no `writer`, it logs no request."""

    def __init__(
        self,
        settings: GatewaySettings,
        client: semel.AsyncClient,
        timings: GatewayTimings,
        writer: LogWriter | None = None,
    ) -> None:
        self.settings = settings
        self.client = client
        self.ready = False
        self._timings = timings
        budget = Budget(settings.max_buffered)
        self._traffic = Traffic(budget, settings.client_timeout, settings.max_connections)
        self._telemetry = Telemetry(writer, self._traffic, client)

    async def _start(self) -> None:
        settings, cleanup = self.settings, self._cleanup
        bound = cleanup.enter_context(bind("listen", settings.listen))
        host = settings.listen.rpartition(":")[0] or "0.0.0.0"
        self.address = f"{host}:{bound.getsockname()[1]}"
        pages: dict[str, Page] = {
            "/healthz": lambda: (200, PLAIN, b"ok\n"),
            "/readyz": self._readiness,
            "/metrics": self._telemetry.page,
        }
        ops = OpsServer(bind("ops_listen", settings.ops_listen), pages)
        cleanup.callback(ops.close)
        self.ops_address = ops.address

        # This waits for results that are still being recorded, so it comes after the drain.
        cleanup.push_async_callback(self.client.close)
        upstream_tls = self._upstream_tls()
        upstream = Upstream(settings.upstream, upstream_tls, self._timings)
        cleanup.push_async_callback(upstream.close)
        self._routes = self.routes(upstream, await self._caller())
        self._app = GatewayApp(settings, self._routes, self._traffic, self._telemetry)
        report = self._telemetry.unread_request
        bounds = Bounds(settings.max_connections, settings.client_timeout, self._timings, report)
        self._listener = Listener(self._app, bounds)
        self._telemetry.connections = self._listener.connections
        tls = self._own_tls()
        await self.check_client()
        await cleanup.enter_async_context(
            reconciling(settings, self.client, self._telemetry.reconcilers, upstream_tls)
        )
        self._keep_running(self._sweep())
        await self._listener.open(bound, tls)
        cleanup.push_async_callback(self._drain)
        self.ready = True
        log.info(
            "gateway_serving",
            extra={
                "listen": self.address,
                "ops_listen": self.ops_address,
                "upstream": settings.upstream,
                "observing": [route.name for route in self._routes if route.protection.observe],
            },
        )

    def routes(self, upstream: Upstream, caller: Caller) -> list[Route]:
        return make_routes(self.settings, self.client, upstream, caller, self._timings)

    async def check_client(self) -> None:
        """A wrong address, token or namespace would otherwise show as a 503 for every payment."""
        try:
            async with asyncio.timeout(self._timings.first_call):
                await self.client.lookup("start", scope="semel-gateway")
        except (semel.AuthError, semel.UnknownNamespaceError, semel.InvalidArgumentError) as error:
            raise ConfigError(f"address, namespace or SEMEL_TOKEN: {error}") from None
        except (semel.SemelError, TimeoutError):
            log.warning("semel_unavailable", extra={"advice": "check --address"})

    async def _caller(self) -> Caller:
        settings = self.settings
        if settings.caller_header:
            return callers.HeaderCaller(settings.caller_header)
        if settings.caller_api_key:
            return callers.ApiKeyCaller(settings.caller_api_key)
        if settings.caller_jwt and settings.jwt_issuer:
            keys = JwtKeys(settings.caller_jwt, self._timings)
            await keys.open()
            self._keep_running(keys.follow())
            return callers.JwtCaller(
                keys, settings.jwt_issuer, settings.jwt_audience, settings.jwt_claim
            )
        return callers.single_tenant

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

    def _keep_running(self, loop: Coroutine[Any, Any, None]) -> None:
        self._cleanup.callback(asyncio.create_task(loop).cancel)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self._timings.sweep)
            for connection in self._listener.connections():
                try:
                    connection.sweep(self._timings.sweep)
                except Exception:  # One connection must not end every other's time limits.
                    log.exception("sweep_failed")

    async def _drain(self) -> None:
        log.info("gateway_draining", extra={"late_answers_due": len(self._traffic.late)})
        self.ready = False
        self._listener.close()
        routes = [route.protection for route in self._routes]
        await self._listener.until_idle(self._timings.drain_unprotected)
        self._cancel(lambda transit: transit.forwarded and not transit.keyed)
        await self._listener.until_idle(max(it.wait + it.upstream_timeout for it in routes))
        self._cancel(lambda transit: transit.forwarded and not transit.attempt)
        # A late answer has its own deadline. Only a stream can outlast this, and ends as unknown.
        await self._listener.until_idle(
            max(it.upstream_deadline - it.upstream_timeout for it in routes)
        )
        await self._listener.abort()

    def _cancel(self, which: Callable[[Transit], bool]) -> None:
        for transit, task in self._app.in_flight.items():
            if task and which(transit):
                task.cancel()

    def _readiness(self) -> tuple[int, str, bytes]:
        """Neither Semel nor the upstream plays a part: without one, the other still has answers."""
        return (200, PLAIN, b"ready\n") if self.ready else (503, PLAIN, b"not ready\n")
