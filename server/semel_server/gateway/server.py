"""Starts a gateway and drains it, whichever protocol it serves."""

import asyncio
import logging
import ssl
from abc import abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

import semel
from semel_server.app.lifetime import Lifetime
from semel_server.app.ops_port import PLAIN, OpsPage, OpsServer, ok
from semel_server.core.errors import ConfigError
from semel_server.gateway import callers
from semel_server.gateway.budget import Budget
from semel_server.gateway.callers import AccountReader
from semel_server.gateway.exchange import Exchange, Traffic
from semel_server.gateway.jwt_keys import JwtKeys
from semel_server.gateway.reconciling.answers import MessageOf
from semel_server.gateway.reconciling.beside import reconciling
from semel_server.gateway.settings import GatewaySettings
from semel_server.gateway.telemetry import Telemetry
from semel_server.gateway.timings import GatewayTimings
from semel_server.rpc.transport import bind
from semel_server.telemetry.logs import LogWriter

log = logging.getLogger(__name__)


class Port(Protocol):
    """The methods of an HTTP or gRPC listener that the drain uses."""

    def close(self) -> None: ...
    async def until_idle(self, seconds: float) -> None: ...
    async def abort(self) -> None: ...


class Gateway(Lifetime):
    """The base of the HTTP and gRPC gateways. It serves inside `async with`, and then drains.

    With no `writer`, it logs no request.
    """

    _listener: Port
    # What a reconciler needs: to reach an endpoint on an HTTPS upstream, or to answer in gRPC.
    _upstream_context: ssl.SSLContext | None = None
    _message_of: MessageOf | None = None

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
        pages: dict[str, OpsPage] = {
            "/healthz": ok,
            "/readyz": self._readiness,
            "/metrics": self._telemetry.page,
        }
        ops = OpsServer(bind("ops_listen", settings.ops_listen), pages)
        cleanup.callback(ops.close)
        self.ops_address = ops.address

        # This waits for results that are still being recorded, so it comes after the drain.
        cleanup.push_async_callback(self.client.close)
        await self._prepare(await self._caller())
        await self.check_client()
        metrics = self._telemetry.reconcilers
        await cleanup.enter_async_context(
            reconciling(settings, self.client, metrics, self._upstream_context, self._message_of)
        )
        host = settings.listen.rpartition(":")[0] or "0.0.0.0"
        self.address = f"{host}:{await self._listen()}"
        cleanup.push_async_callback(self._drain)
        self.ready = True
        log.info(
            "gateway_serving",
            extra={
                "listen": self.address,
                "ops_listen": self.ops_address,
                "upstream": settings.upstream,
                "observing": [name for name, it in settings.protections.items() if it.observe],
            },
        )

    @abstractmethod
    async def _prepare(self, caller: AccountReader) -> None:
        """Make the routes, the way to the upstream, and `_listener`."""

    @abstractmethod
    async def _listen(self) -> int:
        """Begin to serve, and return the port."""

    async def check_client(self) -> None:
        """Make one call to Semel at start, and raise ConfigError if it is refused.

        A wrong address, token or namespace would otherwise show as a 503 for every payment.
        """
        try:
            async with asyncio.timeout(self._timings.first_call):
                await self.client.lookup("start", scope="semel-gateway")
        except (semel.AuthError, semel.UnknownNamespaceError, semel.InvalidArgumentError) as error:
            raise ConfigError(f"address, namespace or SEMEL_TOKEN: {error}") from None
        except (semel.SemelError, TimeoutError):
            log.warning("semel_unavailable", extra={"advice": "check --address"})

    async def _caller(self) -> AccountReader:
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

    def _keep_running(self, loop: Coroutine[Any, Any, None]) -> None:
        self._cleanup.callback(asyncio.create_task(loop).cancel)

    async def _drain(self) -> None:
        log.info("gateway_draining", extra={"late_answers_due": len(self._traffic.late)})
        self.ready = False
        self._listener.close()
        routes = self.settings.protections.values()
        await self._listener.until_idle(self._timings.drain_unprotected)
        self._cancel(lambda it: it.forwarded and not it.keyed)
        await self._listener.until_idle(max(it.wait + it.upstream_timeout for it in routes))
        self._cancel(lambda it: it.forwarded and not it.attempt)
        # A late answer has its own deadline. Only a stream can outlast this, and ends as unknown.
        await self._listener.until_idle(
            max(it.upstream_deadline - it.upstream_timeout for it in routes)
        )
        await self._listener.abort()

    def _cancel(self, which: Callable[[Exchange], bool]) -> None:
        for exchange, task in self._traffic.in_flight.items():
            if task and which(exchange):
                task.cancel()

    def _readiness(self) -> tuple[int, str, bytes]:
        """The `/readyz` page.

        It depends on neither Semel nor the upstream: without one, the other still has answers.
        """
        return (200, PLAIN, b"ready\n") if self.ready else (503, PLAIN, b"not ready\n")
