"""The middleware, the route decorators and the interceptor.

Each handler parses its request and answers with the same content. HTTP apps are called directly,
with no web server.
"""

import asyncio
import io
import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import fastapi
import grpc
from django.core.handlers.wsgi import WSGIRequest
from django.db import connection
from django.db.transaction import atomic
from django.http import HttpResponse
from google.protobuf.struct_pb2 import ListValue

import semel
import semel.asgi
import semel.django
import semel.fastapi
import semel.interceptor
import semel.wsgi
from benchmarks.features.cases import SIZES, Case, Runs, orders
from benchmarks.features.databases import INSERT

Post = Callable[[Any, bytes, str], None]
"""Sends a body to an app, under a key."""

_JSON = "application/json"


def _account(request: object) -> str:
    return "shop"


_OPTIONS: dict[str, Any] = {"caller": _account, "on_unknown": "retry"}


def _handle(body: bytes) -> bytes:
    Runs.count += 1
    json.loads(body)
    return body


def _by_size(feature: str, post: Post, bare: object, protected: object) -> Iterator[Case]:
    for name, size in SIZES.items():
        body = json.dumps(orders(size)).encode()
        yield Case(feature, name, partial(post, bare, body), partial(post, protected, body))


def _check(answer: bytes, body: bytes) -> None:
    if answer != body:
        raise RuntimeError(f"the app answered {answer[:200]!r}")


def _post_asgi(loop: asyncio.AbstractEventLoop, app: Any, body: bytes, key: str) -> None:
    headers = {"content-type": _JSON, "content-length": str(len(body)), "idempotency-key": key}
    scope = {
        "type": "http",
        "method": "POST",
        "path": "/",
        "query_string": b"",
        "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
    }
    parts = []

    async def receive() -> dict[str, object]:
        return {"type": "http.request", "body": body}

    async def send(message: dict[str, Any]) -> None:
        parts.append(message.get("body", b""))

    loop.run_until_complete(app(scope, receive, send))
    _check(b"".join(parts), body)


def _environ(body: bytes, key: str) -> dict[str, Any]:
    return {
        "REQUEST_METHOD": "POST",
        "PATH_INFO": "/",
        "CONTENT_TYPE": _JSON,
        "CONTENT_LENGTH": str(len(body)),
        "HTTP_HOST": "localhost",
        "HTTP_IDEMPOTENCY_KEY": key,
        "wsgi.input": io.BytesIO(body),
    }


def _post_wsgi(app: Any, body: bytes, key: str) -> None:
    answer = app(_environ(body, key), lambda *_: None)
    _check(b"".join(answer), body)
    if hasattr(answer, "close"):
        answer.close()


def _post_django(view: Any, body: bytes, key: str) -> None:
    response = view(WSGIRequest(_environ(body, key)))
    _check(response.content, body)
    response.close()


def asgi_middleware(client: semel.AsyncClient, loop: asyncio.AbstractEventLoop) -> Iterator[Case]:
    async def app(scope: Any, receive: Any, send: Any) -> None:
        body = _handle((await receive())["body"])
        await send({"type": "http.response.start", "status": 201, "headers": []})
        await send({"type": "http.response.body", "body": body})

    protected = semel.asgi.IdempotencyMiddleware(app, client=client, operation="asgi", **_OPTIONS)
    return _by_size("ASGI middleware", partial(_post_asgi, loop), app, protected)


def fastapi_decorator(client: semel.AsyncClient, loop: asyncio.AbstractEventLoop) -> Iterator[Case]:
    async def account() -> str:
        return "shop"

    async def route(request: fastapi.Request) -> fastapi.Response:
        return fastapi.Response(_handle(await request.body()), 201, media_type=_JSON)

    bare, protected = fastapi.FastAPI(), fastapi.FastAPI()
    protect = semel.fastapi.idempotent(client, "fastapi", caller=account, on_unknown="retry")
    protected.post("/")(protect(route))
    bare.post("/")(route)
    return _by_size("FastAPI decorator", partial(_post_asgi, loop), bare, protected)


def wsgi_middleware(client: semel.Client) -> Iterator[Case]:
    def app(environ: Any, start_response: Any) -> Iterable[bytes]:
        body = _handle(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
        start_response("201 Created", [("Content-Type", _JSON)])
        return [body]

    protected = semel.wsgi.IdempotencyMiddleware(app, client=client, operation="wsgi", **_OPTIONS)
    return _by_size("WSGI middleware", _post_wsgi, app, protected)


def django_and_drf(client: semel.Client) -> Iterator[Case]:
    # These read Django's settings as they are imported.
    from rest_framework.decorators import api_view

    from semel.drf import idempotent

    def view(request: Any) -> HttpResponse:
        return HttpResponse(_handle(request.body), status=201, content_type=_JSON)

    middleware = semel.django.IdempotencyMiddleware(view, client=client, operation="d", **_OPTIONS)
    yield from _by_size("Django middleware", _post_django, view, middleware)
    route, protect = api_view(["POST"]), idempotent(client, "drf", **_OPTIONS)
    yield from _by_size("DRF decorator", _post_django, route(view), route(protect(view)))


def drf_receipts(client: semel.Client) -> Iterator[Case]:
    from rest_framework.decorators import api_view

    from semel.drf import idempotent

    def view(request: Any) -> HttpResponse:
        with connection.cursor() as cursor:
            cursor.execute(INSERT, [request.headers["Idempotency-Key"]])
        return HttpResponse(_handle(request.body), status=201, content_type=_JSON)

    route, body = api_view(["POST"]), json.dumps(orders(100)).encode()
    for wait in (0, 10):
        protect = idempotent(client, f"drf{wait}", caller=_account, receipt="default", wait=wait)
        views = route(atomic(view)), route(protect(view))
        bare, protected = (partial(_post_django, it, body) for it in views)
        yield Case("Receipt, on a DRF route", f"one insert, `wait={wait}`", bare, protected)


def interceptor(client: semel.Client) -> Iterator[Case]:
    def echo(request: ListValue, context: object) -> ListValue:
        Runs.count += 1
        return request

    def call(method: Any, request: ListValue, key: str) -> None:
        method(request, metadata=[("idempotency-key", key)])

    handler = grpc.unary_unary_rpc_method_handler(
        echo, ListValue.FromString, ListValue.SerializeToString
    )
    service = grpc.method_handlers_generic_handler("Shop", {"Echo": handler})
    guard: Any = semel.interceptor.IdempotencyInterceptor(
        client=client, operation="grpc", **_OPTIONS
    )
    closing, methods = ExitStack(), []
    for interceptors in ([], [guard]):
        server = grpc.server(ThreadPoolExecutor(1), [service], interceptors)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        closing.callback(server.stop, None)
        channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        closing.callback(channel.close)
        methods.append(
            channel.unary_unary("/Shop/Echo", ListValue.SerializeToString, ListValue.FromString)
        )
    for name, size in SIZES.items():
        request: Any = ListValue()
        # As a Struct, the lines take a fifth more than as JSON.
        request.extend(orders(max(100, size * 4 // 5)))
        bare, protected = (partial(call, method, request) for method in methods)
        yield Case("gRPC interceptor", name, bare, protected)
    closing.close()
