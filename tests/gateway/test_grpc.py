"""What the gRPC gateway adds to the interceptor's rules, whose own suite also runs through it."""

import contextlib
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from google.protobuf import any_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.wrappers_pb2 import StringValue
from google.rpc.error_details_pb2 import ErrorInfo, RequestInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode

import semel
from semel import State
from semel_server.core.errors import ConfigError
from tests.gateway.grpc_harness import bank_files, grpc_gateway, plain_service, through
from tests.gateway.harness import Customer, settings_with
from tests.middleware.banks import DIRECT, METHODS, Bank, outcome, serve, service
from tests.middleware.test_interceptor import entries
from tests.support.waiting import eventually

HELD = (StatusCode.FAILED_PRECONDITION, "held")
UNREACHABLE = (StatusCode.UNAVAILABLE, "upstream-unreachable")


def metric(bank, series):
    return Customer(bank.gateway).metric(series)


@pytest.mark.parametrize("gateway_first", [True, False])
def test_it_and_the_interceptor_replay_what_the_other_stored(
    open_bank, closing, grpc_addr, client, gateway_first
):
    initial, trailing = (("charge", "ch_1"),), (("proof-bin", b"\x00\xff"),)
    steps = [
        [("send_initial_metadata", initial), ("set_trailing_metadata", trailing)],
        [("abort", StatusCode.NOT_FOUND, "déclinée")],
    ]
    proxied = open_bank(*steps)
    own = Bank(proxied.key, client, steps)
    port = closing(serve(own.handle, grpc_addr, {"on_unknown": "hold"}))
    own.channel = closing(grpc.insecure_channel(f"127.0.0.1:{port}", DIRECT))
    first, second = (proxied, own) if gateway_first else (own, proxied)
    order = {"request": RequestInfo(request_id=f"{own.key}2"), "method": "Order", "key": None}

    assert first.call(entries("a", "b")) == "run 1"
    assert first.call(**order) == (StatusCode.NOT_FOUND, "déclinée")

    replay = second.start(entries("b", "a"))
    assert (replay.result().value, replay.initial_metadata()) == ("run 1", initial)
    assert replay.trailing_metadata() == (*trailing, ("idempotent-replayed", "true"))
    assert second.call(**order) == (StatusCode.NOT_FOUND, "déclinée")
    assert second.call(entries("a")) == (StatusCode.INVALID_ARGUMENT, "mismatch")
    assert second.runs == 0


def test_the_service_gets_the_attempt_and_none_that_a_caller_made_up(open_bank):
    bank = open_bank([("set_code", StatusCode.INTERNAL)], on_unknown="retry")
    for _ in range(2):
        bank.call(extra=[("semel-attempt", "9"), ("token-bin", b"\xff")])
    key = semel.downstream_key("default", "grpc:ann", bank.key, "upstream")
    for number, seen in enumerate(bank.metadata, 1):
        assert [it for it in seen if it[0].startswith("semel-")] == [
            ("semel-attempt", str(number)),
            ("semel-previous-unknown", "true" if number == 2 else "false"),
            ("semel-downstream-key", key),
        ]
        assert {("token-bin", b"\xff"), ("x-forwarded-for", "127.0.0.1")} <= {*seen}
    assert bank.runs == 2


def test_a_stranger_cannot_name_an_account(open_bank):
    bank = open_bank(trusted_proxies="10.0.0.0/8")
    assert (bank.call(), bank.runs) == ((StatusCode.UNAUTHENTICATED, "unauthenticated"), 0)


def test_an_api_key_is_an_account(open_bank):
    bank = open_bank(caller_api_key="Authorization")
    answers = [bank.call(extra=[("authorization", "Bearer " + it * 20)]) for it in "abab"]
    assert answers == ["run 1", "run 2"] * 2


def test_the_service_may_say_what_happened(open_bank):
    said = [("set_trailing_metadata", [("semel-outcome", "retryable")])]
    bank = open_bank([*said, ("set_code", StatusCode.UNAVAILABLE)])
    first = bank.start()
    assert (first.code(), first.trailing_metadata()) == (StatusCode.UNAVAILABLE, ())
    assert bank.call() == "run 2"


