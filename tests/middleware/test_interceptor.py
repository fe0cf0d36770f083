"""Both interceptors and the gateway, in front of real gRPC servers."""

import threading

import grpc
import pytest
from google.protobuf import any_pb2
from google.protobuf.struct_pb2 import Struct
from google.protobuf.wrappers_pb2 import StringValue
from google.rpc.error_details_pb2 import ErrorInfo, RequestInfo
from grpc import StatusCode

import semel
from semel import State
from semel._middleware.grpc.fingerprints import fingerprints
from semel._middleware.grpc.replies import refuse
from semel._middleware.options import MiddlewareTimings
from semel._middleware.refusals import Problem, Refusal
from tests.gateway.grpc_harness import serve_gateway
from tests.middleware.banks import DIRECT, Bank, outcome, serve, serve_aio
from tests.support.waiting import eventually


def entries(*names):
    """An ErrorInfo whose map is on the wire in this order."""
    return b"".join(ErrorInfo(metadata={name: name}).SerializeToString() for name in names)


def test_the_response_and_its_metadata_replay(open_bank):
    initial, trailing = (("charge", "ch_1"),), (("proof-bin", b"\x00\xff"), ("a", "1"), ("a", "2"))
    bank = open_bank([("send_initial_metadata", initial), ("set_trailing_metadata", trailing)])
    for marker in [(), (("idempotent-replayed", "true"),)]:
        call = bank.start()
        assert call.result().value == "run 1"
        assert call.initial_metadata() == initial
        assert call.trailing_metadata() == trailing + marker


def test_two_users_with_one_key_each_run(open_bank):
    bank = open_bank()
    assert [bank.call(user=user) for user in ["ann", "bob"] * 2] == ["run 1", "run 2"] * 2
    assert bank.call(user=None) == (StatusCode.UNAUTHENTICATED, "unauthenticated")


def test_a_map_in_another_order_replays_and_another_request_does_not(open_bank):
    bank = open_bank(ignore_fields=["/domain"])
    assert bank.call(entries("a", "b")) == bank.call(entries("b", "a")) == "run 1"
    assert bank.call(entries("a", "b") + ErrorInfo(domain="x").SerializeToString()) == "run 1"
    mismatch = (StatusCode.INVALID_ARGUMENT, "mismatch")
    assert bank.call(entries("a", "c")) == bank.call(entries("a", "b"), method="Refund") == mismatch


def test_request_id_is_the_key_when_metadata_has_none(open_bank, key):
    bank = open_bank()
    assert bank.call(RequestInfo(request_id=key), method="Order", key=None) == "run 1"
    assert bank.call(RequestInfo(), method="Order", key=f'"{key}"') == "run 1"
    other = bank.call(RequestInfo(request_id="another"), method="Order")
    assert other == (StatusCode.INVALID_ARGUMENT, "mismatch")


def test_missing_and_malformed_keys(open_bank):
    bank = open_bank([], [("abort", StatusCode.NOT_FOUND, "no")])
    assert [bank.call(key=None), bank.call(key=None)] == ["run 1", (StatusCode.NOT_FOUND, "no")]
    malformed = (StatusCode.INVALID_ARGUMENT, "key-malformed")
    assert bank.call(key="") == bank.call(key="k" * 256) == malformed
    assert bank.call(extra=[("idempotency-key", "other")]) == malformed
    strict = open_bank(required=True, when=lambda method: method == "/bank/Charge")
    assert strict.call(key=None) == (StatusCode.INVALID_ARGUMENT, "key-missing")
    assert strict.call(key=None, method="Refund") == "run 1"


@pytest.mark.parametrize(
    "step",
    [
        [("set_code", StatusCode.FAILED_PRECONDITION), ("set_details", "déclinée")],
        [("abort", StatusCode.FAILED_PRECONDITION, "déclinée")],
    ],
    ids=["set_code", "abort"],
)
def test_a_final_status_is_stored_before_it_is_sent_and_replays(open_bank, step):
    bank = open_bank([("set_trailing_metadata", (("why-bin", b"\xff"),)), *step])
    for _ in range(2):
        call = bank.start()
        assert outcome(call) == (StatusCode.FAILED_PRECONDITION, "déclinée")
        assert dict(call.trailing_metadata())["why-bin"] == b"\xff"
        assert bank.state() is State.FAILED
    assert bank.runs == 1


@pytest.mark.parametrize(
    ("step", "code", "retry"),
    [
        ([("abort", StatusCode.RESOURCE_EXHAUSTED, "")], StatusCode.RESOURCE_EXHAUSTED, "run 2"),
        ([("set_code", StatusCode.INTERNAL)], StatusCode.INTERNAL, None),
        (RuntimeError("raises"), StatusCode.UNKNOWN, None),
    ],
)
def test_other_statuses_are_retryable_or_held(open_bank, step, code, retry):
    bank = open_bank(step, on_unknown="hold")
    assert bank.call()[0] is code
    assert bank.call() == (retry or (StatusCode.FAILED_PRECONDITION, "held"))


def test_classify(open_bank):
    classify = {StatusCode.ABORTED: "retryable"}.get
    bank = open_bank([("abort", StatusCode.ABORTED, "conflict")], classify=classify)
    assert [bank.call() for _ in range(3)] == [(StatusCode.ABORTED, "conflict"), "run 2", "run 2"]


def test_reconcile(open_bank):
    findings = [semel.NOTHING_HAPPENED, StringValue(value="found")]
    bank = open_bank(OSError(), OSError(), reconcile=lambda _method, _request: findings.pop(0))
    assert bank.call()[0] is bank.call()[0] is StatusCode.UNKNOWN
    assert (bank.call(), bank.call(), bank.runs) == ("found", "found", 2)


