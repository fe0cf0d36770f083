"""Idempotency-Key middleware for Django, under WSGI or ASGI."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponseBase

from semel._attempt.ending import Ending
from semel._frameworks.django import DjangoGuard, django_response
from semel._frameworks.django_responses import record_response, stream_within
from semel._frameworks.django_views import ViewIncoming
from semel._middleware.endings import unknown
from semel._middleware.grace import outlast_disconnect
from semel._middleware.http.guard import HttpRun, keyless
from semel._middleware.http.response import Response
from semel._middleware.http.rules import HttpRules
from semel._middleware.options import require_operation
from semel._transport.sync_async import finish

__all__ = ["IdempotencyMiddleware"]

_ANOTHER_ACCOUNT = (
    "The view sees another account than `caller` did, so one could get the other's response. "
    "List Semel's middleware after all that sets request.user or request.urlconf. A DRF view "
    "that the URLconf does not name needs semel.drf.idempotent in its place."
)


class IdempotencyMiddleware:
    """Runs a view once for each account and Idempotency-Key, and replays its response.

    List it in MIDDLEWARE after authentication. Its options are the SEMEL_IDEMPOTENCY setting: a
    dict with `client` (a semel.Client, under ASGI too), `operation` (the service's name), `caller`
    (takes the request and returns the account's id, or None for a 401), and `on_unknown` or
    `reconcile`. Keywords override the setting. docs/reference/middleware.md lists the options.
    """

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any], **options: Any) -> None:
        options = {**getattr(settings, "SEMEL_IDEMPOTENCY", {}), **options}
        try:
            client, caller = options.pop("client"), options.pop("caller")
            operation = require_operation(options.pop("operation", None), "http")
            rules = HttpRules(operation=operation, caller=caller, **options)
            self._guard = DjangoGuard(client, rules)
        except KeyError as error:
            raise ImproperlyConfigured(f"SEMEL_IDEMPOTENCY needs {error}") from None
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"SEMEL_IDEMPOTENCY: {error}") from None
        self.get_response = get_response
        self._runs: dict[int, tuple[ViewIncoming, HttpRun]] = {}
        self._is_async = iscoroutinefunction(get_response)
        # Django would give a blocking hook a thread on every request.
        self.process_view = self._check_account_async if self._is_async else self._check_account
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> HttpResponseBase | Awaitable[HttpResponseBase]:
        incoming, rules = ViewIncoming(request), self._guard.rules
        if not rules.covers(incoming.request):
            return cast(HttpResponseBase, self.get_response(request))
        if not rules.looks_for_key(incoming.request):
            return self._keyless_async(request) if self._is_async else self._keyless(request)
        if self._is_async:
            return self._protect_async(request, incoming)
        if isinstance(request, ASGIRequest):
            # Later middleware is sync. A disconnect would still reach an async view through it.
            return async_to_sync(self._protect_async)(request, incoming)
        return self._protect(request, incoming, None)

    def _view(self, request: HttpRequest) -> HttpResponseBase:
        view = async_to_sync(self.get_response) if self._is_async else self.get_response
        return cast(HttpResponseBase, view(request))

    def _keyless(self, request: HttpRequest) -> HttpResponseBase:
        work = keyless(request.META)
        with work:
            return stream_within(work, self._view(request))

    async def _keyless_async(self, request: HttpRequest) -> HttpResponseBase:
        work = keyless(request.META)
        with work:
            return stream_within(work, await self.get_response(request))

    async def _protect_async(
        self, request: HttpRequest, incoming: ViewIncoming
    ) -> HttpResponseBase:
        # Django gives each ASGI request a thread for its sync middleware. There `caller` can read
        # request.user, and the view still runs on the event loop.
        protect = sync_to_async(self._protect)(request, incoming, asyncio.get_running_loop())
        task = asyncio.ensure_future(protect)
        try:
            return await outlast_disconnect(task, self._guard.rules.timings.grace)
        except asyncio.CancelledError:
            if task.done() and not task.cancelled() and task.exception() is None:
                await sync_to_async(task.result().close)()  # Reads a stream to its end.
            raise

    def _protect(
        self, request: HttpRequest, incoming: ViewIncoming, loop: asyncio.AbstractEventLoop | None
    ) -> HttpResponseBase:
        run = finish(self._guard.admit(incoming))
        if isinstance(run, Response):
            return django_response(run)
        if run is None:
            return self._keyless(request)
        self._runs[id(request)] = incoming, run
        try:
            # ATOMIC_REQUESTS commits inside this call, and a failed commit comes back as a 500.
            response = self._view(request)
            if incoming.has_hidden_drf_view(response):
                self._refuse_another_account(request, unknown("the view saw another account"))
            run.handler_ran = incoming.handler_ran(response)
            record_response(response, run, loop)
        except BaseException as error:
            finish(run.close(error))
            raise
        finally:
            del self._runs[id(request)]
        return response

    def _user_may_have_changed(self, request: HttpRequest) -> bool:
        protected = self._runs.get(id(request))
        return protected is not None and protected[0].may_have_changed()

    def _check_account(self, request: HttpRequest, *_view: object) -> None:
        if self._user_may_have_changed(request):
            ending = Ending("retryable", message="the view would see another account", unbind=True)
            self._refuse_another_account(request, ending)

    async def _check_account_async(self, request: HttpRequest, *_view: object) -> None:
        if self._user_may_have_changed(request):
            await sync_to_async(self._check_account)(request)

    def _refuse_another_account(self, request: HttpRequest, ending: Ending) -> None:
        incoming, run = self._runs[id(request)]
        if not incoming.is_still(self._guard, run.account_scope):
            finish(run.record(ending))
            error = ImproperlyConfigured(_ANOTHER_ACCOUNT)
            if not self._guard.lets_through(error):
                raise error
