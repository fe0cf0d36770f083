"""A rolling deploy: the release's middleware and today's replay what the other stored."""

import json
import sys

import pytest

from semel_server.app.background import BackgroundServer
from semel_server.config import Config
from tests.support import release
from tests.support.daemon import run

pytestmark = pytest.mark.extended

# It names no operation where it is the first release's, and otherwise the one that keeps its keys.
SERVICE = """
import gzip, json, sys
from concurrent.futures import ThreadPoolExecutor
import grpc, httpx, semel, semel.interceptor, semel.wsgi
from google.rpc.error_details_pb2 import ErrorInfo
from werkzeug import Response

address, key, name, first = sys.argv[1:]
options = dict(client=semel.Client(address), caller=lambda _: ("acme", 42), on_unknown="hold")
named = lambda operation: {} if semel.__file__.startswith(first) else {"operation": operation}
app = semel.wsgi.IdempotencyMiddleware(Response(name, 201), **options, **named("http"))
http = httpx.Client(transport=httpx.WSGITransport(app), base_url="http://shop.example")
requests = [
    dict(json={"amount": 10.5, "to": "é"}),
    dict(content=b"[1]", headers={"Content-Type": "Application/JSON; charset=utf-8"}),
    dict(content=gzip.compress(b"pay", mtime=0), headers={"Content-Encoding": "gzip"}),
    dict(data={"b": "2", "a": ["1", "é"]}),
    dict(data={"a": "1"}, files={"scan": b"\\0"}),
    dict(),
]
answers = []
for number, request in enumerate(requests):
    headers = request.pop("headers", {}) | {"Idempotency-Key": f"{key}{number}"}
    answers.append(http.post("/p%C3%A9/?b=2&a=1", headers=headers, **request).text)
other = http.post("/other", headers={"Idempotency-Key": f"{key}0"})

handler = grpc.unary_unary_rpc_method_handler(lambda *_: name.encode(), ErrorInfo.FromString)
once = semel.interceptor.IdempotencyInterceptor(**options, **named("grpc"))
server = grpc.server(ThreadPoolExecutor(), interceptors=[once])
server.add_registered_method_handlers("bank", {"Pay": handler})
port = server.add_insecure_port("127.0.0.1:0")
server.start()
channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
message = ErrorInfo(reason="pay", metadata={"a": "1"}).SerializeToString()
answers.append(channel.unary_unary("/bank/Pay")(message, 30, [("idempotency-key", key)]).decode())
server.stop(None).wait()
options["client"].close()
print(json.dumps([answers, other.status_code]))
"""

PROTOCOLS = """
import json, sys
from hashlib import sha256
import fastapi, semel.asgi, semel.fastapi, semel.receipts, sqlalchemy, sqlalchemy.orm
from fastapi.testclient import TestClient

address, stored_in, database, key, name = sys.argv[1:]
engine = sqlalchemy.create_engine(f"sqlite:///{database}")
with engine.connect() as connection:
    semel.receipts.create_table(connection)

def session():
    with sqlalchemy.orm.Session(engine) as db:
        yield db

def route(operation, **options):
    def handle(db=fastapi.Depends(session)):
        return name
    app = fastapi.FastAPI()
    if stored_in == "records":
        options |= dict(caller=lambda _: "ann")
        app.post("/pay")(handle)
        return semel.asgi.IdempotencyMiddleware(
            app, client=client, operation=operation, on_unknown="retry", when=bool, **options
        )
    options |= dict(caller=lambda: "ann", receipt="db")
    app.post("/pay")(semel.fastapi.idempotent(client, operation, **options)(handle))
    return app

hashed = {"persistedQuery": {"sha256Hash": sha256(b"{pay}").hexdigest()}}
requests = [
    dict(json={"jsonrpc": "2.0", "id": 7, "method": "pay"}),
    dict(json={"query": "{pay}", "extensions": hashed}),
    dict(headers={"Upload-Length": "5", "Upload-Metadata": "filename YQ=="}),
]
client = semel.AsyncClient(address)
api, hook = TestClient(route("api")), TestClient(route("hook", key="/id", key_only=True))
answers = [hook.post("/pay", json={"id": key, "delivery": name}).json()]
for number, request in enumerate(requests):
    headers = request.pop("headers", {}) | {"Idempotency-Key": f"{key}{number}"}
    answers.append(api.post("/pay", headers=headers, **request).json())
other = {"jsonrpc": "2.0", "id": 7, "method": "refund"}
answers.append(api.post("/pay", headers={"Idempotency-Key": f"{key}0"}, json=other).status_code)
print(json.dumps(answers))
"""


@pytest.mark.parametrize("stored_in", ["records", "receipts"])
def test_requests_whose_fingerprints_have_changed_still_replay(key, tmp_path, stored_in):
    for name, python in [("release", release.SECOND.python()), ("today", [sys.executable])]:
        # With receipts, the second run has a Semel that remembers nothing.
        store = f"sqlite:///{tmp_path}/{name if stored_in == 'receipts' else 'both'}.db"
        config = Config(listen="127.0.0.1:0", ops_listen="127.0.0.1:0", store=store)
        with BackgroundServer(config) as server:
            arguments = server.address, stored_in, tmp_path / "db", key, name
            answers = json.loads(run(*python, "-c", PROTOCOLS, *arguments))
        assert answers == ["release"] * 4 + [422]


@pytest.mark.parametrize("earlier", [release.FIRST, release.SECOND], ids=lambda it: it.version)
@pytest.mark.parametrize("order", [("release", "today"), ("today", "release")], ids="-".join)
def test_each_replays_what_the_other_stored(grpc_addr, key, order, earlier):
    for name in order:
        python = earlier.python() if name == "release" else [sys.executable]
        arguments = grpc_addr, key, name, release.FIRST.checkout()
        answers, other = json.loads(run(*python, "-c", SERVICE, *arguments))
        assert answers == [order[0]] * 7
    assert other == 422
