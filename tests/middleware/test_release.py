"""A rolling deploy: the release's middleware and today's replay what the other stored."""

import json
import sys

import pytest

from tests.support import release
from tests.support.daemon import run

pytestmark = pytest.mark.extended

# It names no operation where it is the release's, and the one that keeps those keys otherwise.
SERVICE = """
import gzip, json, sys
from concurrent.futures import ThreadPoolExecutor
import grpc, httpx, semel, semel.interceptor, semel.wsgi
from google.rpc.error_details_pb2 import ErrorInfo
from werkzeug import Response

address, key, name = sys.argv[1:]
options = dict(client=semel.Client(address), caller=lambda _: ("acme", 42), on_unknown="hold")
named = lambda operation: {} if name == "release" else {"operation": operation}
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


@pytest.mark.parametrize("order", [("release", "today"), ("today", "release")], ids="-".join)
def test_each_replays_what_the_other_stored(grpc_addr, key, order):
    for name in order:
        python = release.FIRST.python() if name == "release" else [sys.executable]
        answers, other = json.loads(run(*python, "-c", SERVICE, grpc_addr, key, name))
        assert answers == [order[0]] * 7
    assert other == 422
