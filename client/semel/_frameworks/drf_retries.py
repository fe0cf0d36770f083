"""Answers a retry that a throttle or another check of DRF's has stopped before the decorator.

A handler's decorator never sees such a request, so importing this module wraps `APIView.dispatch`.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any, NamedTuple

from django.core.exceptions import PermissionDenied
from django.db import connections
from django.http import Http404, HttpResponseBase
from rest_framework.exceptions import APIException
from rest_framework.request import Request
from rest_framework.views import APIView

from semel._frameworks.django import DjangoIncoming, django_response
from semel._middleware.http.guard import HttpGuard
from semel._middleware.http.response import Response
from semel._middleware.http.retries import RetryLookup, may_be_stopped_retry
from semel._middleware.refusals import log
from semel._transport.sync_async import finish
from semel.receipts._routes import route_handle

PROTECTION = "_semel_protection"
"""The attribute that holds a handler's `ProtectedHandler`.

Other decorators copy it with `wraps`.
"""

_REACHED = "semel.reached_decorator"
# The methods that the handlers of DRF's generic views call.
_ACTIONS = {
    "post": ("create",),
    "put": ("update",),
    "patch": ("partial_update", "update"),
    "delete": ("destroy",),
}
_dispatch = APIView.dispatch


class ProtectedHandler(NamedTuple):
    """The guard of a decorated DRF handler, and the alias of its receipt's database."""

    guard: HttpGuard
    receipt: str | None


def reached(request: Request) -> None:
    """Notes that the request has passed DRF's checks and reached the decorator."""
    request.META[_REACHED] = True


@wraps(_dispatch)
def _dispatch_with_retries(view: Any, request: Any, *args: Any, **kwargs: Any) -> HttpResponseBase:
    response = _dispatch(view, request, *args, **kwargs)
    # An async subclass gives a coroutine.
    if getattr(response, "status_code", 0) < 300 or _REACHED in request.META:
        return response
    protection = _protection_of(view, request.method.lower())
    if protection is None or not may_be_stopped_retry(protection.guard.rules, response.status_code):
        return response
    try:
        with _queries_allowed():
            answer = _answer_if_retry(view, protection)
    except Exception:
        log.exception("could not tell whether a refused request is a retry")
        return response
    if answer is not None:
        response = view.finalize_response(view.request, django_response(answer), *args, **kwargs)
        view.response = response
    return response


def _protection_of(view: Any, method: str) -> ProtectedHandler | None:
    if (handler := getattr(view, method, None)) is None:
        return None
    actions = [getattr(view, name, None) for name in _ACTIONS.get(method, ())]
    for candidate in (handler, *_enclosed_by(handler), *actions):
        if inspect.isroutine(candidate) and hasattr(candidate, PROTECTION):
            protection: ProtectedHandler = getattr(candidate, PROTECTION)
            return protection
    return None


def _enclosed_by(handler: Any) -> Iterator[Any]:
    """The values in a handler's closure, which is where `@api_view` keeps the function."""
    for cell in getattr(inspect.unwrap(handler), "__closure__", None) or ():
        with suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents


def _answer_if_retry(view: Any, protection: ProtectedHandler) -> Response | None:
    guard, request = protection.guard, view.request
    incoming = DjangoIncoming(request._request, request)
    retry = RetryLookup(guard, incoming)
    try:
        if not (guard.rules.covers(incoming.request) and finish(retry.is_known())):
            return None
    except APIException:  # The request has no account.
        return None
    if not _is_permitted(view):
        return None
    handle = None
    if retry.can_find_out and protection.receipt is not None:
        handle = route_handle(connections[protection.receipt])
    return finish(retry.answer(handle, lambda step: step))


def _is_permitted(view: Any) -> bool:
    """Checks the view's permissions, since the request may have been stopped before them."""
    try:
        view.check_permissions(view.request)
    except PermissionDenied:
        return False
    except (APIException, Http404) as error:
        return getattr(error, "status_code", 404) not in (401, 403)
    return True


@contextmanager
def _queries_allowed() -> Iterator[None]:
    """Clears the connections' rollback marks for the length of the block.

    Under ATOMIC_REQUESTS, DRF has marked the transaction for rollback, which forbids queries.
    """
    marked = [
        connection
        for connection in connections.all(initialized_only=True)
        if connection.in_atomic_block and connection.get_rollback()
    ]
    for connection in marked:
        connection.set_rollback(False)
    try:
        yield
    finally:
        for connection in marked:
            connection.set_rollback(True)


APIView.dispatch = _dispatch_with_retries  # type: ignore[method-assign, assignment]
