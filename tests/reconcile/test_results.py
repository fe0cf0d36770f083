"""What `find` returns replays to the key's real callers, or settles nothing."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import grpc
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import semel
import semel.fastapi
from semel import Findings, Result
from semel._for_server import usable_result
from semel.interceptor import IdempotencyInterceptor
from semel.v1 import admin_pb2, admin_pb2_grpc
from tests.reconcile.helpers import hold, settle, state


@dataclass
class Charge:
    id: str
    amount: Decimal


@dataclass
class Refund:
    id: str


class Reversed:
    """Stands for encryption."""

    def dumps(self, value):
        return json.dumps(value)[::-1]

    def loads(self, data):
        return json.loads(data[::-1])


def held_function(client, operation, annotation, **options):
    def charge():
        raise TimeoutError

    if annotation is not ...:
        charge.__annotations__["return"] = annotation
    protect = client.idempotent(
        operation, key=lambda: "k", scope="alice", on_unknown="hold", **options
    )
    protected = protect(charge)
    with pytest.raises(TimeoutError):
        protected()
    return protected


CHARGE = Charge("ch_1", Decimal("10.50"))


@pytest.mark.parametrize(
    ("annotation", "found", "replayed"),
    [
        (Charge, CHARGE, CHARGE),
        (Charge, {"id": "ch_1", "amount": "10.50", "livemode": False}, CHARGE),
        (Charge | Refund, Refund("re_1"), Refund("re_1")),
        (..., {"on": date(2030, 1, 2)}, {"on": date(2030, 1, 2)}),
        (dict, {"amount": Decimal(1)}, {"amount": Decimal(1)}),
        (None, True, None),
        (bool, Result.from_json(False), False),
    ],
)
def test_a_function_replays_what_its_annotation_says(
    client, operation, annotation, found, replayed
):
    charge = held_function(client, operation, annotation)
    assert settle(client, operation, lambda _: found) == Findings(happened=1)
    assert charge() == replayed


@pytest.mark.parametrize(
    ("found", "why"),
    [
        (None, "find returned None"),
        (False, "find returned False"),
        (iter([CHARGE]), "which is not a result"),
        ({"id": "ch_1"}, "cannot rebuild this dict"),
        (Refund("re_1"), "cannot rebuild this Refund"),
        (object(), "cannot rebuild this object"),
        (Result(body=b"<html>"), "it is not JSON"),
        (Result.from_json([1]), "cannot rebuild this Result"),
        (Charge("x" * 2**20, Decimal(1)), "1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_result_that_no_retry_could_use_settles_nothing(client, operation, caplog, found, why):
    charge = held_function(client, operation, Charge)
    assert settle(client, operation, lambda _: found) == Findings(unusable=1)
    assert why in caplog.text
    with pytest.raises(semel.OutcomeUnknownError):
        charge()


def test_the_log_names_the_function_that_could_not_use_a_result(client, operation, caplog):
    @client.idempotent(operation, key=lambda: "k", scope="alice", on_unknown="hold")
    def refund() -> Refund:
        raise TimeoutError

    charge = held_function(client, operation, dict)
    assert settle(client, operation, lambda _: {"amount": 5}) == Findings(unusable=1)
    assert f"{refund.__qualname__} cannot rebuild this dict" in caplog.text
    assert charge.__qualname__ not in caplog.text


def test_a_result_goes_through_the_functions_serialiser(client, operation):
    charge = held_function(client, operation, dict, results=Reversed())
    assert settle(client, operation, lambda _: {"card": "4217"}) == Findings(happened=1)
    assert charge() == {"card": "4217"}
    assert b"4217" not in state(client, operation, "k").result.body


def test_a_sealed_result_is_not_stored_in_the_clear_by_another_process(
    client, operation, api, caplog
):
    api.hold("k", scope=operation, labels={"semel.results": "charge"})
    assert settle(client, operation, lambda _: {"card": "4217"}) == Findings(unusable=1)
    assert "its function has results=" in caplog.text


def test_callers_in_other_languages_get_plain_json(client, operation):
    hold(client, operation, ["k"])
    assert settle(client, operation, lambda _: CHARGE) == Findings(happened=1)
    assert state(client, operation, "k").result == Result(body=b'{"id":"ch_1","amount":"10.50"}')


def test_a_consumer_acknowledges_a_message_that_was_found(client, operation):
    def consume():
        options = {"key": str, "scope": "", "on_unknown": "hold"}
        return client.consume(operation, [0], lambda number: 1 / number, **options)[0].status

    assert [consume(), consume()] == ["failed", "held"]
    settle(client, operation, lambda _: True)
    assert consume() == "duplicate"


def test_a_route_replays_a_response(client, operation, grpc_addr, caplog):
    app = FastAPI()

    @app.post("/charges")
    @semel.fastapi.idempotent(
        semel.AsyncClient(grpc_addr), operation, caller=lambda: "alice", on_unknown="hold"
    )
    def charge():
        raise TimeoutError

    web = TestClient(app, raise_server_exceptions=False, headers={"Idempotency-Key": "k"})
    assert [web.post("/charges").status_code for _ in "12"] == [500, 409]
    assert settle(client, operation, lambda _: {"id": "ch_1"}) == Findings(unusable=1)
    assert "code=201" in caplog.text
    settle(client, operation, lambda _: Result.from_json({"id": "ch_1"}, code=201))
    replay = web.post("/charges")
    assert (replay.status_code, replay.json()) == (201, {"id": "ch_1"})
    assert replay.headers["content-type"] == "application/json"


def test_a_grpc_method_replays_its_own_response_message(client, operation, closing):
    class Failing(admin_pb2_grpc.AdminServiceServicer):
        def Stats(self, request, context):
            context.abort(grpc.StatusCode.INTERNAL, "lost")

    interceptor = IdempotencyInterceptor(
        client=client, operation=operation, caller=lambda _: "alice", on_unknown="hold"
    )
    server = grpc.server(closing(ThreadPoolExecutor()), interceptors=[interceptor])
    admin_pb2_grpc.add_AdminServiceServicer_to_server(Failing(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    channel = closing(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
    metadata = [("idempotency-key", "k"), ("x-request-id", "req-1")]

    def call():
        stub = admin_pb2_grpc.AdminServiceStub(channel)
        return stub.Stats(admin_pb2.StatsRequest(), metadata=metadata)

    try:
        with pytest.raises(grpc.RpcError):
            call()
        assert state(client, operation, "k").labels == {
            "semel.rpc": "/semel.v1.AdminService/Stats",
            "semel.request_id": "req-1",
        }
        for wrong in ({"completed": 7}, admin_pb2.Entry(key="k"), Result.from_json({"a": 7})):
            assert settle(client, operation, lambda _, it=wrong: it) == Findings(unusable=1)
        settle(client, operation, lambda _: admin_pb2.StatsResponse(completed=7))
        assert call() == admin_pb2.StatsResponse(completed=7)
    finally:
        server.stop(None).wait()


@pytest.mark.parametrize(
    ("result", "why"),
    [
        (Result(body=b"{}"), "status"),
        (Result(201, body=b"ok"), "needs a Content-Type"),
        (Result(201, [("Content-Type", "application/problem+json")], b"ok"), "not JSON"),
        (Result(201, [("Content-Length", "9")], b"{}"), "Content-Length"),
        (Result(201, [("Content-Encoding", "gzip")], b"{}"), "uncompressed"),
        (Result(201, [("Location", "/a\r\nX: 1")]), "cannot be sent"),
        (Result(204, body=b"{}"), "has no body"),
        (Result(201, {"Location": "/a"}), "pairs of text"),
    ],
)
def test_a_response_that_would_not_replay_is_refused(result, why):
    with pytest.raises(semel.InvalidArgumentError, match=why):
        usable_result(admin_pb2.Entry(http=True), result)
