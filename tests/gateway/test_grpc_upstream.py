"""A call is sent to a gRPC service again only if the service has said that it did not take it."""

import contextlib
import socket
import struct
import threading
import uuid

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc import StatusCode

from semel import State
from tests.gateway.grpc_harness import bank_files, grpc_gateway, plain_service, through
from tests.gateway.harness import hang_up
from tests.middleware.banks import DIRECT, Bank, service

pytestmark = pytest.mark.extended

HELD = (StatusCode.FAILED_PRECONDITION, "held")
DATA, HEADERS, RST_STREAM, SETTINGS, GOAWAY = 0, 1, 3, 4, 7
INTERNAL_ERROR, CANCEL, ENHANCE_YOUR_CALM, INADEQUATE_SECURITY = 2, 8, 11, 12


def frame(kind, stream=0, payload=b"", flags=0):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def reset(code):
    return lambda stream: frame(RST_STREAM, stream, code.to_bytes(4))


def headers(stream, fields, last=False):
    block = b"".join(b"\0%c%s%c%s" % (len(n), n, len(v), v) for n, v in fields.items())
    return frame(HEADERS, stream, block, flags=4 | last)


def success(message, encoding=b"identity", trailers=()):
    first = {b":status": b"200", b"content-type": b"application/grpc", b"grpc-encoding": encoding}
    return lambda stream: (
        headers(stream, first)
        + frame(DATA, stream, message)
        + headers(stream, {b"grpc-status": b"0", **dict(trailers)}, last=True)
    )


def exhausted(details):
    fields = {b":status": b"200", b"content-type": b"application/grpc", b"grpc-status": b"8"}
    return lambda stream: headers(stream, fields | {b"grpc-message": details}, last=True)


def go_away(last_taken):
    return frame(GOAWAY, 0, struct.pack(">II", last_taken, 0))


class Http2Service:
    """Reads whole requests. It answers each with `answer(stream)`, and then hangs up."""

    def __init__(self, answer):
        self.requests, self._answer = 0, answer
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.port = self.socket.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._serve(self.socket.accept()[0])

    def _serve(self, connection):
        connection.sendall(frame(SETTINGS) + frame(SETTINGS, flags=1))
        with connection.makefile("rb") as incoming:
            incoming.read(24)  # HTTP/2's preface
            while head := incoming.read(9):
                kind, flags, stream = struct.unpack(">BBI", head[3:])
                incoming.read(int.from_bytes(head[:3]))
                if kind == DATA and flags & 1:
                    self.requests += 1
                    if not (answer := self._answer(stream)):
                        break
                    connection.sendall(answer)
                    connection.shutdown(socket.SHUT_WR)
        hang_up(connection)


@pytest.fixture
def before(closing, grpc_addr, client, tmp_path):
    def before(port, **settings):
        path = tmp_path / "bank.pb"
        path.write_bytes(FileDescriptorSet(file=bank_files()).SerializeToString())
        gateway = closing(grpc_gateway(grpc_addr, port, descriptors=path, **settings))
        return through(Bank(str(uuid.uuid4()), client, []), gateway, closing)

    return before


@pytest.mark.parametrize(
    "answer",
    [
        lambda _: b"",
        go_away,
        *map(reset, [INTERNAL_ERROR, CANCEL, ENHANCE_YOUR_CALM, INADEQUATE_SECURITY]),
        exhausted(b"grpc: trying to send message larger than max (9 vs. 4)"),
        exhausted(b"Sending message exceeds the maximum configured message size."),
    ],
    ids=["broken", "taken and abandoned", "internal", "cancel", "calm", "security", "Go", ".NET"],
)
def test_a_call_that_may_have_run_is_sent_once_and_held(before, closing, answer):
    upstream = closing(contextlib.closing(Http2Service(answer)))
    bank = before(upstream.port)
    assert bank.call()[0] is StatusCode.UNAVAILABLE
    assert (bank.call(), upstream.requests) == (HELD, 1)


