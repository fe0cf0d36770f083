"""FastAPI's own ways: dependencies that commit late, refusals by its router, its middleware."""

import asyncio
from contextlib import suppress
from typing import Annotated

import httpx
import pytest
import sqlalchemy as sa
import uvicorn
from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, PositiveInt
from sqlalchemy.orm import Session

import semel
from semel import State
from semel._middleware.options import MiddlewareTimings
from semel.asgi import IdempotencyMiddleware
from tests.middleware.apps import PATIENT, problem, replayed


class Order(BaseModel):
    cents: PositiveInt


async def pass_through(request, call_next):
    return await call_next(request)


@pytest.fixture(params=["added", "around", "over other middleware", "over a mount"])
def layout(request):
    return request.param


@pytest.fixture
async def protect(grpc_addr, layout, key):
    """Puts the middleware on an app, and returns a function that posts to it."""
    async with semel.AsyncClient(grpc_addr) as client:

        def protect(app, outer=None, **options):
            options = {"on_unknown": "hold", "timings": PATIENT} | options
            options |= {"client": client, "operation": "http", "caller": lambda _: "ann"}
            if layout == "over a mount":
                app, mounted = FastAPI(), app
                app.mount("/", mounted)
            if layout == "over other middleware":
                app.middleware("http")(pass_through)
                app.add_middleware(GZipMiddleware)
            if layout == "around":
                app = IdempotencyMiddleware(app, **options)
            else:
                app.add_middleware(IdempotencyMiddleware, **options)
            if outer:
                app.middleware("http")(outer)

            async def post(path="/pay", method="POST", **request):
                transport = httpx.ASGITransport(app, raise_app_exceptions=False)
                async with httpx.AsyncClient(transport=transport, base_url="http://shop") as http:
                    headers = {"Idempotency-Key": key}
                    return await http.request(method, path, headers=headers, **request)

            return post

        yield protect


@pytest.fixture
def state(client, key):
    return lambda: client.lookup(key, operation="http", scope="ann", wait=30).state


@pytest.fixture
def ledger(tmp_path):
    """A database that refuses the amount 0, but only at the commit."""
    engine = sa.create_engine(f"sqlite:///{tmp_path}/shop.db")
    sa.event.listen(engine, "connect", lambda db, _: db.execute("PRAGMA foreign_keys = ON"))
    with engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE amounts (cents int PRIMARY KEY)")
        db.exec_driver_sql("INSERT INTO amounts VALUES (1)")
        db.exec_driver_sql(
            "CREATE TABLE ledger (cents int REFERENCES amounts DEFERRABLE INITIALLY DEFERRED)"
        )
    yield engine
    engine.dispose()


def insert(db, cents):
    db.execute(sa.text("INSERT INTO ledger VALUES (:cents)"), {"cents": cents})


def rows(ledger):
    with ledger.connect() as db:
        return db.exec_driver_sql("SELECT count(*) FROM ledger").scalar()


async def test_a_commit_that_fails_in_a_dependency_is_never_replayed(protect, ledger, state):
    app, amounts = FastAPI(), [0, 1]

    def session():
        with Session(ledger) as db, db.begin():
            yield db

    @app.post("/pay", status_code=201)
    def pay(db: Annotated[Session, Depends(session)]):
        insert(db, cents := amounts.pop(0))
        return cents

    post = protect(app, on_unknown="retry")
    await post()
    assert (state(), rows(ledger)) == (State.UNKNOWN, 0)
    assert [(await post()).json() for _ in range(2)] == [1, 1]
    assert rows(ledger) == 1


@pytest.mark.parametrize("receipt", [None, "db"])
async def test_a_failed_commit_that_a_dependency_swallows_is_never_replayed(
    protect, ledger, state, client, key, receipt
):
    app, amounts = FastAPI(), [0, 1]
    with Session(ledger) as db:
        semel.receipts.create_table(db)

    def session():
        with suppress(sa.exc.IntegrityError), Session(ledger) as db, db.begin():
            yield db

    def write(db):
        insert(db, cents := amounts.pop(0))
        return cents

    if receipt:
        write = client.idempotent("write", key=lambda: key, scope="", receipt=receipt)(write)

    @app.post("/pay", status_code=201)
    def pay(db: Annotated[Session, Depends(session)]):
        return write(db)

    post = protect(app, on_unknown="retry")
    assert ((await post()).status_code, state()) == (201, State.UNKNOWN)
    assert ([(await post()).json() for _ in range(2)], rows(ledger)) == ([1, 1], 1)


@pytest.mark.parametrize("fails", ["commit", "task", "task, swallowed"])
@pytest.mark.parametrize("status", [201, 204])
async def test_any_exception_at_a_dependency_is_unknown(protect, state, fails, status):
    app = FastAPI()

    async def transaction():  # of a library that Semel knows nothing about
        try:
            yield
        except ZeroDivisionError:
            if fails == "task":
                raise
        if fails == "commit":
            raise OSError

    @app.post("/pay", status_code=status, dependencies=[Depends(transaction)])
    def pay(tasks: BackgroundTasks):
        tasks.add_task(lambda: 1 / (fails == "commit"))

    post = protect(app)
    assert (await post()).status_code == status
    assert (state(), problem(await post())) == (State.UNKNOWN, (409, "held"))


