"""The ASGI app that every request enters."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial

from semel.asgi import Receive, Scope, Send
from semel_server.gateway.exchange import Traffic
from semel_server.gateway.headers import RawHeaders, RequestHeaders
from semel_server.gateway.insides.connection import ARRIVAL
from semel_server.gateway.problems import GatewayProblem, Refused
from semel_server.gateway.proxy import CutShort
from semel_server.gateway.routes import HttpRoute, route_for
from semel_server.gateway.settings import GatewaySettings
from semel_server.gateway.telemetry import Telemetry
from semel_server.gateway.transit import TRANSIT, Transit

log = logging.getLogger(__name__)


class GatewayApp:
    """Cleans a request's headers, hands it to its route, and logs and counts it."""

    def __init__(
        self,
        settings: GatewaySettings,
        routes: Sequence[HttpRoute],
        traffic: Traffic,
        telemetry: Telemetry,
    ) -> None:
        self._routes = routes
        self._traffic = traffic
        self._telemetry = telemetry
        self._headers = RequestHeaders(settings.believed, settings.caller_header)

    def cors_headers(self, scope: Scope) -> RawHeaders:
        """The CORS headers for a refusal of this request, by the app or by its connection."""
        return route_for(self._routes, scope["method"], scope["path"]).cors_headers(scope)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["client"] is None:
            return  # It was reset before it was accepted.
        # The connection keeps its scope until the next request, and must not keep the result too.
        arrival = scope.pop(ARRIVAL)
        headers = self._headers.clean(scope["headers"], scope["client"][0], scope["scheme"])
        scope = {**scope, "headers": headers}
        route = route_for(self._routes, scope["method"], scope["path"])
        report = partial(self._telemetry.request, route.name)
        scope[TRANSIT] = transit = Transit(
            scope,
            arrival,
            receive,
            send,
            self._traffic,
            route.protection,
            self.cors_headers,
            report,
        )
        self._traffic.in_flight[transit] = asyncio.current_task()
        try:
            self._traffic.check_room()
            await route.app(scope, transit.receive, transit.send)
        except Refused as refused:
            await transit.refuse(refused)
        except CutShort as error:
            transit.cut(str(error))
        except asyncio.CancelledError:
            transit.cut("drained")
        except Exception:
            log.exception("request_failed")
            await transit.refuse(Refused(GatewayProblem.INTERNAL, "Retry with the same key."))
        finally:
            del self._traffic.in_flight[transit], scope[TRANSIT]
            await transit.close()
            if transit.late:
                self._telemetry.late_request(route.name, transit)
