"""The FastAPI decorator."""

from typing import Annotated

import pytest
from fastapi import APIRouter, BackgroundTasks, Depends, Form, HTTPException
from fastapi import Request as FastApiRequest
from fastapi.responses import JSONResponse, Response, StreamingResponse

import semel
from semel import State
from semel.fastapi import idempotent
from tests.middleware.apps import problem, replayed
from tests.middleware.decorated.routes import Order, PaymentOut, current_user


@pytest.fixture
def state(client, key):
    return lambda: client.lookup(key, operation="pay", scope="ann").state


async def test_it_runs_after_dependencies_and_validation(app, protect, post, state):
    router, runs = APIRouter(prefix="/v1"), []

    @router.post("/pay", status_code=201)
    @protect()
    async def pay(order: Order, request: FastApiRequest, response: Response):
        runs.append(request.url.path)
        response.headers["Location"] = f"/payments/{len(runs)}"
        response.set_cookie("session", "secret")
        return {"run": len(runs)}

    app.include_router(router)
    assert (await post("/v1/pay", json={"cents": -1})).status_code == 422
    assert state() is State.ABSENT
    first, again = await post("/v1/pay"), await post("/v1/pay")
    assert (again.status_code, again.content, replayed(again)) == (201, first.content, True)
    assert (again.headers["Location"], "Set-Cookie" in again.headers) == ("/payments/1", False)
    assert problem(await post("/v1/pay", json={"cents": 6})) == (422, "mismatch")
    assert (await post("/v1/pay", user="bob")).json() == {"run": 2}
    app.dependency_overrides[current_user] = lambda: current_user("suspended")
    assert (await post("/v1/pay")).status_code == 403
    assert runs == ["/v1/pay"] * 2


@pytest.mark.parametrize(
    "answer",
    [
        lambda: JSONResponse({"paid": True}, 202),
        lambda: StreamingResponse(iter([b"pa", b"id"])),
        lambda: Response(status_code=204),
        lambda: (_ for _ in ()).throw(HTTPException(402, "declined")),
    ],
    ids=["JSONResponse", "stream", "204", "HTTPException"],
)
async def test_any_response_replays_as_fastapi_sent_it(app, protect, post, answer):
    @app.post("/pay")
    @protect()
    def pay(cents: Annotated[int, Form()]):
        return answer()

    first, again = [await post(data={"cents": "5"}) for _ in range(2)]
    assert (again.status_code, again.content) == (first.status_code, first.content)
    assert (replayed(first), replayed(again)) == (False, True)
    assert problem(await post(data={"cents": "6"})) == (422, "mismatch")


async def test_a_dependency_that_fails_after_the_response_is_unknown(app, protect, post):
    def commit():
        yield
        raise OSError

    app.post("/pay", dependencies=[Depends(commit)])(protect()(lambda: "paid"))
    assert (await post()).json() == "paid"
    assert problem(await post()) == (409, "held")


async def test_a_background_task_runs_once_and_may_fail(app, protect, post):
    runs = []

    @app.post("/pay")
    @protect()
    def pay(tasks: BackgroundTasks):
        tasks.add_task(lambda: runs.append(1) or 1 / 0)

    await post()
    assert (replayed(await post()), runs) == (True, [1])


async def test_requests_with_no_key_no_account_or_too_much_body(app, protect, post):
    def pay():
        return semel.current().downstream_key("charge")

    app.post("/pay")(protect(max_body=20)(pay))
    app.post("/strict")(protect(required=True, caller=lambda: None)(pay))
    app.post("/signup")(protect("signup", caller=None, public=lambda _: True)(pay))
    assert (await post(key=None)).json() != (await post(key=None)).json()
    assert problem(await post(content=bytes(21))) == (413, "body-too-large")
    assert problem(await post("/strict", key=None)) == (400, "key-missing")
    assert problem(await post("/strict")) == (401, "unauthenticated")
    assert (await post("/signup")).json() == (await post("/signup", user="bob")).json()


async def test_a_bound_method_with_annotations_as_text(app, protect, post):
    class Shop:
        @protect()
        def pay(self, order: "Order") -> "int":
            return order.cents

    app.add_api_route("/pay", Shop().pay, methods=["POST"])
    assert [(await post()).json(), replayed(await post())] == [5, True]


async def test_reconcile(app, protect, post):
    def reconcile(request, body):
        return semel.Result(code=201, body=request.url.path.encode() + body)

    app.post("/pay")(protect(reconcile=reconcile)(lambda: 1 / 0))
    assert (await post(content=b"!")).status_code == 500
    assert (await post(content=b"!")).text == "/pay!"


def test_openapi_shows_the_header_and_the_refusals(app):
    router = APIRouter()
    protect = idempotent(semel.AsyncClient(), "pay", caller=current_user, on_unknown="hold")

    @router.post("/pay", responses={409: {"description": "Sold out"}})
    @protect
    def pay(order: Order) -> PaymentOut:
        """Takes a payment."""

    app.include_router(router)
    app.post("/other")(lambda: None)
    paths = app.openapi()["paths"]
    operation = paths["/pay"]["post"]
    assert (operation["summary"], operation["description"]) == ("Pay", "Takes a payment.")
    assert [each["name"] for each in operation["parameters"]] == ["user", "Idempotency-Key"]
    answers = operation["responses"]
    assert answers["200"]["content"]["application/json"]["schema"]["$ref"].endswith("PaymentOut")
    assert answers["409"]["description"] == "Sold out"
    assert list(answers["409"]["content"]) == ["application/problem+json"]
    assert list(answers["422"]["content"]) == ["application/json", "application/problem+json"]
    assert list(paths["/other"]["post"]["responses"]) == ["200"]


def test_a_mistake_stops_the_app_at_its_start(app):
    def protect(**options):
        return idempotent(semel.AsyncClient(), "pay", **{"caller": current_user} | options)

    def generator():
        yield

    for mistake, cause in [
        (lambda: protect(), "on_unknown is required"),
        (lambda: protect(on_unknown="hold", caller=None), "caller must be"),
        (lambda: protect(on_unknown="hold", lease=0), "lease"),
        (lambda: protect(on_unknown="hold", receipt="db"), "hold"),
        (lambda: protect(receipt="db", enforce=False), "enforce"),
        (lambda: protect(receipt="db")(lambda session: None), "receipt='db' names no parameter"),
        (lambda: protect(on_unknown="hold")(generator), "generator"),
        (lambda: protect(on_unknown="hold")(app.post("/")(lambda: None)), "under the route"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            mistake()
