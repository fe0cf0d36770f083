"""The middleware beside a FastAPI whose insides it does not know."""

import subprocess
import sys

import pytest
from fastapi import Depends, FastAPI
from fastapi.responses import Response
from fastapi.testclient import TestClient

import semel
from semel import State
from semel.asgi import IdempotencyMiddleware
from tests.middleware.apps import PATIENT
from tests.support.overlays import overlay

APP = """
import fastapi, semel, semel.asgi, uvicorn

app = fastapi.FastAPI()
options = dict(client=semel.AsyncClient(), operation="shop", caller=str, on_unknown="hold")
app.add_middleware(semel.asgi.IdempotencyMiddleware, **options)
uvicorn.run(app, host="127.0.0.1", port=0)
"""


@pytest.mark.extended
@pytest.mark.timeout(1200)
def test_an_app_on_too_old_a_fastapi_does_not_start():
    env = overlay("fastapi==0.105.0")
    done = subprocess.run(
        [sys.executable, "-c", APP], env=env, capture_output=True, text=True, timeout=120
    )
    assert "needs fastapi 0.106 or later" in done.stderr
    assert "Application startup failed" in done.stderr


def test_a_failed_commit_is_not_stored_if_the_stack_has_another_name(grpc_addr, client, key):
    class AfterRenaming(Response):
        async def __call__(self, scope, receive, send):
            scope["another_name"] = scope.pop("fastapi_inner_astack")
            await super().__call__(scope, receive, send)

    def transaction():
        yield
        raise RuntimeError("the commit failed")

    app = FastAPI()
    app.post("/pay", dependencies=[Depends(transaction)])(lambda: AfterRenaming(status_code=201))
    options = {"operation": "http", "caller": lambda _: "ann", "on_unknown": "hold"}
    app.add_middleware(
        IdempotencyMiddleware, client=semel.AsyncClient(grpc_addr), timings=PATIENT, **options
    )
    TestClient(app, raise_server_exceptions=False).post("/pay", headers={"Idempotency-Key": key})
    assert client.lookup(key, operation="http", scope="ann").state is State.UNKNOWN
