"""A program that follows the release's docs, and runs unchanged on the release and on today's code.

Each line of its input names a group of calls, a key and an amount. It makes the calls, and prints
what each gave. Every run of any work answers with a fresh token, so an equal answer is a replay.
"""

import asyncio
import enum
import gzip
import json
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal

import attrs
import django
import grpc
import httpx
import msgspec
import psycopg
import pydantic
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.urls import re_path
from google.protobuf.wrappers_pb2 import Int64Value, StringValue
from starlette.responses import Response

import semel
import semel.asgi
import semel.interceptor
import semel.wsgi
from semel.journal import KeyJournal

client, async_client = semel.Client(timeout=60), semel.AsyncClient(timeout=60)
NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)


def token():
    return uuid.uuid4().hex


class Status(enum.Enum):
    PAID = "paid"


@dataclass
class Capture:
    cents: int
    tags: list[str] = field(default_factory=list)


class Refund(msgspec.Struct, tag=True):
    cents: int


@attrs.define
class Line:
    price: Decimal


class Order(pydantic.BaseModel):
    cents: int
    currency: str = "USD"
    coupon: str | None = None
    notes: dict = {}


class Declined(Exception):
    def __init__(self):
        super().__init__(token())
        self.code = 51


def protect(operation, **options):
    return client.idempotent(operation, key=lambda key: key, scope="acct:1", **options)


@protect("plain%", on_unknown="hold", ignore=["trace", "details.sent_at"])
def plain(key, details, currency="USD", *rest, trace=None, **more) -> dict:
    return {"token": token(), "fee": Decimal("1.10"), "at": NOON}


@protect("models", on_unknown="hold")
def models(key, order: Order, command: Capture | Refund, lines) -> Order | Capture:
    return Order(cents=1, notes={token(): (Decimal("1.10"), Status.PAID)})


@protect("selected", on_unknown="hold", payload=lambda order: order)
def selected(key, order, gateway):
    return {1: token().encode(), 2: {Status.PAID}}


@async_client.idempotent("async", key=lambda key: key, scope="", on_unknown="hold")
async def awaited(key, cents) -> str:
    return token()


@protect("declined", on_unknown="hold", final_on=Declined)
def declined(key, cents):
    raise Declined


@protect("held", on_unknown="hold")
def held(key, cents):
    raise semel.OutcomeUnknownError(f"ran as {token()}")


@protect("steps", on_unknown="retry")
def steps(key, cents):
    """Never finishes. Each attempt reports the first one's checkpoint, and its downstream key."""
    work = semel.current()
    if work.checkpoint is None:
        work.save_checkpoint(token())
    raise Declined from Exception(work.load_checkpoint(), work.downstream_key("charge"))


def block(key, **payload):
    with client.once("block", key, scope="", on_unknown="hold", **payload) as attempt:
        result = attempt.replay or semel.Result(201, [("a", "b")], token().encode())
        if attempt.replay is None:
            attempt.complete(result)
    return result.code, list(result.headers), result.body


def consumed(key, message):
    (delivery,) = client.consume(
        "mail", [message], str, key=lambda _: key, scope="", on_unknown="hold"
    )
    return delivery.status


def functions(key, cents):
    order = Order(cents=cents, coupon=None)
    return {
        "defaults": lambda: plain(f"{key}-1", {"cents": cents, "sent_at": token()}, trace=object()),
        "spelled-out default": lambda: plain(f"{key}-2", {cents: NOON}, "USD", 1.0, raw=b"\xff"),
        "models": lambda: models(f"{key}-1", order, Capture(1), [Line(Decimal("1.0"))]),
        "tagged struct": lambda: models(f"{key}-2", Order(cents=1), Refund(cents), {1, 2}),
        "payload=": lambda: selected(key, order, object()),
        "async": lambda: asyncio.run(awaited(key, cents)),
        "final error": lambda: declined(key, cents),
        "checkpoint": lambda: steps(key, cents),
        "block": lambda: block(f"{key}-1", payload=[order, Capture(1)]),
        "block of JSON": lambda: block(f"{key}-2", json_payload=f'{{"cents": {cents}.0}}'),
    }


def without_results(key, cents):
    return {"held": lambda: held(key, cents), "consumer": lambda: consumed(key, Capture(cents))}


def book(db, key):
    return db.execute("INSERT INTO ledger VALUES (%s, %s) RETURNING *", [key, token()]).fetchone()


@protect("booked", receipt="db")
def booked(db, key, order: Order, currency="USD") -> tuple[str, str]:
    return book(db, key)


@protect("unbooked", receipt="db", final_on=Declined)
def unbooked(db, key, command):
    book(db, key)
    raise Declined


def in_database(function, *args):
    with psycopg.connect(sys.argv[1], autocommit=True) as db:
        return function(db, *args)


def set_up(key, cents):
    def create(db):
        db.execute("CREATE TABLE IF NOT EXISTS ledger (key text, token text)")
        semel.receipts.create_table(db)

    return {"tables": lambda: in_database(create), "source": lambda: semel.__file__}


def receipts(key, cents):
    return {
        "receipt": lambda: in_database(booked, key, Order(cents=cents), "USD"),
        "final error": lambda: in_database(unbooked, key, Capture(cents)),
    }


