"""gRPC answers that must not be replayed as they stand, and whose calls they are."""

import uuid

import grpc
import pytest
import sqlalchemy as sa
from google.protobuf import any_pb2
from google.protobuf.wrappers_pb2 import StringValue
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode
from sqlalchemy.orm import Session

import semel
from semel import State
from semel._middleware.options import MiddlewareTimings
from semel.interceptor import IdempotencyInterceptor
from tests.gateway.grpc_harness import serve_gateway
from tests.middleware.banks import DIRECT, Bank, serve, serve_aio
from tests.support.waiting import eventually

HELD = (StatusCode.FAILED_PRECONDITION, "held")
MISMATCH = (StatusCode.INVALID_ARGUMENT, "mismatch")


def refused(*trailer):
    return [("set_trailing_metadata", [trailer]), ("abort", StatusCode.FAILED_PRECONDITION, "no")]


def test_try_again_is_never_the_final_answer(open_bank):
    detail = any_pb2.Any()
    detail.Pack(RetryInfo())
    steps = [
        [("abort", StatusCode.ABORTED, "conflict")],
        refused("grpc-retry-pushback-ms", "100"),
        refused("grpc-status-details-bin", Status(details=[detail]).SerializeToString()),
        refused("idempotency-problem", "held"),
    ]
    bank = open_bank(*steps, refused("grpc-retry-pushback-ms", "-1"))
    for _ in steps:
        bank.call()
        assert bank.state() is State.UNKNOWN
    assert (bank.call(), bank.call()[1], bank.runs) == ((HELD[0], "no"), "no", len(steps) + 1)


def test_a_handler_that_may_have_acted_never_counts_as_nothing_happened(open_bank):
    def charge():
        refusal = ("abort", StatusCode.RESOURCE_EXHAUSTED, "the provider's limit")
        if bank.is_proxied:  # The gateway cannot see into its service, which says so in a trailer.
            return [("set_trailing_metadata", [("semel-outcome", "unknown")]), refusal]
        semel.current().downstream_key("charge")
        return [refusal]

    bank = open_bank(charge, on_unknown="hold")
    assert (bank.call()[0], bank.call()) == (StatusCode.RESOURCE_EXHAUSTED, HELD)


def test_two_services_never_replay_each_others_answers(open_bank):
    shop, bank = open_bank(operation="shop"), open_bank(operation="bank")
    for service in [shop, bank] * 2:
        service.call()
    assert (shop.runs, bank.runs) == (1, 1)


def test_metadata_can_be_compared(open_bank):
    bank = open_bank(compare_headers=["X-Tenant"])
    assert bank.call(extra=[("x-tenant", "a")]) == "run 1"
    assert bank.call(extra=[("x-tenant", "a"), ("x-request-id", "2")]) == "run 1"
    assert bank.call(extra=[("x-tenant", "b")]) == bank.call() == MISMATCH


def test_a_replay_leaves_out_what_described_the_first_exchange(open_bank):
    bank = open_bank([("set_trailing_metadata", [("x-request-id", "1"), ("charge", "ch_1")])])
    assert dict(bank.start().trailing_metadata()) == {"x-request-id": "1", "charge": "ch_1"}
    assert bank.start().trailing_metadata() == (("charge", "ch_1"), ("idempotent-replayed", "true"))


def test_a_public_method_has_no_account_and_takes_only_random_uuids(open_bank):
    bank = open_bank(public=lambda method: method == "/bank/Charge")
    assert bank.call(user=None) == bank.call(user="ann") == "run 1"
    assert bank.call(key="k1") == (StatusCode.INVALID_ARGUMENT, "key-malformed")
    assert bank.call(user=None, method="Refund")[0] is StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("open_bank", ["sync", "aio", "aio with a plain handler"], indirect=True)
def test_a_handler_can_call_current_for_a_call_with_no_key(open_bank):
    keys = set()
    bank = open_bank(*[lambda: keys.add(semel.current().downstream_key("charge"))] * 2)
    assert ([bank.call(key=None) for _ in range(2)], len(keys)) == (["run 1", "run 2"], 2)


