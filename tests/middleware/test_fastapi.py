"""The FastAPI decorator."""

from types import SimpleNamespace
from typing import Annotated

import httpx
import pytest
import sqlalchemy as sa
from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, Form, Header, HTTPException
from fastapi import Request as FastApiRequest
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field, PositiveInt
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import semel
from semel import State
from semel.fastapi import idempotent
from semel_server.testing.sandbox import Sandbox
from tests.middleware.apps import PATIENT, problem, replayed
from tests.middleware.workers import Worker, settled


class Base(DeclarativeBase):
    pass


class Payment(Base):
    __tablename__ = "payments"
    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]
    card: Mapped[str] = mapped_column(default="secret")


class Order(BaseModel):
    cents: PositiveInt


class PaymentOut(BaseModel):
    id: int
    cents: int = Field(serialization_alias="amountCents")


def current_user(user: Annotated[str, Header()]):
    if user == "suspended":
        raise HTTPException(403)
    return SimpleNamespace(id=user)


@pytest.fixture(scope="module")
def server_settings():
    return {"namespaces": {"default": {}, "hasty": {"lease": "2s"}}}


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


@pytest.fixture
def state(client, key):
    return lambda: client.lookup(key, operation="pay", scope="ann").state


@pytest.fixture
def engine(database):
    engine = sa.create_engine(database.replace("://", "+psycopg://", 1))
    Base.metadata.create_all(engine)
    with Session(engine) as db:
        semel.receipts.create_table(db)
    yield engine
    engine.dispose()


@pytest.fixture
def rows(engine):
    def rows(table="payments"):
        with engine.connect() as db:
            return db.exec_driver_sql(f"SELECT count(*) FROM {table}").scalar()

    return rows


@pytest.fixture(params=["plain", "already read", "commits", "begins", "function scope"])
def db(request, engine):
    """The ways in which apps write a session dependency."""

    def session():
        with Session(engine) as db:
            if request.param == "begins":
                db.begin()
            if request.param == "already read":
                db.execute(sa.text("SELECT 1"))
            yield db
            if request.param in ("commits", "begins", "function scope"):
                db.commit()

    scope = "function" if request.param == "function scope" else None
    return Annotated[Session, Depends(session, scope=scope)]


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


async def test_reconcile(app, protect, post):
    def reconcile(request, body):
        return semel.Result(code=201, body=request.url.path.encode() + body)

    app.post("/pay")(protect(reconcile=reconcile)(lambda: 1 / 0))
    assert (await post(content=b"!")).status_code == 500
    assert (await post(content=b"!")).text == "/pay!"


@pytest.mark.parametrize("commits", [False, True], ids=["adds", "commits"])
async def test_one_record_and_one_transaction_cover_the_request(
    app, protect, post, db, rows, commits
):
    @app.post("/pay", status_code=201, response_model=PaymentOut)
    @protect(receipt="db")
    def pay(order: Order, db: db):
        db.add(payment := Payment(cents=order.cents))
        if commits:
            db.commit()
            db.refresh(payment)
        return payment

    first, again = await post(), await post()
    assert first.json() == again.json() == {"id": 1, "amountCents": 5}
    assert (again.status_code, replayed(again), rows(), rows("semel_receipts")) == (201, True, 1, 1)
    assert (await post(key=None)).json()["id"] == rows() == 2


@pytest.mark.parametrize("failure", ["raises", "402", "503", "serialisation", "stream"])
async def test_a_failure_rolls_the_rows_back(app, protect, post, db, rows, failure):
    failures = [failure] * 2

    @app.post("/pay", response_model=PaymentOut)
    @protect(receipt="db")
    def pay(db: db):
        db.add(payment := Payment(cents=1))
        db.flush()
        match failures and failures.pop():
            case "raises":
                raise OSError
            case "402":
                raise HTTPException(402)
            case "503":
                return Response(status_code=503)
            case "serialisation":
                return {"id": "none"}
            case "stream":
                return StreamingResponse(iter([b""]))
        return payment

    assert [(await post(key=None)).is_error, (await post()).is_error, rows()] == [True, True, 0]
    assert ((await post()).status_code, rows()) == ((402, 0) if failure == "402" else (200, 1))


async def test_a_commit_that_fails_is_never_replayed(app, protect, post, db, engine, rows):
    with engine.begin() as connection:
        connection.exec_driver_sql("ALTER TABLE payments ADD UNIQUE (cents) INITIALLY DEFERRED")
    amounts = [[1, 1], [1]]

    @app.post("/pay", status_code=201)
    @protect(receipt="db")
    def pay(db: db):
        db.add_all(Payment(cents=cents) for cents in amounts[0])
        return amounts.pop(0)

    await post()
    assert [(await post()).json(), (await post()).json(), rows()] == [[1], [1], 1]


async def test_an_async_session_whose_receipt_outlives_semels_record(app, post, engine, rows):
    async_engine = create_async_engine(engine.url)

    async def session():
        async with AsyncSession(async_engine) as db:
            yield db

    @app.post("/pay", response_model=PaymentOut)
    @idempotent(semel.AsyncClient(), "pay", caller=current_user, receipt="db", timings=PATIENT)
    async def pay(order: Order, db: Annotated[AsyncSession, Depends(session)]):
        db.add(payment := Payment(cents=order.cents))
        return payment

    with Sandbox():
        first = await post()
    with Sandbox():
        assert problem(await post(json={"cents": 6})) == (422, "mismatch")
        again = await post()
    assert (again.content, replayed(again), rows()) == (first.content, True, 1)
    await async_engine.dispose()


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


@pytest.mark.extended
def test_the_how_to_with_a_worker_killed_in_the_middle_of_a_call(
    grpc_addr, database, postgres, key
):
    env = {"SEMEL_ADDRESS": grpc_addr, "SEMEL_NAMESPACE": "hasty", "DATABASE_URL": database}
    with Worker("tests.middleware.fastapi_project:app", "uvicorn", **env) as worker:

        def sender(path, key):
            return lambda: worker.post(path, {"User": "ann", "Idempotency-Key": key}, json=order)

        order, ids = {"cents": 5}, []
        for point in ["before the commit", "after the commit"]:
            worker.die_at(point, pay := sender("/payments", key + point))
            answer = settled(pay)
            ids.append((answer.json()["id"],))
            assert postgres.sql("SELECT id FROM payments", url=database) == ids
            assert replayed(answer) == (point == "after the commit")
        worker.die_at("after the charge", charge := sender("/charges", key))
        assert (problem(settled(charge)), worker.charges) == ((409, "held"), 1)