def journal(key, cents):
    def begin(name, payload):
        return KeyJournal("shared.journal").begin(f"{key}-{name}", payload).key

    return {
        "plain": lambda: begin("plain", {"cents": cents}),
        "model": lambda: begin("model", Order(cents=cents, coupon=None)),
    }


def release_entries(key, cents):
    entries = KeyJournal("shared.journal")
    return {"released": lambda: [entries.release(entry) for entry in entries.pending()]}


def answer(path):
    headers = {"Content-Type": "text/plain", "Location": f"/{token()}"}
    if path == "/zipped":
        headers |= {"Content-Encoding": "gzip", "Vary": "Accept-Encoding"}
        return 201, headers, gzip.compress(token().encode())
    return 402 if path == "/declined" else 201, headers, token().encode()


async def asgi_app(scope, receive, send):
    status, headers, body = answer(scope["path"])
    await Response(body, status, headers)(scope, receive, send)


def wsgi_app(environ, start_response):
    status, headers, body = answer(environ["PATH_INFO"])
    start_response(f"{status} Status", list(headers.items()))
    return [body]


def view(request):
    status, headers, body = answer(request.path)
    return HttpResponse(body, status=status, headers=headers)


OPTIONS = {"caller": lambda request: ("acme", "ann é"), "on_unknown": "hold"}
HTTP = OPTIONS | {"operation": "http", "ignore_fields": ["/sent_at"]}
urlpatterns = [re_path("", view)]
settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    MIDDLEWARE=["semel.django.IdempotencyMiddleware"],
    SEMEL_IDEMPOTENCY=HTTP | {"client": client},
)
django.setup()
asgi = httpx.ASGITransport(semel.asgi.IdempotencyMiddleware(asgi_app, client=async_client, **HTTP))
wsgi = httpx.WSGITransport(semel.wsgi.IdempotencyMiddleware(wsgi_app, client=client, **HTTP))
SITES = {
    "asgi": lambda **request: asyncio.run(httpx.AsyncClient(transport=asgi).request(**request)),
    "wsgi": httpx.Client(transport=wsgi).request,
    "django": httpx.Client(transport=httpx.WSGITransport(WSGIHandler())).request,
}


def http(key, cents):
    body = {"cents": cents, "sent_at": token()}
    zipped = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    requests = {
        "json": {"json": body},
        "query": {"params": {"cents": cents, "é": "a b"}},
        "form": {"data": body},
        "multipart": {"data": body, "files": {"scan": b"\xff"}},
        "bytes": {"content": bytes([cents]), "method": "PATCH"},
        "range": {"content": bytes([cents]), "headers": {"Content-Range": "bytes 0-0/9"}},
        "gzip": {"content": gzip.compress(b"[%d]" % cents, mtime=0), "headers": zipped},
        "declined": {"json": body},
        "zipped": {"json": body},
    }

    def exchange(site, name):
        request = {"method": "POST", "url": f"http://shop.test/{name}"} | requests[name]
        request["headers"] = request.get("headers", {}) | {
            "Idempotency-Key": f"{key}-{site}-{name}"
        }
        response = SITES[site](**request)
        if "urn:semel:problem:mismatch" in response.text:
            return "mismatch"
        return response.status_code, response.headers["Location"], response.text

    return {f"{s} {n}": lambda s=s, n=n: exchange(s, n) for s in SITES for n in requests}


def pay(request, context):
    context.set_trailing_metadata([("note-bin", token().encode())])
    if request.value < 0:
        context.abort(grpc.StatusCode.NOT_FOUND, token())
    return StringValue(value=token())


interceptor = semel.interceptor.IdempotencyInterceptor(client=client, operation="grpc", **OPTIONS)
server = grpc.server(ThreadPoolExecutor(), interceptors=[interceptor])
handler = grpc.unary_unary_rpc_method_handler(
    pay, Int64Value.FromString, StringValue.SerializeToString
)
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop", {"Pay": handler})])
channel = grpc.insecure_channel(
    f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", [("grpc.enable_http_proxy", 0)]
)


def rpcs(key, cents):
    def call(value, name):
        method = channel.unary_unary("/shop/Pay", Int64Value.SerializeToString)
        ended = method.future(Int64Value(value=value), 60, [("idempotency-key", f"{key}-{name}")])
        trailers = dict(ended.trailing_metadata())
        if "idempotency-problem" in trailers:
            return trailers["idempotency-problem"]
        return ended.code(), trailers["note-bin"], ended.details() or ended.result()

    return {"response": lambda: call(cents, "paid"), "status": lambda: call(-cents, "declined")}


def outcome(call):
    try:
        value = call()
    except Declined as error:
        return repr(error.__cause__) if error.__cause__ else f"Declined: {error}"
    except semel.StoredError as error:
        return str(error)
    except semel.MismatchError:
        return "mismatch"
    except semel.OutcomeUnknownError as error:
        return "done" if str(error).startswith("ran as") else "held"
    return value if isinstance(value, str) else repr(value)


if __name__ == "__main__":
    server.start()
    for line in sys.stdin:
        group, *arguments = json.loads(line)
        calls = globals()[group](*arguments)
        print(json.dumps({name: outcome(call) for name, call in calls.items()}), flush=True)
