"""`after=`, and the `find` that reads receipts."""

import contextlib
import json
import os
import sys
from datetime import timedelta
from functools import partial
from typing import Annotated

import psycopg
import pytest
from django.db import transaction
from fastapi import Depends, FastAPI, HTTPException
from fastapi.testclient import TestClient
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import sessionmaker

import semel
import semel.fastapi
from semel import NOTHING_HAPPENED, Findings, Result, State
from tests.client import ledgers
from tests.client.ledgers import committed, insert, open_books
from tests.middleware.apps import PATIENT
from tests.ops.helpers import Api
from tests.reconcile.helpers import hold, settle, state
from tests.support.daemon import run
from tests.support.programs import ROOT
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def url(postgres):
    return open_books(postgres.create_database())


@pytest.fixture
def rows(url, operation):
    return lambda: [
        row[0] for row in committed(url, f"SELECT id FROM ledger WHERE payment = '{operation}'")
    ]


class Broker:
    """An `after=` that notes what it is given, and what it can see."""

    def __init__(self, look=lambda: None):
        self.sent, self.seen, self.down, self._look = [], [], False, look

    def __call__(self, result):
        self.seen.append((semel.current().downstream_key("ship"), self._look()))
        if self.down:
            raise ConnectionError
        self.sent.append(result)


def declare_pay(client, operation, after, **options):
    @client.idempotent(
        operation, key=lambda: "k", scope="alice", receipt="db", after=after, **options
    )
    def pay(db, cents: int = 5) -> int:
        if cents < 0:
            raise ValueError
        with db.cursor() as cursor:
            cursor.execute(insert(operation))
            return cursor.fetchone()[0]

    return pay


