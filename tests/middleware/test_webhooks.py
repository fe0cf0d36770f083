"""docs/how-to/webhooks.md, run as printed."""

import hmac
import json
import textwrap
import tomllib
from datetime import timedelta
from functools import partial

import pytest
from django.test import RequestFactory
from django.urls import include, path
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.testclient import TestClient

import semel
from semel.asgi import IdempotencyMiddleware
from semel.fastapi import idempotent
from semel_server.testing.sandbox import Sandbox
from tests.middleware.apps import PATIENT
from tests.support.snippets import blocks


def signature(body, secret=b"shared"):
    return hmac.new(secret, body, "sha256").hexdigest()


async def verify(request: Request):
    if request.headers["Signature"] != signature(await request.body()):
        raise HTTPException(400)
    return "stripe"


@pytest.mark.parametrize("way", ["middleware", "retry", "hold"])
def test_an_event_is_handled_once_and_a_forgery_never(way):
    app, handled = FastAPI(), []

    async def handle(request: Request):
        await verify(request)
        handled.append(await request.json())

    if way == "middleware":
        exec(textwrap.dedent(blocks("webhooks.md")[0]), {"app": app})
    else:
        options = {"key": "/id", "key_only": True, "retention": timedelta(days=30)}
        protect = idempotent(
            semel.AsyncClient(), "events", caller=Depends(verify), on_unknown=way, **options
        )
        handle = protect(handle)
    app.post("/webhooks/stripe")(handle)

    def deliver(secret=b"shared", **event):
        body = json.dumps({"id": "evt_1"} | event).encode()
        headers = {"Signature": signature(body, secret), "Content-Type": "application/json"}
        return http.post("/webhooks/stripe", content=body, headers=headers).status_code

    with Sandbox() as sandbox, TestClient(app) as http:
        settings = tomllib.loads(blocks("webhooks.md", "toml")[0])["namespaces"]["default"]
        sandbox.configure("default", **settings)
        assert deliver(b"guessed", amount=999) == 400
        assert deliver(pending_webhooks=2) == deliver(pending_webhooks=1) == 200
        sandbox.advance(timedelta(days=3))
        assert deliver(pending_webhooks=0) == deliver(id="evt_2") == 200
    assert handled == [{"id": "evt_1", "pending_webhooks": 2}, {"id": "evt_2"}]


def fastapi_hooks(grpc_addr, handle, middleware=False, **options):
    app = FastAPI()

    def hook(team: str):
        return handle(team)

    client = semel.AsyncClient(grpc_addr)
    if middleware:
        given = {"IdempotencyMiddleware": lambda _, **printed: options.update(printed)}
        exec(blocks("webhooks.md")[1], given)
        app.add_middleware(IdempotencyMiddleware, client=client, when=bool, **options)
    else:
        hook = idempotent(client, caller=lambda: "github", **options)(hook)
    app.post("/hooks/{team}")(hook)
    return TestClient(app).post


def drf_hooks(grpc_addr, handle, **options):
    from rest_framework import parsers, renderers, response, views

    import semel.drf

    class Hook(views.APIView):
        authentication_classes = permission_classes = ()
        parser_classes, renderer_classes = [parsers.JSONParser], [renderers.JSONRenderer]

        def perform_authentication(self, request):
            """These settings have no user model."""

        @semel.drf.idempotent(semel.Client(grpc_addr), caller=lambda _: "github", **options)
        def post(self, request, team):
            return response.Response(handle(team))

    def post(url, data):
        request = RequestFactory().post(url, data)
        route = path("hooks/<team>", include([path("", Hook.as_view())]))
        match = request.resolver_match = route.resolve(url[1:])
        return match.func(request, **match.kwargs)

    return post


@pytest.mark.parametrize(
    "hooks",
    [fastapi_hooks, drf_hooks, partial(fastapi_hooks, middleware=True)],
    ids=["fastapi", "drf", "middleware"],
)
def test_an_event_for_two_teams_reaches_each_once(grpc_addr, key, hooks):
    reached = []
    options = {"key": "/id", "key_only": True, "on_unknown": "retry", "timings": PATIENT}
    post = hooks(grpc_addr, reached.append, operation="hooks", **options)
    for team in ["red", "blue"] * 2:
        assert post(f"/hooks/{team}", data={"id": key}).status_code == 200
    assert reached == ["red", "blue"]
