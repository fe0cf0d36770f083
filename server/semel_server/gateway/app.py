"""The ASGI app that every request enters."""

import asyncio
import time
from collections.abc import Sequence

from semel.asgi import Receive, Scope, Send
from semel_server.gateway.budget import Budget, Share
from semel_server.gateway.headers import RequestHeaders
from semel_server.gateway.problems import GatewayProblem, Refused
from semel_server.gateway.proxy import CutShort
from semel_server.gateway.routes import Route, route_for
from semel_server.gateway.settings import GatewaySettings
from semel_server.gateway.telemetry import Telemetry
from semel_server.gateway.transit import TRANSIT, NoRoom, Transit


class GatewayApp:
    """Cleans a request's headers, hands it to its route, and accounts for it."""

    def __init__(
        self,
        settings: GatewaySettings,
        routes: Sequence[Route],
        budget: Budget,
        telemetry: Telemetry,
    ) -> None:
        self.in_flight: dict[Transit, asyncio.Task[object] | None] = {}
        self._settings = settings
        self._routes = routes
        self._budget = budget
        self._telemetry = telemetry
        self._headers = RequestHeaders(settings.believed, settings.caller_header)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["client"] is None:
            return  # It was reset before it was accepted.
        began = time.perf_counter()
        scope["headers"] = self._headers.clean(
            scope["headers"], scope["client"][0], scope["scheme"]
        )
        route = route_for(self._routes, scope["method"], scope["path"])
        share = Share(self._budget)
        transit = Transit(
            scope, receive, send, share, route.protection.max_body, self._settings.client_timeout
        )
        scope[TRANSIT] = transit
        self.in_flight[transit] = asyncio.current_task()
        try:
            await self._serve(route, scope, transit)
        except Refused as refused:
            await transit.refuse(refused)
        except CutShort as error:
            transit.cause = str(error)
            transit.connection.cut()
        except asyncio.CancelledError:
            transit.cause = "drained"
            transit.connection.cut()
        except Exception:
            transit.status = transit.status or 500  # as uvicorn will answer
            raise
        finally:
            del self.in_flight[transit], scope[TRANSIT]
            share.give_back(share.size)
            self._telemetry.request(route.name, scope, transit, time.perf_counter() - began)

    async def _serve(self, route: Route, scope: Scope, transit: Transit) -> None:
        # A request outlives a client that hangs up, so the limit on connections does not bound it.
        if len(self.in_flight) > self._settings.max_connections:
            raise Refused(GatewayProblem.BUSY, "It has too many requests in progress.")
        try:
            await route.app(scope, transit.receive, transit.send)
        except NoRoom:
            if not route.protection.observe:
                raise
            await route.proxy(scope, transit.receive, transit.send)
