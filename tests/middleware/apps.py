"""One shop written in FastAPI, Flask and Django, each behind its middleware and a real server."""

import asyncio
import contextlib
import socket
import threading
import types
from dataclasses import dataclass, field
from pathlib import Path

import django
import fastapi
import flask
import uvicorn
from django import http
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.test import override_settings
from django.urls import re_path
from werkzeug.serving import make_server

import semel
import semel.asgi
import semel.django
import semel.wsgi
from semel._middleware.options import MiddlewareTimings
from tests.gateway.framework import gateway_before
from tests.support.waiting import eventually

# A stalled machine must not let a response out before it is stored.
PATIENT = MiddlewareTimings(recording=30, last_word=30)


@contextlib.contextmanager
def django_settings():
    if not settings.configured:
        settings.configure(SECRET_KEY="test")
        django.setup()
    with override_settings(ROOT_URLCONF=None, ALLOWED_HOSTS=["*"]):
        yield


@dataclass
class Answer:
    """What the view does. An exception as the body, or among its chunks, is raised."""

    status: int = 201
    body: object = None  # bytes, an iterable of chunks, a Path, or None for "run N"
    headers: dict = field(default_factory=dict)
    cookie: bool = False
    gate: threading.Event | None = None  # The view waits for it.
    act: object = None  # The view calls it.


class Shop:
    """Counts runs. Its views give the `answers` in turn, and then repeat the last."""

    def __init__(self):
        self.answers = [Answer()]
        self.bodies = []
        self.attempts = []
        self.entered = threading.Event()

    @property
    def runs(self):
        return len(self.bodies)

    def view(self, body):
        answer = self.answers[min(self.runs, len(self.answers) - 1)]
        self.bodies.append(body)
        with contextlib.suppress(LookupError):
            if semel.current().protected:
                self.attempts.append(semel.current().attempt)
        self.entered.set()
        if answer.act:
            answer.act()
        if answer.gate:
            assert answer.gate.wait(30)
        if isinstance(answer.body, Exception):
            raise answer.body
        return answer, b"run %d" % self.runs if answer.body is None else answer.body


def problem(response):
    """The status and name of one of Semel's refusals."""
    name = response.headers["Idempotency-Problem"]
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    assert response.json()["type"] == f"urn:semel:problem:{name}"
    return response.status_code, name


def replayed(response):
    return response.headers.get("Idempotent-Replayed") == "true"


def chunks(body):
    for chunk in body:
        if isinstance(chunk, Exception):
            raise chunk
        if isinstance(chunk, threading.Event):
            assert chunk.wait(30)
        else:
            yield chunk


async def async_chunks(body):
    stream = chunks(body)
    while (chunk := await asyncio.to_thread(next, stream, None)) is not None:
        yield chunk


METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


def fastapi_app(shop, address, options):
    app = fastapi.FastAPI()

    @app.api_route("/{path:path}", methods=METHODS)
    async def view(request: fastapi.Request):
        answer, body = await asyncio.to_thread(shop.view, await request.body())
        if isinstance(body, bytes):
            response = fastapi.Response(body, answer.status, answer.headers)
        elif isinstance(body, Path):
            response = fastapi.responses.FileResponse(body, answer.status)
        else:
            stream = async_chunks(body)
            response = fastapi.responses.StreamingResponse(stream, answer.status, answer.headers)
        if answer.cookie:
            response.set_cookie("session", "secret")
        return response

    defaults = {"caller": lambda scope: dict(scope["headers"]).get(b"x-user")}
    client = semel.AsyncClient(address, **options.pop("client_options", {}))
    app.add_middleware(semel.asgi.IdempotencyMiddleware, client=client, **defaults | options)
    return app


def flask_app(shop, address, options):
    app = flask.Flask("shop")

    @app.route("/<path:path>", methods=METHODS)
    def view(path):
        answer, body = shop.view(flask.request.get_data())
        if isinstance(body, Path):
            response = flask.make_response(flask.send_file(body), answer.status)
        else:
            content = body if isinstance(body, bytes) else chunks(body)
            response = flask.Response(content, answer.status, answer.headers)
        if answer.cookie:
            response.set_cookie("session", "secret")
        return response

    defaults = {"caller": lambda environ: environ.get("HTTP_X_USER")}
    client = semel.Client(address, **options.pop("client_options", {}))
    app.wsgi_app = semel.wsgi.IdempotencyMiddleware(
        app.wsgi_app, client=client, **defaults | options
    )
    return app


def django_app(shop, address, options, handler):
    def respond(answer, body, stream):
        if isinstance(body, bytes):
            response = http.HttpResponse(body, status=answer.status, headers=answer.headers)
        elif isinstance(body, Path):
            response = http.FileResponse(body.open("rb"), status=answer.status)
        else:
            response = http.StreamingHttpResponse(
                stream(body), status=answer.status, headers=answer.headers
            )
        if answer.cookie:
            response.set_cookie("session", "secret")
        return response

    def view(request):
        return respond(*shop.view(request.body), chunks)

    async def async_view(request):
        return respond(*await asyncio.to_thread(shop.view, request.body), async_chunks)

    urls = types.ModuleType("urls")
    urls.urlpatterns = [re_path("", async_view if handler is ASGIHandler else view)]

    class Handler(handler):
        def resolve_request(self, request):
            request.urlconf = urls
            return super().resolve_request(request)

    defaults = {"caller": lambda request: request.headers.get("X-User")}
    client = semel.Client(address, **options.pop("client_options", {}))
    outer, inner = options.pop("outer", []), options.pop("inner", [])
    with override_settings(
        MIDDLEWARE=[*outer, "semel.django.IdempotencyMiddleware", *inner],
        SEMEL_IDEMPOTENCY={"client": client, **defaults, **options},
    ):
        return Handler()


@contextlib.contextmanager
def serve_asgi(app):
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(30)


@contextlib.contextmanager
def serve_wsgi(app):
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server.port
    finally:
        server.shutdown()


def serve_gateway(shop, address, options):
    service = fastapi_app(shop, address, {})
    service.user_middleware.clear()
    return gateway_before(serve_asgi, service, shop, address, options)


FRAMEWORKS = {
    "gateway": serve_gateway,
    "fastapi": lambda *args: serve_asgi(fastapi_app(*args)),
    "flask": lambda *args: serve_wsgi(flask_app(*args)),
    "django-wsgi": lambda *args: serve_wsgi(django_app(*args, WSGIHandler)),
    "django-asgi": lambda *args: serve_asgi(django_app(*args, ASGIHandler)),
}
