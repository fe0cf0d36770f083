"""`check_endpoint` and `crash`, with the test clients of FastAPI, httpx and Flask."""

import subprocess
import sys
from typing import Annotated

import flask
import httpx
import pytest
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

import semel
import semel.asgi
import semel.receipts
import semel.wsgi
from semel.fastapi import idempotent
from tests.support.programs import ROOT

BODIES = {"body": {"cents": 5}, "changed": {"cents": 6}}


class Provider:
    charges: list

    def charge(self, key=None):
        if key is None or key not in self.charges:
            self.charges.append(key)
        return {"charge": len(self.charges)}

    async def acharge(self):
        return self.charge()


provider = Provider()


@pytest.fixture(autouse=True)
def no_charges():
    provider.charges = []


def charges():
    return len(provider.charges)


def sender(http):
    return lambda key, body: http.post("/pay", json=body, headers={"Idempotency-Key": key})


def fastapi_shop(pay=lambda: provider.charge(), **options):
    app = FastAPI()

    def route(order: dict):
        return pay()

    if options:
        route = idempotent(semel.AsyncClient(), "pay", caller=lambda: "ann", **options)(route)
    app.post("/pay", status_code=201)(route)
    return TestClient(app)


def flask_shop(pay=lambda: provider.charge(), **options):
    app = flask.Flask("shop")
    app.post("/pay")(lambda: pay())
    if options:
        app.wsgi_app = semel.wsgi.IdempotencyMiddleware(
            app.wsgi_app, client=semel.Client(), operation="pay", caller=lambda _: "ann", **options
        )
    return app.test_client()


@pytest.fixture(params=[fastapi_shop, flask_shop])
def shop(request):
    return request.param


@pytest.mark.parametrize("wait", [0, 30])
def test_a_protected_endpoint_passes(semel_sandbox, shop, wait):
    statuses = []
    with shop(on_unknown="hold", wait=wait) as http:

        def send(key, body):
            statuses.append((response := sender(http)(key, body)).status_code)
            return response

        semel_sandbox.check_endpoint(send, count=charges, **BODIES)

    ok = statuses[0]
    assert statuses == [ok, ok, 422, ok, ok if wait else 409, ok, ok, 409]
    assert charges() == 3


def test_an_unprotected_endpoint_fails(semel_sandbox, shop):
    with pytest.raises(AssertionError, match=r"a duplicate, one key had 2 effects.*not protected"):
        semel_sandbox.check_endpoint(sender(shop()), count=charges, **BODIES)


def test_an_endpoint_that_only_looks_protected_fails(semel_sandbox):
    http = flask_shop(lambda: provider.charge(flask.request.headers["Idempotency-Key"]))
    with pytest.raises(AssertionError, match="never asked Semel"):
        semel_sandbox.check_endpoint(sender(http), count=charges, **BODIES)


def test_a_counter_that_sees_nothing_fails(semel_sandbox):
    with pytest.raises(AssertionError, match=r"changed count\(\) by 0"):
        semel_sandbox.check_endpoint(sender(flask_shop(on_unknown="hold")), count=int, **BODIES)


def test_retry_passes_only_with_a_downstream_key(semel_sandbox, shop):
    http = shop(lambda: provider.charge(semel.current().downstream_key("pay")), on_unknown="retry")
    semel_sandbox.check_endpoint(sender(http), count=charges, **BODIES)
    with pytest.raises(AssertionError, match="lost response, one key had 2 effects"):
        semel_sandbox.check_endpoint(sender(shop(on_unknown="retry")), count=charges, **BODIES)


def test_an_endpoint_that_replays_for_a_changed_body_fails(semel_sandbox):
    send = sender(fastapi_shop(on_unknown="hold", key_only=True))
    semel_sandbox.check_endpoint(send, count=charges, body={"cents": 5}, changed=None)
    with pytest.raises(AssertionError, match=r"a changed body got 201 .* should get a refusal"):
        semel_sandbox.check_endpoint(send, count=charges, **BODIES)


def test_a_function_is_checked_as_an_endpoint_is(semel_sandbox):
    @semel.Client().idempotent("pay", key=lambda key: key, scope="", on_unknown="hold")
    def pay(key, order):
        return provider.charge()

    semel_sandbox.check_endpoint(pay, count=charges, **BODIES)
    assert charges() == 3


@pytest.mark.parametrize(("point", "made"), [("before", 0), ("after", 1)])
def test_a_crash_holds_the_key(semel_sandbox, shop, point, made):
    def pay():
        try:
            return provider.charge()
        except Exception:
            return {"a crash runs no except clause": provider.charge()}

    with shop(pay, on_unknown="hold") as http:
        with semel_sandbox.crash(**{point: f"{__name__}.provider.charge"}):
            sender(http)("k", {})
        assert charges() == made
        assert sender(http)("k", {}).headers["Idempotency-Problem"] == "held"
        assert sender(http)("other", {}).status_code < 300


def test_a_crash_that_is_never_reached_fails(semel_sandbox):
    with (
        pytest.raises(AssertionError, match="nothing crashed"),
        semel_sandbox.crash(after=f"{__name__}.provider.acharge"),
    ):
        sender(flask_shop(on_unknown="hold"))("k", {})


def test_a_crash_rolls_back_a_route_with_a_receipt(semel_sandbox, tmp_path):
    engine, app = create_engine(f"sqlite:///{tmp_path}/shop.db"), FastAPI()
    with Session(engine) as db:
        db.execute(text("CREATE TABLE orders (id integer primary key)"))
        semel.receipts.create_table(db)
        db.commit()

    def session():
        with Session(engine) as db:
            yield db

    @app.post("/pay")
    @idempotent(semel.AsyncClient(), "pay", caller=lambda: "ann", receipt="db")
    def pay(order: dict, db: Annotated[Session, Depends(session)]):
        db.execute(text("INSERT INTO orders DEFAULT VALUES"))
        return provider.charge()

    def rows():
        with engine.connect() as db:
            return db.scalar(text("SELECT count(*) FROM orders"))

    with TestClient(app) as http:
        with semel_sandbox.crash(before=f"{__name__}.Provider.charge"):
            sender(http)("k", {})
        assert rows() == 0
        assert (sender(http)("k", {}).status_code, rows()) == (200, 1)
        semel_sandbox.check_endpoint(sender(http), count=rows, **BODIES)
    engine.dispose()


async def test_an_async_client(semel_sandbox):
    app = FastAPI()
    options = {"operation": "pay", "caller": lambda _: "ann", "on_unknown": "hold"}
    app.add_middleware(semel.asgi.IdempotencyMiddleware, client=semel.AsyncClient(), **options)

    @app.post("/pay")
    async def pay():
        return await provider.acharge()

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://s") as http:
        with pytest.raises(TypeError, match="acheck_endpoint"):
            semel_sandbox.check_endpoint(sender(http), count=charges, **BODIES)
        await semel_sandbox.acheck_endpoint(sender(http), count=charges, **BODIES)
        with semel_sandbox.crash(after=f"{__name__}.provider.acharge"):
            await sender(http)("k", {})
        assert ((await sender(http)("k", {})).status_code, charges()) == (409, 4)


def test_djangos_and_drfs_clients_in_a_test_case():
    command = [sys.executable, "-m", "tests.sandbox.django_suite"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "Ran 4 tests" in done.stderr, done.stderr