def test_adopt(open_bank, key):
    old = {key: StringValue(value="old")}
    bank = open_bank(adopt=lambda *_: old.pop(semel.current().key, semel.NOTHING_HAPPENED))
    assert [bank.call(), bank.call(), bank.call(key=key + "2")] == ["old", "old", "run 1"]


def test_observing_always_runs_the_handler_and_counts(open_bank, key):
    bank = open_bank(enforce=False, operation=key)
    bank.call()
    eventually(lambda: bank.client.lookup(key, operation=key, scope="ann").result)
    assert [bank.call(), bank.call(user=None), bank.call(key="")] == ["run 2", "run 3", "run 4"]
    eventually(lambda: semel.observed()[key] == {"first": 1, "replay": 1, "invalid": 2})


def test_a_finished_reply_does_not_wait_out_an_outage(open_bank, make_proxy, grpc_addr):
    proxy = make_proxy(grpc_addr)
    bank = open_bank(proxy.cut, address=proxy.address, timings=MiddlewareTimings(recording=0.1))
    assert (bank.call(), bank.state()) == ("run 1", State.STARTED)
    proxy.heal()
    eventually(lambda: bank.state() is State.COMPLETED)


@pytest.fixture(params=[serve, serve_aio, serve_gateway])
def with_handler(request, closing, grpc_addr, client, key):
    def with_handler(handle):
        bank = Bank(key, client, [])
        bank.is_proxied = request.param is serve_gateway
        port = closing(request.param(handle, grpc_addr, {"on_unknown": "hold"}))
        bank.channel = closing(grpc.insecure_channel(f"127.0.0.1:{port}", DIRECT))
        return bank

    return with_handler


def test_an_old_replicas_generated_stub_does_not_use_up_the_key(with_handler):
    def stub(_request, context):
        context.set_code(StatusCode.UNIMPLEMENTED)
        context.set_details("Method not implemented!")
        raise NotImplementedError("Method not implemented!")

    assert with_handler(stub).call()[0] is StatusCode.UNIMPLEMENTED
    new = with_handler(lambda *_: StringValue(value="paid"))
    assert new.call(ErrorInfo(reason="corrected")) == "paid"


def test_a_handler_that_returns_a_generator_has_not_finished(with_handler):
    bank = with_handler(lambda *_: (each for each in [StringValue()]))
    # With no interceptor, gRPC itself fails to serialize it.
    code = StatusCode.INTERNAL if bank.is_proxied else StatusCode.UNKNOWN
    assert (bank.call()[0], bank.call()) == (code, HELD)


@pytest.mark.parametrize("with_handler", [serve, serve_aio], indirect=True)
@pytest.mark.parametrize(("end", "expected"), [("commit", "COMPLETED"), ("rollback", "UNKNOWN")])
def test_a_commit_outside_the_interceptor_decides(with_handler, tmp_path, end, expected):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/bank.db")
    with engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE ledger (cents int)")
    with Session(engine) as db:

        def handle(*_):
            db.execute(sa.text("INSERT INTO ledger VALUES (1)"))
            return StringValue(value="paid")

        bank = with_handler(handle)
        assert (bank.call(), bank.state()) == ("paid", State.STARTED)
        assert bank.call() == (StatusCode.ABORTED, "in-progress")
        getattr(db, end)()
    eventually(lambda: bank.state() is State[expected])


def test_a_key_on_a_streaming_method_is_reported(client, caplog):
    class Details(grpc.HandlerCallDetails):
        method, invocation_metadata = "/bank/Upload", [("idempotency-key", str(uuid.uuid4()))]

    interceptor = IdempotencyInterceptor(
        client=client, operation="bank", caller=print, on_unknown="hold"
    )
    handler = grpc.stream_unary_rpc_method_handler(print)
    for _ in range(2):
        assert interceptor.intercept_service(lambda _: handler, Details()) is handler
    assert caplog.text.count("/bank/Upload streams") == 1