@pytest.mark.parametrize(
    "answer",
    [
        success(b""),
        success(b"\0\0\0\0\5half"),
        success(b"\1\0\0\0\4junk", b"gzip"),
        success(b"\1\0\0\0\4junk", b"zstd"),
    ],
    ids=["no message", "half a message", "bad gzip", "an unknown compression"],
)
def test_a_success_that_cannot_be_read_is_held(before, closing, answer):
    upstream = closing(contextlib.closing(Http2Service(answer)))
    bank = before(upstream.port)
    assert bank.start().code() is not StatusCode.OK
    assert (bank.call(), upstream.requests) == (HELD, 1)


def test_a_response_that_the_service_finds_too_large_to_send_is_held(before, closing):
    upstream = Bank("", None, [])
    limit = [("grpc.max_send_message_length", 2)]
    bank = before(closing(plain_service(service(upstream.handle), options=limit)))
    bank.call()
    assert (bank.call(), upstream.runs) == (HELD, 1)


def test_a_request_that_the_service_finds_too_large_to_read_leaves_no_doubt(before, closing):
    answer = exhausted(b"grpc: received message larger than max (9 vs. 4)")
    bank = before(closing(contextlib.closing(Http2Service(answer))).port)
    assert bank.start().code() is StatusCode.RESOURCE_EXHAUSTED
    assert bank.state() not in (State.UNKNOWN, State.STARTED)


def test_a_trailer_that_grpc_forbids_does_not_lose_the_answer(before, closing):
    answer = success(b"\0\0\0\0\4\x0a\2ok", trailers={b"name": "Zoë".encode("latin-1")})
    bank = before(closing(contextlib.closing(Http2Service(answer))).port)
    assert bank.call() == bank.call() == "ok"


def test_a_call_that_a_stopping_service_did_not_take_runs_once_it_is_back(before, closing):
    stopped = threading.Event()

    def stop(_stream):
        upstream.close()
        stopped.set()
        return go_away(0)

    upstream = Http2Service(stop)
    bank = before(upstream.port)
    call = bank.start()
    assert stopped.wait(30)
    record = bank.client.lookup(bank.key, operation="grpc", scope="ann", wait=0.3)
    assert record.state is State.STARTED
    closing(plain_service(service(bank.handle), port=upstream.port))
    assert (call.result().value, bank.call(), bank.runs) == ("run 1", "run 1", 1)


def test_a_service_that_never_completes_a_handshake_leaves_no_doubt(before, closing):
    silent = closing(socket.create_server(("127.0.0.1", 0)))
    bank = before(silent.getsockname()[1], upstream_timeout="2s")
    assert bank.call() == (StatusCode.UNAVAILABLE, "upstream-unreachable")
    assert bank.state() not in (State.UNKNOWN, State.STARTED)


def test_tls_on_both_sides(before, closing, certificates):
    ca, server, own = certificates.ca, certificates.server, certificates.client
    pair = server.key.read_bytes(), server.cert.read_bytes()
    upstream = Bank("", None, [])
    credentials = grpc.ssl_server_credentials([pair], ca.read_bytes(), require_client_auth=True)
    port = closing(plain_service(service(upstream.handle), credentials=credentials))
    tls = {
        "upstream": f"grpcs://localhost:{port}",
        "upstream_cert": own.cert,
        "upstream_key": own.key,
    }

    doubtful = before(port, **tls)
    assert doubtful.call() == (StatusCode.UNAVAILABLE, "upstream-unreachable")

    bank = before(port, upstream_ca=ca, listen_cert=server.cert, listen_key=server.key, **tls)
    address = bank.gateway.address.replace("127.0.0.1", "localhost")
    trust = grpc.ssl_channel_credentials(ca.read_bytes())
    bank.channel = closing(grpc.secure_channel(address, trust, DIRECT))
    assert bank.call(key=doubtful.key) == bank.call(key=doubtful.key) == "run 1"
