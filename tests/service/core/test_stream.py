"""What only a stream does: many operations at once, its bounds, and how it ends."""

import itertools
import queue
import time

import grpc
import pytest

from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from semel_server.config.model import CallerConfig
from semel_server.service.access import token_digest
from semel_server.service.stream import MOST_OPERATIONS
from tests.service.core.harness import (
    DEADLINE,
    HOUR,
    KIB,
    MIB,
    RETRYABLE,
    Key,
    Operations,
    Refused,
)
from tests.service.core.test_batch import summary
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def backend():
    """With Redis, a Claim takes longer than an owner's call to reach the store."""
    return "postgres+redis"


class OpenStream:
    """Sends when asked, and reads only when asked."""

    def __init__(self, address, token=None):
        # Without probing, gRPC takes in only a small window of what has not been read.
        options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
        self._channel = grpc.insecure_channel(address, options)
        self._requests, self._ids = queue.SimpleQueue(), itertools.count()
        self.replies = {}
        method = self._channel.stream_stream("/semel.v1.IdempotencyService/Stream")
        metadata = [("authorization", f"Bearer {token}")] if token else []
        self.call = method(iter(self._requests.get, None), DEADLINE * 2, metadata)

    def __enter__(self):
        self.call.initial_metadata()
        return self

    def __exit__(self, *exception):
        self.send_bytes(None)
        self._channel.close()

    def send(self, *operations, **fields):
        entries = [
            pb.StreamOperation(id=next(self._ids), operation=o, **fields) for o in operations
        ]
        self.send_bytes(pb.StreamRequest(operations=entries).SerializeToString())
        return [entry.id for entry in entries]

    def send_bytes(self, data):
        """None closes the sending side."""
        self._requests.put(data)

    def read(self):
        response = pb.StreamResponse.FromString(next(self.call))
        for entry in response.replies:
            assert entry.id not in self.replies
            self.replies[entry.id] = entry.reply

    def summaries(self, ids):
        for number in ids:
            while number not in self.replies:
                self.read()
        return [summary(self.replies[number]) for number in ids]

    def ending(self):
        """Reads to the end. Returns None for OK, or else the refusal."""
        try:
            while True:
                self.read()
        except StopIteration:
            return None
        except grpc.RpcError as error:
            return Refused.of_rpc(error)


@pytest.fixture
def open_stream(closing, grpc_server):
    return lambda server=grpc_server, token=None: closing(OpenStream(server.address, token))


@pytest.fixture
def stream(open_stream):
    return open_stream()


def test_a_wait_delays_no_other_operation(stream, key):
    token = key.acquire(lease=HOUR)
    waiter, other = stream.send(key.op.claim(wait=60), Operations().claim())
    assert stream.summaries([other, *stream.send(key.op.lookup())]) == ["ACQUIRED", "STARTED"]
    assert waiter not in stream.replies
    assert stream.summaries([*stream.send(key.op.complete(token)), waiter]) == [
        "complete",
        "REPLAY",
    ]


def test_a_replay_does_not_wait_for_a_commit_in_the_same_request(stream, key, grpc_server):
    key.finish()
    counts = grpc_server.server.recorder.namespaces["default"]
    before = counts.redis_hits
    eventually(lambda: key.replay() and counts.redis_hits > before)
    with grpc_server.writes_paused():
        new, replay = stream.send(Operations().claim(), key.op.claim())
        assert stream.summaries([replay]) == ["REPLAY"]
    assert stream.summaries([new]) == ["ACQUIRED"]


def test_operations_on_one_key_apply_in_order_across_requests(stream, new_key):
    large = "[" + "1.5," * (50 * KIB) + "1]"  # It is fingerprinted on another thread.
    for payload in [{"json_payload": large}, *[{}] * 20]:
        key = new_key()
        token, op = key.acquire(**payload), key.op
        steps = [op.claim(**payload), op.fail(token, RETRYABLE), op.lookup(), op.claim(**payload)]
        ids = [stream.send(step)[0] for step in [*steps, op.complete(token)]]
        assert stream.summaries(ids) == ["IN_PROGRESS", "fail", "FAILED", "ACQUIRED", "LEASE_LOST"]


def test_a_claim_whose_time_ran_out_in_the_queue_takes_nothing(stream, key, grpc_server):
    token = (owner := Key(key.stub)).acquire()
    with grpc_server.writes_paused():
        others = grpc_server.occupy_every_group()
        ids = stream.send(key.op.claim(), owner.op.complete(token), timeout_ms=1)
        eventually(lambda: grpc_server.in_flight() == len(others) + 2)
        time.sleep(0.002)  # Its millisecond has now passed.
    assert stream.summaries(ids) == ["OVERLOADED", "complete"]
    assert key.claim().attempt == 1


def test_an_empty_request_gets_an_empty_response(stream):
    stream.send()
    assert next(stream.call) == b""


