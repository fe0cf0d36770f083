import httpx
import pytest
from fastapi import FastAPI

import semel
from semel.fastapi import idempotent
from tests.middleware.apps import PATIENT
from tests.middleware.decorated.routes import current_user


@pytest.fixture
def app():
    return FastAPI()


@pytest.fixture
async def protect(grpc_addr):
    async with semel.AsyncClient(grpc_addr) as client:

        def protect(operation="pay", **options):
            if not options.keys() & {"receipt", "reconcile"}:
                options.setdefault("on_unknown", "hold")
            return idempotent(
                client, operation, **{"caller": current_user} | options, timings=PATIENT
            )

        yield protect


@pytest.fixture
def post(app, key):
    async def post(path="/pay", user="ann", key=key, **request):
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://shop") as http:
            headers = {"User": user} | ({"Idempotency-Key": key} if key else {})
            return await http.post(path, headers=headers, **(request or {"json": {"cents": 5}}))

    return post
