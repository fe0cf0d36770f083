"""`labels=` in each helper, and the helpers' own labels."""

import uuid

import pytest
from celery import Celery
from fastapi import FastAPI
from fastapi.testclient import TestClient
from flask import Flask

import semel
import semel.asgi
import semel.celery
import semel.wsgi
from tests.reconcile.helpers import state

TRACE = "0af7651916cd43dd8448eb211c80319c"
NINE = {f"label{number}": "" for number in range(9)}


def call_through(helper, side, operation, labels, runs, **options):
    options |= {"scope": "alice", "on_unknown": "hold", "labels": labels}
    if helper == "decorator":
        side.idempotent(operation, key=lambda order: "k", **options)(lambda order: runs.append(1))(
            7
        )
    elif helper == "once":
        with side.once(operation, "k", payload=7, **options) as attempt:
            runs.append(attempt.replay)
    elif helper == "consume":
        [delivery] = side.consume(operation, [7], runs.append, key=lambda _: "k", **options)
        if delivery.error:
            raise delivery.error
    else:
        runs.append(side.claim("k", operation=operation, fingerprint="f", **options))


HELPERS = ["decorator", "once", "consume", "claim"]


@pytest.mark.parametrize("helper", HELPERS)
def test_labels_are_kept_with_the_record(side, operation, helper):
    shop = uuid.uuid4()

    def labels(order=7):
        return {"order": order, "shop": shop, "name": "Zoë", "coupon": None}

    for name, given in [(operation, labels), (f"{operation}-fixed", labels())]:
        call_through(helper, side, name, given, [])
        assert state(side, name, "k").labels == {"order": "7", "shop": str(shop), "name": "Zoë"}


@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.parametrize(
    ("labels", "why"),
    [
        (NINE, "8 labels at most"),
        ({"note": "secret" * 50}, "at most 256"),
        ({"note": "secret\n"}, "control characters"),
        ({"a secret": "1"}, "name"),
        ({"semel.path": "/secret"}, "are Semel's"),
        ({"amount": 1.5}, "must be a str"),
        (["secret"], "must map names"),
    ],
)
def test_labels_past_their_limits_are_refused_before_anything_runs(
    client, operation, helper, labels, why
):
    runs = []
    for given in (labels, lambda order=7: labels):
        with pytest.raises(semel.InvalidArgumentError, match=why) as refusal:
            call_through(helper, client, operation, given, runs)
        assert "secret" not in str(refusal.value)
    assert (runs, state(client, operation, "k").attempt) == ([], 0)


def test_bad_labels_do_not_stop_work_that_is_only_observed(client, operation):
    runs = []
    call_through("decorator", client, operation, lambda order: NINE, runs, enforce=False)
    assert (runs, semel.observed()[operation]) == ([1], {"invalid": 1})


@pytest.fixture(params=["asgi", "wsgi"])
def post(request, operation, client, grpc_addr):
    options = {
        "operation": operation,
        "caller": lambda _: "alice",
        "on_unknown": "hold",
        "labels": lambda request, body: {"body": body.decode()},
    }
    if request.param == "wsgi":
        app = Flask("shop")
        app.post("/<path:rest>")(lambda rest: "ok")
        app.wsgi_app = semel.wsgi.IdempotencyMiddleware(app.wsgi_app, client=client, **options)
        return lambda path, headers: app.test_client().post(path, data="7", headers=headers)
    app = FastAPI()
    app.post("/{rest:path}")(lambda rest: "ok")
    app.add_middleware(
        semel.asgi.IdempotencyMiddleware, client=semel.AsyncClient(grpc_addr), **options
    )
    return lambda path, headers: TestClient(app).post(path, content="7", headers=headers)


def test_a_request_is_labelled_with_its_method_path_and_ids(post, client, operation):
    ids = {"X-Request-ID": "req-1", "traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}
    assert post("/caf%C3%A9/7?token=secret", {"Idempotency-Key": "k", **ids}).status_code == 200
    assert state(client, operation, "k").labels == {
        "body": "7",
        "semel.method": "POST",
        "semel.path": "/café/7",
        "semel.request_id": "req-1",
        "semel.trace_id": TRACE,
    }


def test_the_helpers_own_labels_never_fail_a_request(post, client, operation):
    headers = {"Idempotency-Key": "k", "X-Request-ID": "a\tb" * 500, "traceparent": "junk"}
    assert post("/%00%FF%C2%85" + "x" * 3000, headers).status_code == 200
    labels = state(client, operation, "k").labels
    assert labels["semel.path"] == "/" + "\ufffd" * 3 + "x" * 252
    assert (len(labels["semel.request_id"]), "semel.trace_id" in labels) == (256, False)


def test_a_task_is_labelled_with_its_name(client, operation):
    @Celery(set_as_current=False).task(name="shop.ship", shared=False)
    @semel.celery.idempotent(
        client, operation, on_unknown="hold", labels=lambda order: {"order": order}
    )
    def ship(order): ...

    ship.apply([7], task_id="k", throw=True)
    assert state(client, operation, "k", "").labels == {"order": "7", "semel.task": "shop.ship"}
