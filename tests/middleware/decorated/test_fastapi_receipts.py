"""The FastAPI decorator with `receipt=`."""

import sys
from datetime import timedelta
from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import Depends, HTTPException
from fastapi.responses import Response, StreamingResponse
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import semel
from semel.fastapi import idempotent
from tests.middleware.apps import PATIENT, problem, replayed
from tests.middleware.decorated.routes import Order, PaymentOut, current_user
from tests.middleware.workers import Worker, settled


class Base(DeclarativeBase):
    pass


class Payment(Base):
    __tablename__ = "payments"
    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]
    card: Mapped[str] = mapped_column(default="secret")


@pytest.fixture(scope="module")
def server_settings():
    return {"namespaces": {"default": {}, "hasty": {"lease": "2s"}}}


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

    options = {"scope": "function"} if request.param == "function scope" else {}
    return Annotated[Session, Depends(session, **options)]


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


async def test_an_async_session_whose_receipt_outlives_semels_record(
    app, post, engine, rows, semel_sandbox
):
    async_engine = create_async_engine(engine.url)

    async def session():
        async with AsyncSession(async_engine) as db:
            yield db

    @app.post("/pay", response_model=PaymentOut)
    @idempotent(semel.AsyncClient(), "pay", caller=current_user, receipt="db", timings=PATIENT)
    async def pay(order: Order, db: Annotated[AsyncSession, Depends(session)]):
        db.add(payment := Payment(cents=order.cents))
        return payment

    first = await post()
    semel_sandbox.advance(timedelta(days=9))
    assert problem(await post(json={"cents": 6})) == (422, "mismatch")
    again = await post()
    assert (again.content, replayed(again), rows()) == (first.content, True, 1)
    await async_engine.dispose()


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


async def test_a_session_of_sqlalchemy_1_is_refused_at_start(protect, monkeypatch):
    monkeypatch.setattr(sa, "__version__", "1.4.54")
    monkeypatch.delitem(sys.modules, "semel.receipts._sqlalchemy", raising=False)

    def pay(db: Annotated[Session, Depends(Session)]):
        pass

    with pytest.raises(ImportError, match=r"needs sqlalchemy 2\.0 or later"):
        protect(receipt="db")(pay)
