"""The set-up code of the how-to pages, run as printed."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import flask
import grpc
import httpx
import pytest
from fastapi import FastAPI
from google.protobuf.wrappers_pb2 import StringValue
from starlette.authentication import AuthCredentials, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware

import semel
from tests.middleware.apps import Answer, serve_asgi, serve_wsgi
from tests.support.daemon import run
from tests.support.snippets import blocks

ANN = {"Bearer ann": "ann"}


@pytest.fixture(autouse=True)
def environment(monkeypatch, grpc_addr, tmp_path):
    monkeypatch.setenv("SEMEL_ADDRESS", grpc_addr)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)


def run_block(page, number, **names):
    exec(blocks(page)[number], names)
    return names


def assert_protected(port, key):
    answers = [
        httpx.post(f"http://127.0.0.1:{port}/", headers={"Idempotency-Key": key, **headers})
        for headers in [{}, {"Authorization": "Bearer ann"}, {"Authorization": "Bearer ann"}]
    ]
    seen = [(answer.status_code, "Idempotent-Replayed" in answer.headers) for answer in answers]
    assert seen == [(401, False), (200, False), (200, True)]


def test_fastapi(key):
    async def authenticate(connection):
        if name := ANN.get(connection.headers.get("Authorization")):
            return AuthCredentials(), SimpleUser(name)

    app, backend = FastAPI(), SimpleNamespace(authenticate=authenticate)
    app.post("/")(lambda: "paid")
    names = {"AuthenticationMiddleware": AuthenticationMiddleware, "backend": backend}
    run_block("http-middleware.md", 0, app=app, **names)
    with serve_asgi(app) as port:
        assert_protected(port, key)


def test_flask(key):
    app = flask.Flask("shop")
    app.post("/")(lambda: "paid")
    run_block("http-middleware.md", 1, app=app, account_for=ANN.get)
    with serve_wsgi(app) as port:
        assert_protected(port, key)


DJANGO_PROJECT = """
import asyncio, django
from django.conf import settings

settings.configure(
    SECRET_KEY="test", ALLOWED_HOSTS=["*"], ROOT_URLCONF="__main__",
    INSTALLED_APPS=[f"django.contrib.{app}" for app in ("auth", "contenttypes", "sessions")],
    DATABASES={"default": dict(ENGINE="django.db.backends.sqlite3", NAME="db", ATOMIC_REQUESTS=1)},
    MIDDLEWARE=MIDDLEWARE, SEMEL_IDEMPOTENCY=SEMEL_IDEMPOTENCY,
)
django.setup()
import httpx
from django.contrib.auth.models import User
from django.core import asgi, management, wsgi
from django.http import HttpResponse
from django.test import Client
from django.urls import path

urlpatterns = [path("", lambda request: HttpResponse(f"{request.user} {request.POST['amount']}"))]
management.call_command("migrate", verbosity=0)
cookies = [""]
for name in ["ann", "bob"]:
    browser = Client()
    browser.force_login(User.objects.create(username=name))
    cookies.append(f"sessionid={browser.cookies['sessionid'].value}")

on_asgi = httpx.AsyncClient(transport=httpx.ASGITransport(asgi.get_asgi_application()))
on_wsgi = httpx.Client(transport=httpx.WSGITransport(wsgi.get_wsgi_application()))
for cookie in cookies:
    request = dict(headers={"Cookie": cookie, "Idempotency-Key": KEY}, data={"amount": "10"})
    first = asyncio.run(on_asgi.post("http://shop/", files={"scan": b"1"}, **request))
    again = on_wsgi.post("http://shop/", files={"scan": b"1"}, **request)
    replayed = "Idempotent-Replayed" in again.headers
    print(first.is_success and first.text, again.status_code, replayed)
"""


def test_django_with_its_own_authentication_under_asgi_and_wsgi(key):
    script = f"KEY = {key!r}\n{blocks('http-middleware.md')[2]}{DJANGO_PROJECT}"
    printed = run(sys.executable, "-c", script).splitlines()
    assert printed == ["False 401 False", "ann 10 200 True", "bob 10 200 True"]


@pytest.mark.parametrize("framework", ["flask"])
def test_reconcile(open_site):
    charges = [None, {"id": "ch_1"}]
    provider = SimpleNamespace(find=lambda _: charges.pop(0))
    names = run_block("http-middleware.md", 5, semel=semel, json=json, provider=provider)
    site = open_site(Answer(502), reconcile=names["reconcile"])
    assert [site.post().status_code for _ in range(3)] == [502, 502, 201]
    assert (site.post().json(), site.runs) == ({"id": "ch_1"}, 2)


def test_grpc(key):
    names = {"grpc": grpc, "ThreadPoolExecutor": ThreadPoolExecutor, "account_for": ANN.get}
    server = run_block("grpc-services.md", 0, **names)["server"]
    responses = [StringValue(value="second"), StringValue(value="first")]
    handler = grpc.unary_unary_rpc_method_handler(lambda *_: responses.pop().SerializeToString())
    server.add_registered_method_handlers("shop", {"Pay": handler})
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    metadata = [("authorization", "Bearer ann"), ("idempotency-key", key)]
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        pay = channel.unary_unary("/shop/Pay", response_deserializer=StringValue.FromString)
        assert [pay(b"", 30, metadata).value for _ in range(2)] == ["first", "first"]
    server.stop(None).wait()


def test_journal():
    app, keys = flask.Flask("shop"), []

    @app.post("/")
    def pay():
        keys.append(flask.request.headers["Idempotency-Key"])
        return {}, 503 if len(keys) == 1 else 200

    with serve_wsgi(app) as port:
        names = {"httpx": httpx, "url": f"http://127.0.0.1:{port}/", "payment": {"amount": 1}}
        names |= {"invoice": SimpleNamespace(id=1), "mark_paid": lambda *_: None}
        with pytest.raises(httpx.HTTPStatusError):
            run_block("key-journal.md", 0, **names)
        assert run_block("key-journal.md", 0, **names)["journal"].pending() == []
    assert keys == [keys[0]] * 2
