"""Behaviour that only one framework or protocol has."""

import asyncio
import io
import types

import httpx
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection, connections, transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.test import RequestFactory, TestCase, override_settings
from django.urls import path
from fastapi import BackgroundTasks, FastAPI
from fastapi.responses import FileResponse
from psycopg.conninfo import conninfo_to_dict
from werkzeug import Request, Response
from werkzeug.test import create_environ, run_wsgi_app

import semel
import semel.asgi
import semel.django
import semel.wsgi
from semel import State
from semel._middleware.options import MiddlewareTimings
from tests.middleware.apps import PATIENT

OPTIONS = {
    "operation": "http",
    "caller": lambda _: "ann",
    "on_unknown": "retry",
    "timings": PATIENT,
}


def state(client, key):
    return client.lookup(key, operation="http", scope="ann").state


@pytest.fixture
async def guard(grpc_addr):
    async with semel.AsyncClient(grpc_addr) as client:
        yield lambda app: semel.asgi.IdempotencyMiddleware(app, client=client, **OPTIONS)


async def post(app, key):
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://shop") as http:
        return await http.post("/", headers={"Idempotency-Key": key})


async def test_a_background_task_that_raises_leaves_the_200_stored(guard, key):
    app, runs = FastAPI(), []

    @app.post("/")
    def pay(tasks: BackgroundTasks):
        tasks.add_task(lambda: runs.append(1) or 1 / 0)
        return "paid"

    await post(guard(app), key)
    again = await post(guard(app), key)
    assert (again.status_code, again.json(), runs) == (200, "paid", [1])


async def test_a_file_is_recorded_on_a_server_that_could_send_it_by_path(guard, key, tmp_path):
    (tmp_path / "receipt").write_text("paid")
    app = guard(FileResponse(tmp_path / "receipt"))

    async def server(scope, receive, send):
        await app({**scope, "extensions": {"http.response.pathsend": {}}}, receive, send)

    assert (await post(server, key)).text == "paid"
    (tmp_path / "receipt").unlink()
    assert (await post(server, key)).text == "paid"


async def test_a_server_whose_send_raises_after_a_disconnect(guard, key):
    async def stream(_scope, _receive, send):
        await send({"type": "http.response.start", "status": 200})
        for chunk in [b"a", b"b", b""]:
            await send({"type": "http.response.body", "body": chunk, "more_body": bool(chunk)})

    async def receive():
        return {"type": "http.request"}

    async def send(_message):
        raise ConnectionResetError

    headers = [(b"idempotency-key", key.encode()), (b"host", b"shop")]
    await guard(stream)(
        {"type": "http", "method": "POST", "path": "/", "headers": headers}, receive, send
    )
    again = await post(guard(stream), key)
    assert (again.text, again.headers["Idempotent-Replayed"]) == ("ab", "true")


async def test_an_app_that_is_cancelled_or_never_answers_is_unknown(guard, key, client):
    entered = asyncio.Event()

    async def hang(*_):
        entered.set()
        await asyncio.Future()

    request = asyncio.create_task(post(guard(hang), key))
    await entered.wait()
    request.cancel()
    await asyncio.wait([request])
    assert state(client, key) is State.UNKNOWN

    with pytest.raises(AssertionError):  # httpx's complaint about the missing response
        await post(guard(lambda *_: asyncio.sleep(0)), key + "2")
    assert state(client, key + "2") is State.UNKNOWN


def call_wsgi(app, key, **environ):
    environ = create_environ(method="POST", headers={"Idempotency-Key": key}) | environ
    with Response(*run_wsgi_app(app, environ)) as response:
        return response.status_code, response.data, response.headers.get("Idempotent-Replayed")


def test_a_wsgi_app_that_starts_late_and_uses_write(client, key):
    closed = []

    def app(_environ, start_response):
        try:
            start_response("201 Created", [])(b"written ")
            yield b"yielded"
        finally:
            closed.append(True)

    guarded = semel.wsgi.IdempotencyMiddleware(app, client=client, **OPTIONS)
    assert call_wsgi(guarded, key) == (201, b"written yielded", None)
    assert call_wsgi(guarded, key) == (201, b"written yielded", "true")
    assert closed == [True]


def test_a_wsgi_caller_and_reconcile_may_read_the_body(client, key):
    statuses = [502, 201]

    def app(environ, start_response):
        return Response(Request(environ).get_data(), statuses.pop(0))(environ, start_response)

    guarded = semel.wsgi.IdempotencyMiddleware(
        app,
        client=client,
        operation="http",
        caller=lambda environ: Request(environ).get_data() == b"signed" and "ann",
        reconcile=lambda environ, _: Request(environ).get_data() and semel.NOTHING_HAPPENED,
    )
    for status in [502, 201]:
        body = {"CONTENT_LENGTH": "6", "wsgi.input": io.BytesIO(b"signed")}
        assert call_wsgi(guarded, key, **body) == (status, b"signed", None)


def test_middleware_inside_itself_is_named_as_the_cause(client, key):
    inner = semel.wsgi.IdempotencyMiddleware(Response(), client=client, **OPTIONS)
    with pytest.raises(RuntimeError, match="installed twice"):
        call_wsgi(semel.wsgi.IdempotencyMiddleware(inner, client=client, **OPTIONS), key)
    outer = semel.wsgi.IdempotencyMiddleware(inner, client=client, **OPTIONS | {"operation": "a"})
    assert call_wsgi(outer, key)[0] == 200


