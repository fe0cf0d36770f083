"""Idempotency-Key middleware for Django, under WSGI or ASGI."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, cast

from asgiref.sync import async_to_sync, iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured, RequestDataTooBig
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.wsgi import WSGIRequest
from django.db import connections
from django.http import (
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    RawPostDataException,
    StreamingHttpResponse,
    UnreadablePostError,
)

from semel import Client
from semel._middleware.http.blocking import Run, read_body
from semel._middleware.http.django_streams import record_stream
from semel._middleware.http.request import Request
from semel._middleware.http.response import Response, problem_response, replay
from semel._middleware.http.rules import HttpDoor, reconciled
from semel._middleware.options import outlast_disconnect, require_client, resolved
from semel._middleware.refusals import Problem, Refusal

__all__ = ["IdempotencyMiddleware"]


class IdempotencyMiddleware:
    """Runs a view once for each account and Idempotency-Key, and replays its response.

    List it in MIDDLEWARE after authentication. Its options are the SEMEL_IDEMPOTENCY setting: a
    dict with `client` (a semel.Client, under ASGI too), `caller` (takes the request and returns
    the account's id, or None for a 401), and `on_unknown` or `reconcile`. Keywords override the
    setting. docs/reference/middleware.md lists the options.
    """

    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any], **options: Any) -> None:
        options = {**getattr(settings, "SEMEL_IDEMPOTENCY", {}), **options}
        try:
            self._client: Client = options.pop("client")
            self._caller = options.pop("caller")
            self._reconcile = options.get("reconcile")
            require_client(self._client, Client)
            self._door = HttpDoor(**options)
        except KeyError as error:
            raise ImproperlyConfigured(f"SEMEL_IDEMPOTENCY needs {error}") from None
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"SEMEL_IDEMPOTENCY: {error}") from None
        self.get_response = get_response
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> HttpResponseBase | Awaitable[HttpResponseBase]:
        header = request.META.get("HTTP_IDEMPOTENCY_KEY")
        if not self._door.covers(request.method or "", header, request):
            return cast(HttpResponseBase, self.get_response(request))
        if self._is_async:
            return self._guard_async(request)
        if isinstance(request, ASGIRequest):
            # Later middleware is sync. A disconnect would still reach an async view through it.
            return async_to_sync(self._guard_async)(request)
        return self._guard(request, None)

    async def _guard_async(self, request: HttpRequest) -> HttpResponseBase:
        # Django gives each ASGI request a thread for its sync middleware. There `caller` can read
        # request.user, and the view still runs on the event loop.
        guard = sync_to_async(self._guard)(request, asyncio.get_running_loop())
        task = asyncio.ensure_future(guard)
        try:
            return await outlast_disconnect(task)
        except asyncio.CancelledError:
            if task.done() and not task.cancelled() and task.exception() is None:
                await sync_to_async(task.result().close)()  # Reads a stream to its end.
            raise

    def _guard(
        self, request: HttpRequest, loop: asyncio.AbstractEventLoop | None
    ) -> HttpResponseBase:
        door, reconcile = self._door, self._reconcile
        _require_no_transaction()
        try:
            key = door.key(request.META.get("HTTP_IDEMPOTENCY_KEY"))
            # Read first: a `caller` that looks at request.POST would use up a multipart body.
            parts = Request(
                method=request.method or "",
                path=request.path.encode(errors="surrogatepass").decode("latin-1"),
                query=request.META.get("QUERY_STRING", ""),
                content_type=request.META.get("CONTENT_TYPE", ""),
                body=_body(door, request),
                host=request.META.get("HTTP_HOST", ""),
            )
            options = door.claim_options(_wait(self._caller(request)))
            run = Run(self._client, door, key, options, parts)
        except Refusal as refusal:
            return _answer(problem_response(refusal))
        result = run.earlier_result(
            lambda: reconciled(_wait(reconcile(request, parts.body))) if reconcile else None
        )
        if result is not None:
            return _answer(replay(result, request.META.get("HTTP_ACCEPT_ENCODING", "")))
        try:
            # ATOMIC_REQUESTS commits inside this call, and a failed commit comes back as a 500.
            view = async_to_sync(self.get_response) if self._is_async else self.get_response
            response: HttpResponse | StreamingHttpResponse = view(request)
            run.exchange.start(response.status_code, response.items())
            if response.streaming:
                record_stream(cast(StreamingHttpResponse, response), run, loop)
            else:
                run.body(cast(HttpResponse, response).content, last=True)
        except BaseException as error:
            run.stopped(error)
            raise
        return response


def _wait(value: Any) -> Any:
    return async_to_sync(resolved)(value) if inspect.isawaitable(value) else value


def _require_no_transaction() -> None:
    for connection in connections.all(initialized_only=True):
        # Django's own check for durable transactions skips those of a TestCase in the same way.
        if any(not getattr(b, "_from_testcase", False) for b in connection.atomic_blocks):
            raise ImproperlyConfigured(
                "Semel's middleware is inside a transaction, which could roll back after the "
                "response is stored. List it before the middleware that opens the transaction."
            )


def _body(door: HttpDoor, request: HttpRequest) -> bytes:
    length = door.declared_length(request.META.get("CONTENT_LENGTH"))
    if length is None and isinstance(request, WSGIRequest):
        return read_body(door, request.environ)  # Django takes a chunked body for an empty one.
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
    door.check_size(len(body))
    if length is not None and len(body) < length:
        raise Refusal(Problem.BODY_UNREADABLE, "The body is shorter than its Content-Length.")
    return body


def _answer(answer: Response) -> HttpResponse:
    response = HttpResponse(answer.body, status=answer.status)
    del response["Content-Type"]
    for name, value in answer.headers:
        response[name] = f"{response[name]}, {value}" if name in response else value
    return response
