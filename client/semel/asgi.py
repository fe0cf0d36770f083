"""Idempotency-Key middleware for ASGI apps, such as FastAPI and Starlette."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import Unpack

from semel import AsyncClient, Result
from semel._attempt.reconciled import Reconciled
from semel._frameworks.asgi import AsgiIncoming, AsgiRelay, send_response
from semel._frameworks.starlette import App as App
from semel._frameworks.starlette import AppWatcher, require_supported_versions
from semel._frameworks.starlette import Receive as Receive
from semel._frameworks.starlette import Scope as Scope
from semel._frameworks.starlette import Send as Send
from semel._middleware.accounts import Account
from semel._middleware.http.guard import HttpGuard, keyless
from semel._middleware.http.response import Response
from semel._middleware.http.rules import HttpOptions, HttpRules
from semel._middleware.options import require_operation

__all__ = ["IdempotencyMiddleware"]

_Finder = Callable[[Scope, bytes], Result | Reconciled | Awaitable[Result | Reconciled]]


class IdempotencyMiddleware:
    """Runs `app` once for each account and Idempotency-Key, and replays its response.

    `operation` names the service. `caller` takes the scope and returns the authenticated
    account's id, or None for a 401. It may be async. `on_unknown` or `reconcile` is required.
    docs/reference/middleware.md lists the options.
    """

    _mistake: Exception | None = None
    _path_varies = False

    def __init__(
        self,
        app: App,
        *,
        client: AsyncClient | None = None,
        operation: str | None = None,
        caller: Callable[[Scope], Account | Awaitable[Account]] | None = None,
        reconcile: _Finder | None = None,
        adopt: _Finder | None = None,
        **options: Unpack[HttpOptions],
    ) -> None:
        self.app = app
        try:
            require_supported_versions()
            name = require_operation(operation, "http")
            rules = HttpRules(
                operation=name, caller=caller, reconcile=reconcile, adopt=adopt, **options
            )
            self._guard = HttpGuard(client, AsyncClient, rules)
        except (TypeError, ValueError, ImportError) as mistake:
            # Starlette builds its middleware inside the lifespan call. A server takes an
            # exception there for "no lifespan support", starts, and fails every request.
            if sys._getframe(1).f_code.co_name != "build_middleware_stack" or not _has_loop():
                raise
            self._mistake = mistake

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._mistake is not None:
            if scope["type"] == "lifespan":
                await receive()
                await send({"type": "lifespan.startup.failed", "message": str(self._mistake)})
            raise self._mistake.with_traceback(None)
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        incoming = AsgiIncoming(scope, receive)
        if not self._guard.rules.covers(incoming.request):
            return await self.app(scope, receive, send)
        incoming.request.path_varies = self._path_varies
        admitted = await self._guard.admit(incoming)
        if isinstance(admitted, Response):
            await send_response(admitted, send)
        elif admitted is not None:
            watcher = AppWatcher(self.app, scope)
            async with AsgiRelay(admitted, watcher, scope, incoming.receive, send) as relay:
                await self.app(scope, relay.receive, relay.send)
        elif incoming.error is not None:
            raise incoming.error
        else:
            with keyless(scope):
                await self.app(scope, incoming.receive, send)


def _has_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
