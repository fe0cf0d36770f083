"""Routes and their options: webhooks, observing, and sharing keys with the Python middleware."""

import gzip
import json
import tomllib
import types
import uuid

import fastapi
import pytest

import semel
from semel._values.keys import key_hash
from semel.asgi import IdempotencyMiddleware
from tests.gateway.harness import Customer, problem, replayed, response
from tests.middleware.apps import PATIENT, serve_asgi
from tests.support.snippets import blocks
from tests.support.waiting import eventually


def test_the_first_matching_route_decides(open_shop):
    routes = {
        "search": {"path": "/orders/search", "protect": False},
        "pay": {"methods": "post", "path": "/orders/{id}/pay", "required": True},
        "files": {"path": "/café/:owner/*", "required": True},
        "never": {"path": "/orders/*", "methods": ["PUT"], "required": True},
    }
    shop = open_shop(routes=routes)
    needs_a_key = ["/orders/7/pay", "/Orders/7/pay/?a=1", "//orders/7//pay", "/caf%C3%A9/ann/a/b"]
    for path in needs_a_key:
        assert problem(shop.post(path, key=None)) == (400, "key-missing"), path
    for path in ["/orders/pay", "/orders/7/8/pay", "/orders/7/payments", "/caf%C3%A9"]:
        assert shop.post(path, key=None).status_code == 201, path
    assert shop.post("/orders/7/pay", method="PATCH", key=None).status_code == 201
    assert not any(replayed(shop.post("/orders/search", method="PUT")) for _ in range(2))
    assert [replayed(shop.post("/elsewhere")) for _ in range(2)] == [False, True]


def test_a_route_takes_the_middlewares_options(open_shop):
    route = {
        "path": "/pay",
        "on_unknown": "retry",
        "ignore_fields": "/at",
        "compare_headers": "X-Shop",
        "classify": {"409": "retryable"},
        "max_body": "1KiB",
    }
    shop = open_shop(response(409), response(500), response(201), routes={"pay": route})
    assert [shop.post(json={"at": n}).status_code for n in range(4)] == [409, 500, 201, 201]
    assert shop.service.runs == 3
    assert problem(shop.post(json={}, headers={"X-Shop": "other"})) == (422, "mismatch")
    assert problem(shop.post(content=b"x" * 1025)) == (413, "body-too-large")


def test_a_public_route_needs_no_account(open_shop):
    shop = open_shop(routes={"signup": {"path": "/signup", "public": True}})
    assert shop.post("/signup", user=None).text == shop.post("/signup").text == "run 1"
    assert shop.post("/signup", key="guessable").status_code == 400


WEBHOOK = {"path": "/hook", "operation": "hook", "single_tenant": True, "key_only": True}
WEBHOOK |= {"on_unknown": "retry"}


@pytest.mark.parametrize("source", [{"key": "/event/id"}, {"key_header": "X-Delivery"}])
def test_a_forged_webhook_cannot_take_the_real_events_key(open_shop, source):
    shop = open_shop(response(400), response(200, b"ok"), routes={"hook": WEBHOOK | source})

    def deliver(event, **body):
        body = {"event": {"id": event}, **body}
        return shop.post("/hook", user=None, key=None, json=body, headers={"X-Delivery": event})

    assert deliver(shop.key, forged=True).status_code == 400
    assert not replayed(deliver(shop.key, pending_webhooks=2))
    assert replayed(deliver(shop.key, pending_webhooks=1))
    assert not replayed(deliver(shop.key + "2", pending_webhooks=1))
    assert shop.service.runs == 3


def test_only_the_exact_path_can_take_a_webhooks_key(open_shop):
    shop = open_shop(routes={"hook": WEBHOOK | {"key": "/id"}})
    for path in ["/HOOK", "//hook", "/page/%2e%2e/hook", "/hook"]:
        assert not replayed(shop.post(path, key=None, json={"id": shop.key})), path
    assert replayed(shop.post("/hook/", key=None, json={"id": shop.key}))


@pytest.mark.parametrize("path", ["/hooks/{team}", "/hooks/*"])
def test_an_event_runs_once_for_each_path_of_its_route(open_shop, client, path):
    shop = open_shop(routes={"hook": WEBHOOK | {"path": path, "key": ["/id"]}})
    for _ in range(2):
        answers = [shop.post(f"/hooks/{team}", json={"id": shop.key}) for team in ("red", "é/")]
        assert [answer.text for answer in answers] == ["run 1", "run 2"]
    key = f"{shop.key}:{key_hash('/hooks/é')}"
    assert client.lookup(key, operation="hook", scope="single:tenant").result.body == b"run 2"