async def test_with_no_such_dependency_the_response_is_stored_before_its_tasks(
    protect, client, key
):
    app, seen = FastAPI(), []

    def task():
        seen.append(client.lookup(key, operation="http", scope="ann", wait=30).state)
        raise OSError

    app.post("/pay")(lambda tasks=Depends(_tasks): tasks.add_task(task))  # noqa: B008
    post = protect(app)
    await post()
    assert (replayed(await post()), seen) == (True, [State.COMPLETED])


def _tasks(tasks: BackgroundTasks):
    return tasks


async def test_a_long_task_does_not_hold_the_response_back(grpc_addr, state, key):
    app, sent = FastAPI(), asyncio.Event()

    def session():
        yield

    @app.post("/pay", dependencies=[Depends(session)])
    def pay(tasks: BackgroundTasks):
        tasks.add_task(sent.wait)

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        if message["type"] == "http.response.body":
            sent.set()

    scope = {"type": "http", "method": "POST", "path": "/pay", "query_string": b""}
    scope["headers"] = [(b"idempotency-key", key.encode())]
    async with semel.AsyncClient(grpc_addr) as client, asyncio.timeout(60):
        options = {
            "operation": "http",
            "on_unknown": "hold",
            "timings": MiddlewareTimings(recording=30),
        }
        guarded = IdempotencyMiddleware(app, client=client, caller=lambda _: "ann", **options)
        await guarded(scope, receive, send)
    assert state() is State.COMPLETED


async def test_a_commit_that_fails_in_inner_asgi_middleware_is_unknown(protect, state):
    def commit_last(app):
        async def middleware(scope, receive, send):
            await app(scope, receive, send)
            raise OSError("the commit failed")

        return middleware

    app = FastAPI()
    app.post("/pay")(lambda: "paid")
    app.add_middleware(commit_last)
    await protect(app)()
    assert state() is State.UNKNOWN


@pytest.mark.parametrize("layout", ["added"])
async def test_a_commit_in_outer_middleware_decides(protect, ledger, state):
    app, amounts = FastAPI(), [0, 1]

    @app.post("/pay")
    def pay(request: Request):
        insert(request.state.db, cents := amounts.pop(0))
        return cents

    async def transaction(request, call_next):
        with Session(ledger) as request.state.db, request.state.db.begin():
            return await call_next(request)

    post = protect(app, outer=transaction, on_unknown="retry")
    assert ((await post()).status_code, state()) == (500, State.UNKNOWN)
    assert ((await post()).json(), state()) == (1, State.COMPLETED)
    assert (replayed(await post()), rows(ledger)) == (True, 1)


async def test_a_broken_stream_that_inner_middleware_hides_is_not_stored(protect, state):
    def chunks():
        yield b"half"
        raise OSError

    app = FastAPI()
    app.post("/pay")(lambda: StreamingResponse(chunks()))
    app.middleware("http")(pass_through)
    await protect(app)()
    assert state() is State.UNKNOWN


@pytest.mark.parametrize("status", [422, 400])
async def test_a_corrected_body_runs_after_a_validation_error(protect, status):
    app, router = FastAPI(), APIRouter()
    router.post("/pay")(_pay)
    app.include_router(router)
    if status == 400:
        app.exception_handler(RequestValidationError)(lambda *_: JSONResponse({}, 400))
    post = protect(app)
    for wrong in [{"json": {"cents": -1}}, {"content": b"{"}]:
        refused = await post(**wrong)
        assert (refused.status_code, "Idempotency-Problem" in refused.headers) == (status, False)
    assert (await post(json={"cents": 1})).json() == 1
    assert problem(await post(json={"cents": 2})) == (422, "mismatch")


def _pay(order: Order):
    return order.cents


async def test_an_old_replicas_404_and_405_do_not_use_up_the_key(protect):
    old, new = FastAPI(), FastAPI()
    old.get("/orders")(lambda: "none")
    new.post("/pay")(lambda: "paid")
    to_old, to_new = protect(old), protect(new)
    assert [(await to_old(path)).status_code for path in ["/orders", "/pay"]] == [405, 404]
    assert (await to_new()).json() == "paid"


@pytest.mark.parametrize(
    "error", [HTTPException(404), HTTPException(405), RequestValidationError([])], ids=repr
)
async def test_the_same_answers_from_a_handler_are_stored(protect, error):
    app = FastAPI()

    @app.post("/pay")
    async def pay():
        raise error

    post = protect(app)
    await post()
    assert replayed(await post())


async def test_a_404_handler_that_does_the_work_is_protected(protect):
    app = FastAPI()
    app.exception_handler(404)(lambda *_: JSONResponse("paid by the old system", 201))
    post = protect(app)
    await post()
    assert replayed(await post())


async def test_a_dependency_that_acted_before_validation_failed_is_unknown(protect, state):
    app = FastAPI()
    reserve = Depends(lambda: semel.current().downstream_key("reserve"))
    app.post("/pay", dependencies=[reserve])(_pay)
    assert (await protect(app)(json={})).status_code == 422
    assert state() is State.UNKNOWN


async def test_a_wrong_option_stops_uvicorn_at_its_start(caplog):
    app = FastAPI()
    options = {"operation": "shop", "caller": print, "on_unknown": "hold", "lease": 0}
    app.add_middleware(IdempotencyMiddleware, client=semel.AsyncClient(), **options)
    config = uvicorn.Config(app, log_config=None)
    config.load()
    lifespan = config.lifespan_class(config)
    await lifespan.startup()
    assert lifespan.should_exit
    assert "lease must be" in caplog.text
