"""The middleware that every request to the console passes through."""

import logging
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from semel_server.console.settings import host_name

log = logging.getLogger(__name__)

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    # Addresses hold keys. With `no-referrer`, a browser would not name a form's origin.
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
]
_UNKNOWN_HOST = "This console does not answer to that name. Add it to --hosts if it should.\n"


class SecurityMiddleware:
    """The outermost ASGI app. It refuses unknown hosts, sets the security headers, and logs."""

    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self._app = app
        self._hosts = hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        path = scope["path"]
        # A browser asks again for a static file each time, so an upgrade never meets an old one.
        caching = b"no-cache" if path.startswith("/static/") else b"no-store"
        status = 0

        async def send_guarded(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *_HEADERS, (b"cache-control", caching)]
            await send(message)

        try:
            await self._choose(scope)(scope, receive, send_guarded)
        finally:
            # Only a page's own path is logged: any other part of an address may hold a key.
            if page := scope.get("console.page"):
                milliseconds = round((time.perf_counter() - began) * 1000)
                what = {"method": scope["method"], "page": page, "status": status}
                who = {"caller": scope.get("console.caller")}
                log.info("console_request", extra=what | who | {"ms": milliseconds})

    def _choose(self, scope: Scope) -> ASGIApp:
        if scope["path"] == "/healthz":  # Probes come by address, under no name.
            return PlainTextResponse("ok\n")
        # A page elsewhere can point its own name at this address, and would then share its origin.
        if host_name(Headers(scope=scope).get("host", "")) not in self._hosts:
            return PlainTextResponse(_UNKNOWN_HOST, 400)
        return self._app
