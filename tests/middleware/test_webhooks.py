"""docs/how-to/webhooks.md, run as printed."""

import hmac
import json
import textwrap
import tomllib
from datetime import timedelta

import pytest
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.testclient import TestClient

import semel
from semel.fastapi import idempotent
from semel_server.testing.sandbox import Sandbox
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
