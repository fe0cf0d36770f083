"""The gRPC calls that nothing protects arrive, and end, as they would without the gateway."""

import queue
import threading

import grpc
import pytest
from grpc import StatusCode
from grpc.aio._call import StreamStreamCall
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.gateway.grpc_harness import bank_files, grpc_gateway, plain_service
from tests.middleware.banks import DIRECT, service
from tests.support.waiting import eventually

pytestmark = pytest.mark.extended


def bank_with(**methods):
    return [grpc.method_handlers_generic_handler("bank", methods)]


@pytest.fixture
def open_stream(open_bank):
    def open_stream(behavior):
        handlers = bank_with(Talk=grpc.stream_stream_rpc_method_handler(behavior))
        bank = open_bank(files=bank_files(streams=["Talk"]), handlers=lambda _: handlers)
        return bank.channel.stream_stream("/bank/Talk")

    return open_stream


def test_each_message_passes_at_once_with_the_metadata_and_the_status(open_stream, caplog):
    def talk(requests, context):
        context.send_initial_metadata([("first", "1")])
        yield from (request.upper() for request in requests)
        context.set_trailing_metadata([("last-bin", b"\xff")])
        context.abort(StatusCode.OUT_OF_RANGE, f"{context.time_remaining() < 40}")

    stub = open_stream(talk)
    for _ in range(2):
        requests = queue.Queue()
        call = stub(iter(requests.get, None), 30, [("idempotency-key", "k")])
        assert call.initial_metadata() == (("first", "1"),)
        for word in (b"a", b"", b"b"):
            requests.put(word)
            assert next(call) == word.upper()
        requests.put(None)
        assert (call.code(), call.details()) == (StatusCode.OUT_OF_RANGE, "True")
        assert call.trailing_metadata() == (("last-bin", b"\xff"),)
    assert caplog.messages.count("streaming_method_unprotected") == 1


def test_a_refusal_keeps_its_status_while_the_caller_is_still_sending(open_stream):
    stub = open_stream(lambda _, context: context.abort(StatusCode.PERMISSION_DENIED, "no"))
    codes = {stub(iter([b"x" * 10_000] * 50), 30).code() for _ in range(30)}
    assert codes == {StatusCode.PERMISSION_DENIED}


def test_a_cancelled_upload_never_passes_for_whole(open_stream, monkeypatch):
    # To a Python service, too, a cancellation may look like an end. So this watches the gateway.
    finished, ended, done_writing = [], [], StreamStreamCall.done_writing
    monkeypatch.setattr(
        StreamStreamCall, "done_writing", lambda call: finished.append(1) or done_writing(call)
    )

    def talk(requests, context):
        context.add_callback(lambda: ended.append(1))
        yield from requests

    stub = open_stream(talk)
    assert (list(stub(iter([b"whole"]), 30)), len(finished)) == ([b"whole"], 1)
    for _ in range(200):
        requests = queue.Queue()
        requests.put(b"half")
        call = stub(iter(requests.get, None), 30)
        assert next(call) == b"half"
        call.cancel()
        requests.put(None)
    eventually(lambda: len(ended) == 201)
    assert len(finished) == 1


def test_a_call_with_no_key_is_cancelled_with_its_caller(open_bank):
    began, ended = threading.Event(), threading.Event()

    def handle(_request, context):
        context.add_callback(ended.set)
        began.set()
        ended.wait(60)

    call = open_bank(handlers=lambda _: service(handle)).start(key=None, timeout=60)
    assert began.wait(30)
    call.cancel()
    assert ended.wait(30)


def test_health_and_reflection_are_the_services_own(closing, grpc_addr):
    sick = health_pb2.HealthCheckResponse(status="NOT_SERVING").SerializeToString()
    check = {"Check": grpc.unary_unary_rpc_method_handler(lambda *_: sick)}
    handlers = [grpc.method_handlers_generic_handler("grpc.health.v1.Health", check)]
    port = closing(plain_service(handlers, bank_files()))
    gateway = closing(grpc_gateway(grpc_addr, port, required=True))
    channel = closing(grpc.insecure_channel(gateway.address, DIRECT))

    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    assert health.SerializeToString() == sick
    question = reflection_pb2.ServerReflectionRequest(list_services="*")
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    [answer] = stub.ServerReflectionInfo(iter([question]), 30)
    assert [it.name for it in answer.list_services_response.service] == ["bank"]