def test_a_wsgi_app_that_raises(client, key):
    guarded = semel.wsgi.IdempotencyMiddleware(lambda *_: 1 / 0, client=client, **OPTIONS)
    with pytest.raises(ZeroDivisionError):
        call_wsgi(guarded, key)
    assert state(client, key) is State.UNKNOWN


def test_a_chunked_body_that_the_wsgi_server_cannot_end_is_411(client, key):
    guarded = semel.wsgi.IdempotencyMiddleware(None, client=client, **OPTIONS)
    environ = {"HTTP_TRANSFER_ENCODING": "chunked", "wsgi.input": io.BytesIO(b"3\r\npay\r\n")}
    assert call_wsgi(guarded, key, CONTENT_LENGTH="", **environ)[0] == 411


@pytest.fixture
def django_database(database, monkeypatch):
    url = conninfo_to_dict(database)
    config = {name.upper(): url.get(name, "") for name in ["host", "port", "user", "password"]}
    config |= {"ENGINE": "django.db.backends.postgresql", "NAME": url["dbname"]}
    databases = connections.configure_settings({"default": config | {"ATOMIC_REQUESTS": True}})
    before = connections["default"]
    monkeypatch.setattr(connections, "settings", databases)
    connections["default"] = connections.create_connection("default")
    yield
    connections["default"].close()
    connections["default"] = before


def test_a_failed_atomic_requests_commit_is_not_stored_as_success(django_database, client, key):
    rows = [[1, 1], [1]]

    def view(_request):
        for row in rows.pop(0):
            connection.cursor().execute("INSERT INTO ledger VALUES (%s)", [row])
        return HttpResponse(b"paid")

    connection.cursor().execute("CREATE TABLE ledger (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    urls = types.ModuleType("urls")
    urls.urlpatterns = [path("", view)]
    with override_settings(
        ROOT_URLCONF=urls,
        MIDDLEWARE=["semel.django.IdempotencyMiddleware"],
        SEMEL_IDEMPOTENCY={"client": client, **OPTIONS},
    ):
        app = WSGIHandler()
        assert call_wsgi(app, key)[0] == 500
        assert state(client, key) is State.UNKNOWN
        assert call_wsgi(app, key) == (200, b"paid", None)
        assert call_wsgi(app, key) == (200, b"paid", "true")


@pytest.fixture
def pay(django_database, client, key):
    """Sends a request to a Django view that inserts a row."""
    connection.cursor().execute("CREATE TABLE ledger (id int)")

    def view(_request):
        connection.cursor().execute("INSERT INTO ledger VALUES (1)")
        return HttpResponse(b"paid")

    middleware = semel.django.IdempotencyMiddleware(view, client=client, **OPTIONS)
    return lambda: middleware(RequestFactory().post("/", headers={"Idempotency-Key": key}))


@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_transaction_outside_djangos_middleware_decides(pay, client, key, rolls_back):
    with transaction.atomic():
        assert [pay().status_code for _ in range(2)] == [200, 409]
        transaction.set_rollback(rolls_back)
    record = client.lookup(key, operation="http", scope="ann", wait=30)
    assert record.state is (State.UNKNOWN if rolls_back else State.COMPLETED)


def test_a_retry_replays_in_a_django_test_case(pay):
    atomics = TestCase._enter_atomics()
    try:
        assert ["Idempotent-Replayed" in pay() for _ in range(2)] == [False, True]
    finally:
        TestCase._rollback_atomics(atomics)


def test_django_names_the_cause_of_a_body_already_read(client, key):
    middleware = semel.django.IdempotencyMiddleware(HttpResponse, client=client, **OPTIONS)
    request = RequestFactory().post("/", {"amount": "1"}, headers={"Idempotency-Key": key})
    assert request.POST["amount"] == "1"
    with pytest.raises(ImproperlyConfigured, match="Earlier middleware"):
        middleware(request)
    assert state(client, key) is State.ABSENT


async def test_a_blocking_django_stream_sees_its_attempt_under_asgi(client, key):
    def chunks():
        yield semel.current().key

    async def view(_request):
        return StreamingHttpResponse(chunks())

    middleware = semel.django.IdempotencyMiddleware(view, client=client, **OPTIONS)
    response = await middleware(RequestFactory().post("/", headers={"Idempotency-Key": key}))
    assert await asyncio.to_thread(b"".join, response) == key.encode()
    assert state(client, key) is State.COMPLETED


async def test_a_django_stream_that_is_left_half_read_does_not_keep_its_key(client, key):
    # Django does not close a response if `send` raises, as it may after a disconnect.
    async def chunks():
        for chunk in [b"a", b"b", b"c", b"d"]:
            yield chunk

    async def view(_request):
        return StreamingHttpResponse(chunks())

    options = OPTIONS | {"timings": MiddlewareTimings(grace=3)}
    middleware = semel.django.IdempotencyMiddleware(view, client=client, **options)
    response = await middleware(RequestFactory().post("/", headers={"Idempotency-Key": key}))
    reader = aiter(response)
    assert await anext(reader) == b"a"
    record = await asyncio.to_thread(client.lookup, key, operation="http", scope="ann", wait=30)
    assert record.state is State.COMPLETED
    assert record.result.body == b"abcd"


def test_django_names_a_missing_setting(client):
    with pytest.raises(ImproperlyConfigured, match="SEMEL_IDEMPOTENCY needs 'caller'"):
        semel.django.IdempotencyMiddleware(HttpResponse, client=client)
