"""A decorator for Django REST framework, which runs after its authentication and permissions."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any, TypeVar, Unpack, cast

from django.conf import settings
from django.db import connections
from django.db.models import Model
from django.http import HttpResponseBase
from rest_framework.request import Request

from semel import Client, Result
from semel._frameworks.django import DjangoGuard, DjangoIncoming, django_response
from semel._frameworks.django_responses import record_response, stream_within
from semel._frameworks.drf_bodies import keep_bodies
from semel._frameworks.drf_retries import PROTECTION, ProtectedHandler, reached
from semel._middleware.accounts import Account
from semel._middleware.http.guard import HttpGuard, keyless
from semel._middleware.http.response import Response
from semel._middleware.http.rules import HttpOptions, route_rules
from semel._middleware.http.transactions import RouteTransaction, streams_error, transaction_for
from semel._transport.sync_async import finish
from semel.receipts._routes import route_handle

__all__ = ["idempotent"]

Handler = TypeVar("Handler", bound=Callable[..., Any])


def _user_id(request: Request) -> Account:
    user = request.user
    if isinstance(user, Model):
        model = (user._meta.concrete_model or user)._meta.label_lower
        if model != settings.AUTH_USER_MODEL.lower():  # Its ids are those of users too.
            return model, user.pk
    return cast(Account, user and user.pk)


def idempotent(
    client: Client,
    operation: str,
    *,
    caller: Callable[[Request], Account | Awaitable[Account]] = _user_id,
    receipt: str | None = None,
    after: Callable[[Result], object] | None = None,
    reconcile: Callable[[Request, bytes], object] | None = None,
    adopt: Callable[[Request, bytes], object] | None = None,
    **options: Unpack[HttpOptions],
) -> Callable[[Handler], Handler]:
    """Runs a handler once for each account and Idempotency-Key, and replays its response.

    Put it on a view's method or a viewset's action, or under `@api_view`. The account is
    `request.user.pk`, unless `caller` gives another. `receipt` is the alias of a database, such
    as "default", whose commit then carries a receipt. Without it, give `on_unknown` or
    `reconcile`. `after` is given a successful response once that has committed, at least once.
    docs/how-to/drf.md has the steps.
    """
    rules = route_rules(operation, caller, receipt, after, reconcile, adopt, options)
    if inspect.iscoroutinefunction(after):
        raise TypeError("after must not be async, as DRF's handlers are not")
    guard = DjangoGuard(client, rules)
    if receipt is not None and receipt not in connections:
        raise ValueError(f"receipt={receipt!r} names no database in DATABASES")
    keep_bodies(None if rules.key else rules.key_header, rules.max_body)

    def decorate(handler: Handler) -> Handler:
        if inspect.isclass(handler) or hasattr(handler, "cls"):
            raise TypeError("put @idempotent on a view's method, or under @api_view")
        if inspect.iscoroutinefunction(handler):
            raise TypeError("@idempotent takes no async handler, as DRF takes none")
        guard.declare(handler, after)

        @wraps(handler)
        def protected(*args: Any, **kwargs: Any) -> HttpResponseBase:
            request = next((each for each in args if isinstance(each, Request)), None)
            if request is None:
                raise TypeError("@idempotent needs a handler that takes DRF's request")
            return _serve(guard, receipt, request, partial(handler, *args, **kwargs))

        vars(protected)[PROTECTION] = ProtectedHandler(guard, receipt)
        return cast(Handler, protected)

    return decorate


def _serve(
    guard: HttpGuard, alias: str | None, request: Request, handler: Callable[[], Any]
) -> HttpResponseBase:
    incoming = DjangoIncoming(request._request, request)
    reached(request)
    handle = None if alias is None else route_handle(connections[alias])
    run = finish(guard.admit(incoming)) if guard.rules.covers(incoming.request) else None
    if isinstance(run, Response):
        return django_response(run)
    work = keyless(request.META) if run is None else nullcontext()
    transaction = None
    if handle is not None:
        transaction = transaction_for(handle, lambda step: step, guard, incoming.request, run)
    try:
        with work:
            response = _respond(request, handler, transaction)
        if run is None:
            return stream_within(work, response)
        record_response(response, run, None)
    except BaseException as error:
        if run is not None:
            finish(run.close(error))
        raise
    return response


def _respond(
    request: Request, handler: Callable[[], Any], transaction: RouteTransaction | None
) -> HttpResponseBase:
    view = (request.parser_context or {})["view"]
    if transaction and (answer := finish(transaction.begin())):
        return django_response(answer)
    try:
        try:
            response = _finalized(view, request, handler())
            if transaction is None:
                return response
            if response.streaming:
                raise streams_error()
            own = Response(response.status_code, list(response.items()), response.getvalue())
            rival = finish(transaction.settle(own))
        except BaseException as error:
            rival = finish(transaction.abort()) if transaction else None
            if rival is None or not isinstance(error, Exception):
                raise
    except Exception as error:
        return _finalized(view, request, view.handle_exception(error))
    return response if rival is None else django_response(rival)


def _finalized(view: Any, request: Request, response: Any) -> HttpResponseBase:
    """Take DRF's last steps now, so that the bytes are known, and have DRF not repeat them."""
    finalize = view.finalize_response
    done: HttpResponseBase = finalize(request, response, *view.args, **view.kwargs)
    if hasattr(done, "render"):
        done.render()

    def finalize_any_other(request: Request, response: Any, *args: Any, **kwargs: Any) -> Any:
        return response if response is done else finalize(request, response, *args, **kwargs)

    view.finalize_response = finalize_any_other
    return done