def test_a_cancelled_call_is_in_progress_and_then_replays(open_bank):
    bank = open_bank()
    bank.gate.clear()
    call = bank.start()
    assert bank.entered.wait(30)
    call.cancel()
    assert bank.call() == (StatusCode.ABORTED, "in-progress")
    bank.gate.set()
    eventually(lambda: bank.state() is not State.STARTED)
    assert (bank.call(), bank.runs) == ("run 1", 1)


def test_an_async_handler_knows_its_own_abort(closing, grpc_addr, client, key):
    async def handle(_request, context):
        try:
            await context.abort(StatusCode.NOT_FOUND, "no")
        except grpc.aio.AbortError:
            raise
        except Exception as error:
            raise RuntimeError("the provider failed") from error

    bank, port = (
        Bank(key, client, []),
        closing(serve_aio(handle, grpc_addr, {"on_unknown": "hold"})),
    )
    bank.channel = closing(grpc.insecure_channel(f"127.0.0.1:{port}", DIRECT))
    assert bank.call() == bank.call() == (StatusCode.NOT_FOUND, "no")


def while_active(context, done):
    while context.is_active() and not done.wait(0.01):
        pass


def until_called_back(context, done):
    stop = threading.Event()
    context.add_callback(stop.set)
    while not stop.is_set() and not done.wait(0.01):
        pass


def until_the_deadline(context, done):
    while context.time_remaining() > 0 and not done.wait(0.01):
        pass


@pytest.mark.parametrize("serve", [serve, pytest.param(serve_gateway, marks=pytest.mark.extended)])
@pytest.mark.parametrize("work", [while_active, until_called_back, until_the_deadline])
@pytest.mark.parametrize("finishes", [True, False], ids=["finishes", "endless"])
def test_a_handler_that_gives_up_on_its_client_stores_no_empty_answer(
    closing, grpc_addr, client, key, work, finishes, serve
):
    done, bank = threading.Event(), Bank(key, client, [])

    def handle(_request, context):
        work(context, done)
        return StringValue(value="paid" if done.is_set() else "")

    options = {"on_unknown": "hold", "timings": MiddlewareTimings(grace=30 if finishes else 0.1)}
    port = closing(serve(handle, grpc_addr, options))
    bank.channel = closing(grpc.insecure_channel(f"127.0.0.1:{port}", DIRECT))
    grpc.channel_ready_future(bank.channel).result(30)
    assert bank.start(timeout=3).code() is StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: bank.state() is not State.ABSENT)
    if finishes:
        client.lookup(key, operation="grpc", scope="ann", wait=0.2)  # Time to give up.
        done.set()
    eventually(lambda: bank.state() is not State.STARTED)
    assert bank.call() == ("paid" if finishes else (StatusCode.FAILED_PRECONDITION, "held"))


def test_another_services_in_progress_is_not_the_answer(open_bank):
    refusal = refuse(Refusal(Problem.IN_PROGRESS, "Send it again shortly."))
    bank = open_bank([("abort", refusal.code, refusal.details)])
    assert (bank.call()[0], bank.call()) == (StatusCode.ABORTED, "run 2")


def test_an_omitted_response_is_an_error_and_never_an_empty_message(open_bank, client, key):
    bank = open_bank()
    fingerprint = fingerprints("/bank/Charge", ErrorInfo(), key, [], (), ()).basic
    with client.once(
        "grpc", key, scope="ann", fingerprint=fingerprint, on_unknown="retry"
    ) as first:
        assert first.replay is None
        first.complete(semel.Result(body=b"x" * (2**20 + 1)))
    assert (bank.call(), bank.runs) == ((StatusCode.ALREADY_EXISTS, "result-omitted"), 0)


def test_a_response_too_large_to_store_is_sent_whole_and_never_run_again(open_bank):
    bank = open_bank()
    bank.padding = "x" * (1 << 20)
    assert bank.call() == "run 1" + bank.padding
    assert bank.call()[0] is StatusCode.ALREADY_EXISTS
    assert bank.runs == 1


def test_a_handler_can_ask_to_hear_of_the_calls_end(open_bank):
    ended = threading.Event()
    bank = open_bank([("add_callback", ended.set)])
    if bank.is_async:
        bank.steps = [[("add_done_callback", lambda _: ended.set())]]
    assert bank.call() == "run 1"
    assert ended.wait(30)


def test_an_unreachable_service_does_not_run_the_handler(open_bank, make_proxy, grpc_addr):
    proxy = make_proxy(grpc_addr)
    proxy.cut()
    bank = open_bank(address=proxy.address, timeout=0.3)
    assert (bank.call(), bank.runs) == ((StatusCode.UNAVAILABLE, "unavailable"), 0)


def test_the_fingerprint_sees_into_any_and_unknown_fields():
    def fingerprint(message):
        return fingerprints("/bank/Charge", message, "key", [], (), ()).basic

    def packed(name, data):
        return fingerprint(any_pb2.Any(type_url=f"types/{name}", value=data))

    known = ErrorInfo.DESCRIPTOR.full_name
    assert packed(known, entries("a", "b")) == packed(known, entries("b", "a"))
    assert packed(known, entries("a")) != packed(known, entries("b"))
    assert packed("not.Known", b"1") != packed("not.Known", b"2")
    newer = [ErrorInfo.FromString(b"\x78" + amount) for amount in (b"\x01", b"\x02")]
    assert fingerprint(newer[0]) != fingerprint(newer[1])

    nested = Struct()
    nested.update({"a": [1.5, float("nan"), "x", True, None], "b": {}})
    stored = "grpc-v1:3b60394a42e8d01ba64bf470f3f327b8ccbda6840a7acf49028b6900a89ea2cc"
    assert fingerprint(nested) == stored
