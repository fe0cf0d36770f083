"""Flask's own ways: extensions that run inside the middleware, its router, and late commits."""

import itertools

import flask
import pytest
import sqlalchemy as sa
from flask_compress import Compress
from flask_cors import CORS
from sqlalchemy.orm import Session

from semel import State
from semel.wsgi import IdempotencyMiddleware
from tests.middleware.apps import PATIENT, replayed

A, B = "https://a.example", "https://b.example"


@pytest.fixture
def protect(client, key):
    def protect(app, outer=lambda app: app):
        options = {"operation": "http", "on_unknown": "hold", "timings": PATIENT}
        guarded = IdempotencyMiddleware(
            app.wsgi_app, client=client, caller=lambda _: "ann", **options
        )
        app.wsgi_app = outer(guarded)

        def post(path="/pay", **headers):
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            headers["Idempotency-Key"] = key
            return app.test_client().post(path, headers=headers, buffered=True)

        return post

    return protect


@pytest.fixture
def state(client, key):
    return lambda: client.lookup(key, operation="http", scope="ann", wait=30).state


@pytest.fixture
def engine(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/shop.db")
    with engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE ledger (cents int)")
    return engine


def test_hooks_and_flask_cors_do_not_speak_for_another_request(protect):
    app, numbers = flask.Flask("shop"), itertools.count()
    app.post("/pay")(lambda: "paid")
    CORS(app, origins=[A, B], supports_credentials=True)

    @app.after_request
    def describe(response):
        response.headers["X-Request-Id"] = response.headers["X-RateLimit-Remaining"] = next(numbers)
        response.date = 0
        return response

    post = protect(app)
    assert post(origin=A).headers["Access-Control-Allow-Origin"] == A
    same, other = post(origin=A), post(origin=B)
    assert replayed(same) and replayed(other)
    assert same.headers["Access-Control-Allow-Origin"] == A
    assert same.headers["Access-Control-Allow-Credentials"] == "true"
    assert not [name for name, _ in other.headers if name.startswith("Access-Control")]
    assert not {"X-Request-Id", "X-RateLimit-Remaining", "Date"} & set(same.headers.keys())


@pytest.mark.parametrize("coding", ["br", "zstd", "gzip", "deflate"])
def test_what_flask_compress_sent_is_readable_by_a_retry_that_accepts_nothing(protect, coding):
    app, receipt = flask.Flask("shop"), {"lines": ["paid"] * 500}
    app.post("/pay")(lambda: receipt)
    Compress(app)
    post = protect(app)
    first = post(accept_encoding=coding)
    assert first.content_encoding == coding
    plain, same = post(), post(accept_encoding=coding)
    assert (replayed(plain), plain.json, plain.content_length) == (True, receipt, len(plain.data))
    assert same.data == first.data


def test_an_old_replicas_404_and_405_do_not_use_up_the_key(protect):
    old, new = flask.Flask("old"), flask.Flask("new")
    old.get("/orders")(lambda: "none")
    new.post("/pay")(lambda: flask.abort(404))
    to_old, to_new = protect(old), protect(new)
    assert [to_old(path).status_code for path in ["/orders", "/pay"]] == [405, 404]
    assert [replayed(to_new()) for _ in range(2)] == [False, True]  # A view's own 404 is stored.


def test_a_hook_that_answers_for_a_missing_route_is_protected(protect):
    app = flask.Flask("shop")
    app.before_request(lambda: ("paid by the old system", 201))
    post = protect(app)
    assert [replayed(post()) for _ in range(2)] == [False, True]


def test_a_commit_that_fails_at_teardown_is_unknown(protect, state):
    app = flask.Flask("shop")
    app.post("/pay")(lambda: ("", 204))
    app.teardown_appcontext(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        protect(app)()
    assert state() is State.UNKNOWN


def test_a_session_that_teardown_closes_with_no_commit_is_the_apps_business(protect, state, engine):
    app, db = flask.Flask("shop"), Session(engine)
    app.post("/pay")(lambda: db.execute(sa.text("INSERT INTO ledger VALUES (1)")) and "paid")
    app.teardown_appcontext(lambda _: db.close())
    assert (protect(app)().text, state()) == ("paid", State.COMPLETED)


@pytest.mark.parametrize(("end", "expected"), [("commit", "COMPLETED"), ("rollback", "UNKNOWN")])
def test_a_commit_in_outer_middleware_decides(protect, state, engine, end, expected):
    app = flask.Flask("shop")

    @app.post("/pay")
    def pay():
        flask.request.environ["db"].execute(sa.text("INSERT INTO ledger VALUES (1)"))
        return "paid"

    def transaction(inner):
        def middleware(environ, start_response):
            with Session(engine) as environ["db"]:
                yield from inner(environ, start_response)
                getattr(environ["db"], end)()

        return middleware

    protect(app, transaction)()
    assert state() is State[expected]