def test_a_fixed_path_is_no_part_of_an_events_key(open_shop, client):
    shop = open_shop(routes={"hook": WEBHOOK | {"key": "/id"}})
    shop.post("/hook", json={"id": shop.key})
    assert client.lookup(shop.key, operation="hook", scope="single:tenant").result.body == b"run 1"


def test_only_a_request_with_no_credential_is_a_guests(open_shop):
    shop = open_shop(caller_api_key="X-Api-Key", guests=True)
    for _ in range(2):
        assert shop.post().text == "run 1"
        assert shop.post(headers={"X-Api-Key": "k" * 16}).text == "run 2"
    assert problem(shop.post(headers={"X-Api-Key": "short"})) == (401, "unauthenticated")


def test_the_how_tos_rule_in_a_settings_file(open_shop):
    [text] = blocks("http-middleware.md", "toml")
    unknown_hash = b'{"errors": [{"extensions": {"code": "PERSISTED_QUERY_NOT_FOUND"}}]}'
    shop = open_shop(response(200, unknown_hash), response(200, b"paid"), **tomllib.loads(text))
    assert shop.post(content=b"hash").content == unknown_hash
    assert shop.post(content=b"text").text == "paid"


def test_a_webhooks_signed_bytes_arrive_unchanged(open_shop):
    shop = open_shop(routes={"hook": WEBHOOK | {"key": "/id"}})
    body = gzip.compress(b'\xef\xbb\xbf{ "id" : "%s" }\r\n' % shop.key.encode())
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    for _ in range(2):
        shop.post("/hook", key=None, content=body, headers=headers)
    assert [seen.body for seen in shop.service.seen] == [body]


def test_observing_passes_everything_and_counts_what_would_change(open_shop, client):
    operation = f"observed-{uuid.uuid4()}"
    shop = open_shop(observe=True, operation=operation, max_body=10, required=True)
    assert shop.post().text == "run 1"
    eventually(lambda: client.lookup(shop.key, operation=operation, scope="ann").result)
    requests = [{}, {"content": b"other"}, {"user": None}, {"key": None}, {"content": b"x" * 11}]
    assert [shop.post(**request).text for request in requests] == [f"run {n}" for n in range(2, 7)]
    assert shop.service.seen[-1].body == b"x" * 11
    assert {seen.headers["Semel-Downstream-Key"] for seen in shop.service.seen} == {None}

    def counted(would):
        return shop.metric(f'semel_gateway_observed_total{{operation="{operation}",would="{would}"')

    expected = {"first": 1, "replay": 1, "mismatch": 1, "invalid": 3}
    eventually(lambda: {would: counted(would) for would in expected} == expected)
    assert open_shop(operation=operation).post(key=shop.key).text == "run 1"


def test_observing_fails_no_request_while_semel_is_down(open_shop, make_proxy, grpc_addr):
    proxy = make_proxy(grpc_addr)
    shop = open_shop(observe=True, address=proxy.address)
    proxy.stall()
    assert [shop.post().text for _ in range(2)] == ["run 1", "run 2"]
    proxy.heal()


def test_the_gateway_and_the_python_middleware_replay_each_other(open_shop, grpc_addr, closing):
    app = fastapi.FastAPI()

    @app.post("/pay", status_code=202)
    def pay(response: fastapi.Response):
        response.headers["X-Charge"] = "python"
        return {"id": 2**53 + 1}

    app.add_middleware(
        IdempotencyMiddleware,
        client=semel.AsyncClient(grpc_addr),
        caller=lambda scope: dict(scope["headers"]).get(b"x-user"),
        operation="shop",
        on_unknown="hold",
        timings=PATIENT,
    )
    python = Customer(types.SimpleNamespace(address=f"127.0.0.1:{closing(serve_asgi(app))}"))
    shop = open_shop(response(201, b"\x00\xff", ["X-Charge: upstream"]))
    headers = {"Content-Type": "application/json; charset=utf-8", "Host": "shop.example:8443"}

    def pay_at(where, key, amount=2**53 + 1, indent=None):
        body = json.dumps({"to": "é", "amount": amount}, indent=indent)
        answer = where.post("/pay?b=%C3%A9&a=1", key=key, content=body, headers=headers)
        return answer.status_code, answer.headers.get("X-Charge"), answer.content

    for first, second, origin in [(shop, python, "upstream"), (python, shop, "python")]:
        stored = pay_at(first, first.key)
        assert stored[1] == origin
        assert pay_at(second, first.key, indent=2) == stored
        assert pay_at(second, first.key, amount=2**53)[0] == 422
    assert shop.service.runs == 1