def test_routes_match_by_method(open_bank):
    routes = {
        "charges": {"path": "/bank/Charge", "required": True, "classify": {"aborted": "retryable"}},
        "rest": {"path": "/bank/*", "protect": False},
    }
    bank = open_bank([("abort", StatusCode.ABORTED, "conflict")], routes=routes)
    assert bank.call(key=None) == (StatusCode.INVALID_ARGUMENT, "key-missing")
    assert [bank.call() for _ in range(3)] == [(StatusCode.ABORTED, "conflict"), "run 2", "run 2"]
    assert [bank.call(method="Refund") for _ in range(2)] == ["run 3", "run 4"]
    counted = 'semel_gateway_requests_total{decision="%s",route="%s",status="%s"}'
    assert metric(bank, counted % ("replayed", "charges", "OK")) == 1
    assert metric(bank, counted % ("ran", "charges", "ABORTED")) == 1
    assert metric(bank, counted % ("passed", "rest", "OK")) == 2
    assert metric(bank, 'semel_gateway_problems_total{problem="key-missing"') == 1


def test_a_route_for_no_method_stops_the_start(open_bank):
    with pytest.raises(ConfigError, match=r"routes\.pay\.path: .* /bank/Charge, /bank/Order"):
        open_bank(routes={"pay": {"path": "/bank/charge"}})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"key_header": "X-Key"}, "key_header: is for an HTTP"),
        ({"routes": {"a": {"path": "/a/*", "methods": "POST"}}}, "routes.a.methods: is for"),
        ({"classify": {"409": "retryable"}}, "'409' is no gRPC status"),
        ({"classify": {"ABORTED": "again"}}, "classify.ABORTED: the verdict"),
        ({"classify": {"UNAVAILABLE": "retryable"}}, "also what a broken connection"),
        ({"upstream": "grpc://127.0.0.1"}, "host and port"),
        ({"upstream_ca": "ca.pem"}, "grpcs://"),
        ({"upstream": "127.0.0.1:1", "descriptors": "a.pb"}, "descriptors: needs a grpc://"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        settings_with(**{"upstream": "grpc://127.0.0.1:1"} | settings)


def test_a_call_that_the_gateway_cannot_read_or_hold_does_not_run(open_bank):
    bank = open_bank(max_body=100)
    assert bank.call(b"\xff") == (StatusCode.INVALID_ARGUMENT, "body-unreadable")
    assert bank.call(method="Steal") == (StatusCode.UNIMPLEMENTED, "unknown-method")
    large = ErrorInfo(reason="x" * 100)
    assert bank.call(large) == (StatusCode.INVALID_ARGUMENT, "body-too-large")
    assert (bank.call(large, key=None), bank.call()) == ("run 1", "run 2")


def test_descriptors_stand_in_for_reflection(open_bank, tmp_path):
    with pytest.raises(ConfigError, match="turn reflection on, or give --descriptors"):
        open_bank(files=None)
    path = tmp_path / "bank.pb"
    without_imports = FileDescriptorSet(file=bank_files()[-1:]).SerializeToString()
    for wrong in (b'syntax = "proto3";', b"", without_imports):
        path.write_bytes(wrong)
        with pytest.raises(ConfigError, match=r"descriptors: .*--include_imports"):
            open_bank(files=None, descriptors=path)
    path.write_bytes(FileDescriptorSet(file=bank_files()).SerializeToString())
    bank = open_bank(files=None, descriptors=path)
    assert bank.call(entries("a", "b")) == bank.call(entries("b", "a")) == "run 1"


def test_a_packed_type_that_only_the_service_knows_is_compared_by_value(open_bank):
    files = bank_files({"Charge": Status, "Refund": ErrorInfo})
    [secret] = [it for it in bank_files() if it.name == ErrorInfo.DESCRIPTOR.file.name]
    secret.name, secret.package = "secret.proto", "secret"
    secret.message_type[0].field[2].type_name = ".secret.ErrorInfo.MetadataEntry"
    del secret.message_type[1:]
    bank = open_bank(files=[*files, secret], handlers=lambda it: raw_service(it, "Charge"))

    def packed(*names):
        return Status(details=[any_pb2.Any(type_url="t/secret.ErrorInfo", value=entries(*names))])

    assert bank.call(packed("a", "b")) == bank.call(packed("b", "a")) == "run 1"
    assert bank.call(packed("a")) == (StatusCode.INVALID_ARGUMENT, "mismatch")


def raw_service(behavior, name):
    handler = grpc.unary_unary_rpc_method_handler(behavior, None, StringValue.SerializeToString)
    return [grpc.method_handlers_generic_handler("bank", {name: handler})]


def test_it_follows_a_service_that_starts_late_stops_and_gains_a_key_field(
    closing, grpc_addr, client
):
    with plain_service([]) as port:
        pass
    bank = Bank(str(uuid.uuid4()), client, [])
    through(bank, closing(grpc_gateway(grpc_addr, port)), closing)
    assert bank.call() == UNREACHABLE

    def once_reachable(*arguments, **options):
        return eventually(
            lambda: (it := bank.call(*arguments, **options)) != UNREACHABLE and it, what="an answer"
        )

    old = bank_files({"Charge": ErrorInfo, "Order": RequestInfo})
    for message in (it for file in old for it in file.message_type if it.name == "RequestInfo"):
        del message.field[0]  # request_id
    with plain_service(service(bank.handle), old, port):
        assert once_reachable() == "run 1"
    eventually(lambda: bank.call(key=None, timeout=1) == UNREACHABLE)
    assert bank.call() == "run 1"
    assert bank.call(key=f"{bank.key}2") == UNREACHABLE

    with plain_service(service(bank.handle), bank_files(METHODS), port):
        # It was never sent, so its key is free even for another request.
        assert once_reachable(ErrorInfo(reason="other"), key=f"{bank.key}2") == "run 2"
        order = {"request": RequestInfo(request_id=f"{bank.key}3"), "method": "Order", "key": None}
        assert bank.call(**order) == bank.call(**order) == "run 3"


def test_a_late_answer_is_stored(open_bank):
    bank = open_bank(upstream_timeout="200ms")
    bank.gate.clear()
    assert bank.call() == (StatusCode.DEADLINE_EXCEEDED, "upstream-timeout")
    assert bank.call() == (StatusCode.ABORTED, "in-progress")
    assert metric(bank, "semel_gateway_late_answers_due") == 1
    bank.gate.set()
    eventually(lambda: metric(bank, 'semel_gateway_late_requests_total{outcome="answered"') == 1)
    assert (bank.call(), bank.runs) == ("run 1", 1)


def test_an_exit_waits_for_a_call_whose_caller_has_gone(closing, grpc_addr, client):
    bank = Bank(str(uuid.uuid4()), client, [])
    port = closing(plain_service(service(bank.handle), bank_files()))
    bank.gate.clear()
    with grpc_gateway(grpc_addr, port) as gateway:
        call = through(bank, gateway, closing).start()
        assert bank.entered.wait(30)
        call.cancel()

        def answer_during_the_drain():
            eventually(lambda: bank.call(method="None", timeout=1)[0] is StatusCode.UNAVAILABLE)
            bank.client.lookup(bank.key, operation="grpc", scope="ann", wait=0.3)
            bank.gate.set()

        threading.Thread(target=answer_during_the_drain).start()
    assert bank.state() is State.COMPLETED


@pytest.mark.parametrize("large", ["message", "trailer"])
def test_an_answer_past_grpcs_usual_limits_never_frees_the_key(open_bank, large):
    trailer = [("set_trailing_metadata", [("note", "x" * 20_000)])]
    bank = open_bank(trailer if large == "trailer" else [])
    bank.padding = "x" * (5 << 20) if large == "message" else ""
    for _ in range(2):
        bank.call()
    assert bank.runs == 1


@contextlib.contextmanager
def reconcile_endpoint(answer, questions):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            questions.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/reconcile"
        server.shutdown()


def test_the_reconciler_is_told_the_labels_and_its_json_becomes_the_response(open_bank, closing):
    questions = []
    bank = open_bank(
        [("set_code", StatusCode.INTERNAL)],
        operation="reconciled",
        labels={"why": "{/reason}", "tenant": "{X-Tenant}"},
        reconcile_url=closing(reconcile_endpoint({"outcome": "happened", "body": "ch"}, questions)),
        reconcile_secret="secret",
        reconcile_older_than="0s",
        reconcile_interval="50ms",
    )
    request = ErrorInfo(reason="rent")
    assert outcome(bank.start(request, extra=[("x-tenant", "a")]))[0] is StatusCode.INTERNAL
    eventually(lambda: bank.call(request) != HELD)
    assert (bank.call(request), bank.runs) == ("ch", 1)
    own = {"semel.rpc": "/bank/Charge", "semel.step": "upstream"}
    assert questions[0]["labels"] == {"why": "rent", "tenant": "a", **own}
    assert questions[0]["downstream_key"] == dict(bank.metadata[0])["semel-downstream-key"]