def test_a_stream_that_stops_sending_still_gets_every_answer(stream, key, grpc_server):
    token = key.acquire(lease=HOUR)
    ids = stream.send(key.op.claim(wait=60))
    stream.send_bytes(None)
    eventually(grpc_server.parked)
    key.complete(token)
    assert stream.ending() is None
    assert stream.summaries(ids) == ["REPLAY"]


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"\x0a\xff", "not a valid StreamRequest"),
        (b"\x0a\x00" * 1001, "at most 1000"),
        (bytes(4 * MIB + 1), "at most 4 MiB"),
    ],
    ids=["malformed", "too many", "too large"],
)
def test_a_bad_request_ends_its_stream_after_the_answers(open_stream, key, data, named):
    stream, bystander = open_stream(), open_stream()
    ids = stream.send(key.op.claim())
    stream.send_bytes(data)
    refusal = stream.ending()
    assert (refusal.reason, named in refusal.message) == ("INVALID_ARGUMENT", True)
    assert stream.summaries(ids) == ["ACQUIRED"]
    assert bystander.summaries(bystander.send(key.op.lookup())) == ["STARTED"]


def test_a_flood_queues_at_its_sender(stream, grpc_server, open_stream):
    with grpc_server.writes_paused():
        ids = [
            n for _ in range(40) for n in stream.send(*(Operations().claim() for _ in range(250)))
        ]
        eventually(lambda: grpc_server.in_flight() >= MOST_OPERATIONS)
        other = open_stream()
        assert other.summaries(other.send(pb.Operation())) == ["INVALID_ARGUMENT"]
        assert grpc_server.in_flight() == MOST_OPERATIONS
    assert set(stream.summaries(ids)) == {"ACQUIRED"}


def test_a_flood_on_many_streams_waits_for_room(open_stream, grpc_server, monkeypatch):
    monkeypatch.setattr("semel_server.service.admission.LONGEST_QUEUEING", DEADLINE)
    streams, other = [open_stream() for _ in range(10)], open_stream()
    with grpc_server.writes_paused():
        sent = [stream.send(*(Operations().claim() for _ in range(1000))) for stream in streams]
        eventually(lambda: grpc_server.in_flight() == 8000)
        ids = other.send(Operations("other").claim())
        eventually(lambda: grpc_server.in_flight() == 8001)
    for stream, numbers in [*zip(streams, sent, strict=True), (other, ids)]:
        assert set(stream.summaries(numbers)) == {"ACQUIRED"}


def test_a_stream_that_does_not_read_is_not_read(stream, grpc_server, key):
    key.finish(bytes(KIB))
    counts = grpc_server.server.recorder.namespaces["default"].decisions
    before = counts["HIT"]
    ids = [number for _ in range(100) for number in stream.send(*[key.op.claim()] * 100)]
    eventually(lambda: counts["HIT"] >= before + MOST_OPERATIONS)
    for _ in range(20):
        Key(key.stub).finish()
    assert counts["HIT"] < before + 5 * MOST_OPERATIONS
    assert set(stream.summaries(ids)) == {"REPLAY"}


def test_large_results_are_split_over_responses(stream, new_key):
    keys = [new_key() for _ in range(12)]
    for number, key in enumerate(keys):
        key.finish(bytes([number]) * MIB)
    ids = stream.send(*(key.op.claim() for key in keys))
    assert set(stream.summaries(ids)) == {"REPLAY"}
    assert [stream.replies[number].claim.result.body[-1] for number in ids] == list(range(12))


def allow(server, *tokens):
    caller = CallerConfig(
        token_sha256=[token_digest(token) for token in tokens], namespaces=["*"], role="write"
    )
    server.run(lambda: server.server.streams._methods.access.replace({"shop": caller}))


@pytest.mark.parametrize("cause", ["drain", "age", "revoked token"])
def test_an_ending_stream_answers_what_it_has_taken(start, database, open_stream, cause):
    server = start(database)
    allow(server, "old", "new")
    idle, stream, key = open_stream(server, "old"), open_stream(server, "old"), Operations()
    assert stream.summaries(stream.send(key.claim(lease=HOUR))) == ["ACQUIRED"]
    ids = stream.send(key.claim(wait=60))
    eventually(server.parked)
    streams = server.server.streams
    with server.writes_paused():
        ids += stream.send(Operations().claim())
        eventually(server.in_flight)
        if cause == "drain":
            server.run(streams.drain)
        elif cause == "age":
            server.run(lambda: [setattr(opened, "ends_at", 0) for opened in streams._open])
        else:
            allow(server, "new")
        assert idle.ending() is None
        assert stream.summaries(ids[:1]) == ["IN_PROGRESS"]
        (late,) = stream.send(Operations().claim())
    assert stream.ending() is None
    assert stream.summaries(ids) == ["IN_PROGRESS", "ACQUIRED"]
    assert late not in stream.replies
    if cause == "revoked token":
        assert open_stream(server, "old").ending().reason == "UNAUTHENTICATED"


def test_a_cancelled_stream_leaves_nothing_behind(start, database, open_stream):
    server = start(database)
    stream, key = open_stream(server), Key(IdempotencyServiceStub(server.channel))
    token = key.acquire(lease=HOUR)
    stream.send(*[key.op.claim(wait=60)] * 100)
    eventually(lambda: server.parked() == 100)
    stream.call.cancel()
    eventually(lambda: not (server.parked() or len(server.server.streams)))
    key.fail(token, RETRYABLE)
    assert key.claim().attempt == 2
