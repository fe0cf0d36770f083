"""Routes: which requests each matches, and the middleware that protects them."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import semel
from semel._for_server.http import RouteMiddleware
from semel.asgi import App, Scope
from semel_server.core.errors import ConfigError
from semel_server.gateway.callers import AccountReader, single_tenant
from semel_server.gateway.headers import RawHeaders
from semel_server.gateway.labels import OWN_LABELS, LabelTable
from semel_server.gateway.proxy import Proxy
from semel_server.gateway.route_settings import OTHER, ProtectionSettings
from semel_server.gateway.settings import GatewaySettings
from semel_server.gateway.timings import GatewayTimings
from semel_server.gateway.upstream import Upstream


@dataclass(frozen=True)
class HttpRoute:
    """One route of an HTTP gateway: the requests that it matches, and the app that serves them.

    `app` is the middleware around `proxy`, or `proxy` itself where nothing is protected.
    """

    name: str
    protection: ProtectionSettings
    app: App
    proxy: Proxy
    path: re.Pattern[str] | None = None
    methods: frozenset[str] = frozenset()

    def cors_headers(self, scope: Scope) -> RawHeaders:
        """The headers that let a page on another origin read the gateway's own refusals."""
        return self.app.cors_headers(scope) if isinstance(self.app, RouteMiddleware) else []

    def matches(self, method: str, path: str) -> bool:
        if self.path is None or (self.methods and method not in self.methods):
            return False
        # Some routers forgive case, dots and doubled slashes, so a route does too. But not where
        # any 2xx takes a key: another router may give that spelling to a page that accepts all.
        if not self.protection.key_only:
            path = posixpath.normpath("/" + path.lstrip("/"))
        return self.path.fullmatch(path) is not None


def route_for(routes: Sequence[HttpRoute], method: str, path: str) -> HttpRoute:
    for route in routes:
        if route.matches(method, path):
            return route
    return routes[-1]


def make_routes(
    settings: GatewaySettings,
    client: semel.AsyncClient,
    upstream: Upstream,
    caller: AccountReader,
    timings: GatewayTimings,
) -> list[HttpRoute]:
    """The file's routes in its order, then the one for every other request."""

    def protected(
        where: str, protection: ProtectionSettings, path_varies: bool
    ) -> tuple[App, Proxy]:
        proxy = Proxy(upstream, protection.upstream_timeout, protection.upstream_deadline)
        if not protection.protect:
            return proxy, proxy
        options = _middleware_options(protection, caller, timings)
        try:
            return RouteMiddleware(proxy, path_varies, client=client, **options), proxy
        except (TypeError, ValueError, semel.InvalidArgumentError) as error:
            raise ConfigError(f"{where}{error}") from None

    other = HttpRoute(OTHER, settings, *protected("", settings, False))
    routes = []
    for name, route in settings.routes.items():
        protection = settings.protection(route)
        methods = frozenset(map(str.upper, route.methods or ()))
        app, proxy = protected(f"routes.{name}: ", protection, route.path_varies)
        path = re.compile(route.expression, 0 if protection.key_only else re.IGNORECASE)
        routes.append(HttpRoute(name, protection, app, proxy, path, methods))
    return [*routes, other]


def shared_options(
    protection: ProtectionSettings, caller: AccountReader, timings: GatewayTimings
) -> dict[str, Any]:
    """The keywords that the middleware and the interceptor both take."""
    return {
        "caller": single_tenant if protection.single_tenant else caller,
        "operation": protection.operation,
        "on_unknown": protection.on_unknown,
        "enforce": not protection.observe,
        "required": protection.required,
        "public": (lambda _: True) if protection.public else None,
        "guests": protection.guests,
        "ignore_fields": protection.ignore_fields,
        "compare_headers": protection.compare_headers,
        "wait": protection.wait,
        "lease": protection.lease,
        "retention": protection.retention,
        # An answer is read to its end for the retry, even if this client has left.
        "timings": replace(timings.middleware, grace=protection.upstream_deadline),
    }


def _middleware_options(
    protection: ProtectionSettings, caller: AccountReader, timings: GatewayTimings
) -> dict[str, Any]:
    """A route's settings, as the middleware's keywords.

    What is unset is left out, so that the middleware's own default applies.
    """
    options = shared_options(protection, caller, timings) | {
        "methods": protection.methods,
        "key_header": protection.key_header,
        "key": protection.key,
        "key_only": protection.key_only,
        # The route has been matched already.
        "when": (lambda _: True) if protection.key_only else None,
        "ignore_headers": protection.ignore_headers,
        "classify": protection.classify,
        "challenge": protection.challenge,
        "labels": LabelTable(protection.labels).of_request if protection.labels else OWN_LABELS,
        "max_body": int(protection.max_body),
    }
    return {name: value for name, value in options.items() if value is not None}
