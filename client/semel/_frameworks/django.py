"""Adapts Django's requests and responses to `HttpGuard`, for the middleware and for DRF."""

from collections.abc import Coroutine, MutableMapping
from typing import Any

from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured, RequestDataTooBig
from django.core.handlers.wsgi import WSGIRequest
from django.db import connections
from django.http import HttpRequest, HttpResponse, RawPostDataException, UnreadablePostError

from semel._api.client import Client
from semel._frameworks.wsgi import WsgiIncoming, request_of
from semel._middleware.http.guard import HttpGuard
from semel._middleware.http.request import latin1
from semel._middleware.http.response import Response
from semel._middleware.http.rules import HttpRules
from semel._middleware.refusals import Problem, Refusal
from semel._supported import require

require("django")


class DjangoGuard(HttpGuard):
    """The guard of Django's middleware and of the DRF decorator."""

    def __init__(self, client: object, rules: HttpRules) -> None:
        super().__init__(client, Client, rules, _run_async)

    def shares_transaction(self) -> bool:
        """True only in a TestCase, whose transaction never commits. Its retries must replay."""
        return any(
            getattr(block, "_from_testcase", False)
            for connection in connections.all(initialized_only=True)
            for block in connection.atomic_blocks
        )


class DjangoIncoming:
    """A Django request, for `HttpGuard.admit`. Callbacks are given `native`."""

    def __init__(self, request: HttpRequest, native: object) -> None:
        self._request = request
        self.notes: MutableMapping[str, Any] = request.META
        self.request = request_of(request.META, request.method or "", latin1(request.path), native)
        if (match := request.resolver_match) is not None:  # Middleware runs before the router.
            # Not `captured_kwargs`, which lacks what the prefix of an include() captured.
            captured = match.kwargs.keys() - (getattr(match, "extra_kwargs", None) or {}).keys()
            self.request.path_varies = bool(match.args or captured)

    async def read_body(self, rules: HttpRules) -> bytes:
        request = self._request
        length = rules.declared_length(request.META.get("CONTENT_LENGTH"))
        if length is None and isinstance(request, WSGIRequest):
            # Django takes a chunked body for an empty one.
            return await WsgiIncoming(request.environ).read_body(rules)
        try:
            body = request.body
        except RequestDataTooBig:
            raise Refusal(Problem.BODY_TOO_LARGE, "It is over this site's upload limit.") from None
        except RawPostDataException:
            raise ImproperlyConfigured(
                "Earlier middleware has used up the request's body, as reading request.POST does. "
                "List Semel's middleware before it, or have it read request.body first."
            ) from None
        except UnreadablePostError:
            raise Refusal(Problem.BODY_UNREADABLE, "The body ended early.") from None
        rules.check_size(len(body))
        if length is not None and len(body) < length:
            raise Refusal(Problem.BODY_UNREADABLE, "The body is shorter than its Content-Length.")
        return body

    def rewind(self) -> None:
        """Does nothing: Django keeps a body that has been read."""

    async def account(self, guard: HttpGuard) -> object:
        return await guard.call(guard.rules.caller, self.request.native)


def _run_async(coroutine: Coroutine[Any, Any, Any]) -> Any:
    async def call() -> Any:
        return await coroutine

    return async_to_sync(call)()


def django_response(answer: Response) -> HttpResponse:
    response = HttpResponse(answer.body, status=answer.status)
    del response["Content-Type"]
    for name, value in answer.headers:
        response[name] = f"{response[name]}, {value}" if name in response else value
    return response