@pytest.fixture
def db(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection


@pytest.mark.parametrize(
    "kind", [ledgers.Psycopg, ledgers.AsyncPsycopg, ledgers.AlchemySession, ledgers.Django]
)
def test_it_runs_between_the_commit_and_the_completion_until_it_succeeds(
    kind, url, grpc_addr, client, operation, rows
):
    broker = Broker(lambda: (rows(), state(client, "pay", operation, "").state))
    ledger = kind(url, grpc_addr, after=broker)
    broker.down = True
    for _ in "12":
        with pytest.raises(ConnectionError):
            ledger.pay(operation)
    broker.down = False
    assert [ledger.pay(operation)] == [ledger.pay(operation)] == broker.sent == rows()
    key = semel.downstream_key("default", "pay", operation, "ship")
    assert broker.seen == [(key, (rows(), State.STARTED))] * 3


def test_it_does_not_follow_a_failure(client, operation, db):
    pay = declare_pay(client, operation, broker := Broker(), final_on=ValueError)
    with pytest.raises(ValueError):
        pay(db, -1)
    assert (broker.seen, state(client, operation, "k").state) == ([], State.FAILED)


@pytest.mark.parametrize("ending", ["commit", "rollback", "broker down"])
def test_inside_the_callers_transaction_it_waits_for_that_commit(
    client, operation, url, rows, ending
):
    pay = declare_pay(client, operation, broker := Broker(rows))
    broker.down = ending == "broker down"
    with ledgers.Django(url, None).connect() as db, transaction.atomic(db.alias):
        pay(db)
        assert broker.seen == []
        transaction.set_rollback(ending == "rollback", db.alias)
    record = client.lookup("k", operation=operation, scope="alice", wait=30)
    assert record.state is (State.COMPLETED if ending == "commit" else State.UNKNOWN)
    assert [seen for _, seen in broker.seen] == ([] if ending == "rollback" else [rows()])
    if ending == "broker down":  # Its caller has a result and will not retry, so a reconciler acts.
        broker.down = False
        find = semel.receipts.find(partial(psycopg.connect, url))
        assert settle(client, operation, find) == Findings(happened=1)
        assert broker.sent == rows()
        assert state(client, operation, "k").state is State.COMPLETED


def test_it_needs_a_receipt(client):
    with pytest.raises(TypeError, match="after= needs receipt="):
        client.idempotent("pay", key=str, scope="", on_unknown="hold", after=print)(lambda it: it)
    with pytest.raises(TypeError, match="after= needs receipt="):
        semel.fastapi.idempotent(semel.AsyncClient(), "pay", caller=str, after=print)


CONNECT = {
    "psycopg": lambda url: partial(psycopg.connect, url),
    "async psycopg": lambda url: partial(psycopg.AsyncConnection.connect, url),
    "session": lambda url: sessionmaker(ledgers.AlchemySession(url, None).engine()),
    "connection": lambda url: ledgers.AlchemySession(url, None).engine().connect,
    "async session": lambda url: async_sessionmaker(
        ledgers.AsyncAlchemySession(url, None).engine()
    ),
}


@pytest.mark.parametrize("connect", CONNECT)
def test_a_reconciler_reads_the_receipt_and_runs_after(
    client, operation, db, url, rows, api, connect
):
    pay = declare_pay(client, operation, broker := Broker())
    broker.down = True
    with pytest.raises(ConnectionError):
        pay(db)
    names = {"scope": operation, "on_unknown": "ON_UNKNOWN_RECONCILE", "has_receipt": True}
    api.doubt("never committed", **names)
    find = semel.receipts.find(CONNECT[connect](url))
    assert settle(client, operation, find) == Findings(nothing_happened=1, not_known=1)
    broker.down = False
    assert settle(client, operation, find) == Findings(happened=1)
    assert broker.sent == [pay(db)] == rows()
    assert len({key for key, _ in broker.seen}) == 1
    assert committed(url, "SELECT 1 FROM semel_receipts WHERE scope = ''") == []


def test_without_the_function_a_reconciler_leaves_a_key_whose_after_must_run(
    client, operation, api, caplog
):
    api.hold("k", scope=operation, labels={"semel.after": "pay"})
    assert settle(client, operation, lambda _: 7) == Findings(unusable=1)
    assert "its after= must run first" in caplog.text


def test_no_receipt_proves_nothing_of_work_that_promised_none(client, operation, url):
    hold(client, operation, ["k"])
    find = partial(semel.receipts.find, partial(psycopg.connect, url))
    assert settle(client, operation, find()) == Findings(not_known=1)
    assert settle(client, operation, find(otherwise=lambda _: 7)) == Findings(happened=1)


def test_an_old_receipt_for_another_payload_settles_nothing(semel_sandbox, operation, db, url):
    client = semel.Client()
    pay = declare_pay(client, operation, broker := Broker())
    pay(db)
    semel_sandbox.advance(timedelta(days=9))
    with client._session().transport.endpoint.open() as channel:
        Api(channel).doubt(
            "k",
            scope=semel.wire_scope(operation, "alice"),
            on_unknown="ON_UNKNOWN_RECONCILE",
            has_receipt=True,
            labels={"semel.after": pay.__qualname__},
        )
    found = settle(client, operation, semel.receipts.find(partial(psycopg.connect, url)))
    assert (found.happened, found.nothing_happened, len(broker.sent)) == (0, 0, 1)


@pytest.fixture
def route(grpc_addr, operation, url, rows):
    """Makes a FastAPI route that writes a row and calls `then`. Gives `post` and its broker."""

    def route(then=lambda db: None):
        app, broker = FastAPI(), Broker(rows)

        def connection():
            with contextlib.closing(psycopg.connect(url)) as db:
                yield db

        options = {"caller": lambda: "alice", "receipt": "db", "timings": PATIENT}

        @app.post("/orders", status_code=202)
        @semel.fastapi.idempotent(semel.AsyncClient(grpc_addr), operation, after=broker, **options)
        def order(db: Annotated[object, Depends(connection)]):
            row = db.execute(insert(operation)).fetchone()[0]
            then(db)
            return {"id": row}

        def post(key="k"):
            headers = {"Idempotency-Key": key} if key else {}
            return TestClient(app, raise_server_exceptions=False).post("/orders", headers=headers)

        return post, broker

    return route


@pytest.mark.parametrize("then", [lambda db: None, lambda db: db.commit()], ids=["", "commits"])
def test_a_route_runs_it_on_a_retry_and_for_a_request_with_no_key(route, rows, then):
    post, broker = route(then)
    broker.down = True
    assert post().status_code == 500
    broker.down = False
    assert [post().status_code, post().status_code, post(key=None).status_code] == [202] * 3
    assert [(it.code, it.json()["id"]) for it in broker.sent] == [(202, row) for row in rows()]
    assert [seen for _, seen in broker.seen] == [rows()[:1], rows()[:1], rows()]


def test_a_route_that_refuses_runs_nothing_after(route):
    def refuse(db):
        db.commit()
        raise HTTPException(402)

    post, broker = route(refuse)
    assert (post().status_code, post(key=None).status_code, broker.seen) == (402, 402, [])


def test_a_receipt_with_no_response_is_settled_only_by_a_rebuilt_one(
    route, client, operation, url, rows
):
    def crash(db):
        db.commit()
        raise OSError

    post, broker = route(crash)
    assert post().status_code == 500
    eventually(lambda: state(client, operation, "k").held)
    find = partial(semel.receipts.find, partial(psycopg.connect, url))
    assert settle(client, operation, find()) == Findings(not_known=1)
    assert settle(client, operation, find(rebuild=lambda _: NOTHING_HAPPENED)).unusable == 1
    response = Result.from_json({"id": rows()[0]}, code=202)
    assert settle(client, operation, find(rebuild=lambda _: response)) == Findings(happened=1)
    assert [post().json()] == [it.json() for it in broker.sent] == [{"id": row} for row in rows()]


@pytest.mark.extended
@pytest.mark.parametrize("atomic_requests", [False, True])
def test_a_drf_view_runs_it_once_its_rows_can_be_seen(
    atomic_requests, tmp_path, grpc_addr, operation
):
    open_books(f"sqlite:///{tmp_path}/books.db")
    env = os.environ | {"SEMEL_ADDRESS": grpc_addr, "OPERATION": operation}
    arguments = [tmp_path / "books.db", str(atomic_requests)]
    printed = run(sys.executable, "-m", "tests.reconcile.drf_shop", *arguments, env=env, cwd=ROOT)
    steps, enqueued = json.loads(printed)
    assert steps == ["UNKNOWN", 1, 202, 202, "COMPLETED", 202]
    assert enqueued == [[1, 1], [2, 2], [3, 3]]
