"""Idempotency-Key middleware for WSGI apps, such as Flask."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from semel import Client, Result
from semel._attempt.reconciled import Reconciled
from semel._frameworks.wsgi import WsgiIncoming, WsgiRelay, recording, send_response, within
from semel._middleware.accounts import Account
from semel._middleware.http.guard import HttpGuard, keyless
from semel._middleware.http.response import Response
from semel._middleware.http.rules import HttpOptions, HttpRules
from semel._middleware.options import require_operation
from semel._transport.sync_async import finish

__all__ = ["IdempotencyMiddleware"]

_Finder = Callable[[WSGIEnvironment, bytes], Result | Reconciled]


class IdempotencyMiddleware:
    """Runs `app` once for each account and Idempotency-Key, and replays its response.

    `operation` names the service. `caller` takes the environ and returns the authenticated
    account's id, or None for a 401. `on_unknown` or `reconcile` is required.
    docs/reference/middleware.md lists the options.
    """

    def __init__(
        self,
        app: WSGIApplication,
        *,
        client: Client,
        operation: str | None = None,
        caller: Callable[[WSGIEnvironment], Account | Awaitable[Account]],
        reconcile: _Finder | None = None,
        adopt: _Finder | None = None,
        **options: Unpack[HttpOptions],
    ) -> None:
        self.app = app
        name = require_operation(operation, "http")
        rules = HttpRules(
            operation=name, caller=caller, reconcile=reconcile, adopt=adopt, **options
        )
        self._guard = HttpGuard(client, Client, rules, asyncio.run)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        incoming = WsgiIncoming(environ)
        if not self._guard.rules.covers(incoming.request):
            return self.app(environ, start_response)
        admitted = finish(self._guard.admit(incoming))
        if isinstance(admitted, Response):
            return send_response(admitted, start_response)
        if admitted is None:
            work = keyless(environ)
            with work:
                return within(work, self.app(environ, start_response))
        try:
            return WsgiRelay(
                self.app(environ, recording(start_response, admitted, environ)), admitted
            )
        except BaseException as error:
            finish(admitted.close(error))
            raise
