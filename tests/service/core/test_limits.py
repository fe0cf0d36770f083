"""Every limit: at it and just past it, in a call of its own, in a Batch and on a stream."""

import grpc
import pytest
from google.protobuf.duration_pb2 import Duration

from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.service.core.harness import (
    DAY,
    FINAL,
    KIB,
    MIB,
    RETRYABLE,
    Operations,
    Refused,
    batch,
    refused,
    send,
)

pytestmark = pytest.mark.fast

KINDS = ["claim", "complete", "fail", "renew", "lookup"]
HEADER = {"name": "é", "value": "ab"}  # 4 bytes


@pytest.fixture(scope="module")
def backend():
    """Limits are checked before any store is asked."""
    return "sqlite"


def nested(levels):
    return "[" * levels + "]" * levels


def json_of(size):
    return f'"{"é" * 8}{"x" * (size - 18)}"'


def ignoring(*pointers):
    return {"json_payload": "{}", "ignore_fields": pointers}


def final(**result):
    return {"kind": FINAL, "result": result}


# The operation, its fields at the limit, the same past it, and what the message must name.
LIMITS = [
    *[(k, {"key": "😀" * 255}, {"key": "k" * 256}, ["key", "255"]) for k in KINDS],
    *[(k, {"key": "k"}, {"key": ""}, ["key", "1 to"]) for k in KINDS],
    *[(k, {"scope": "😀" * 512}, {"scope": "s" * 513}, ["scope", "512"]) for k in KINDS],
    *[
        ("claim", {field: f"a{near}b"}, {field: f"a{control}b"}, [field, "control"])
        for field in ("key", "scope", "fingerprint")
        for near, control in [(" ", "\0"), ("\u200d", "\n"), ("~", "\x7f"), ("\xa0", "\x9f")]
    ],
    ("claim", {"fingerprint": "f" * 255}, {"fingerprint": "f" * 256}, ["fingerprint", "255"]),
    ("claim", {"fingerprint": "f"}, {"fingerprint": ""}, ["fingerprint", "1 to"]),
    ("claim", {}, {"fingerprint": None}, ["fingerprint", "json_payload", "required"]),
    ("claim", {"attempt_id": "a" * 16}, {"attempt_id": "a" * 15}, ["attempt_id", "16"]),
    ("claim", {"attempt_id": "a" * 128}, {"attempt_id": "a" * 129}, ["attempt_id", "128"]),
    ("claim", {"on_unknown": 3}, {"on_unknown": 4}, ["on_unknown", "ON_UNKNOWN_HOLD"]),
    *[
        ("claim", {"json_payload": good}, {"json_payload": bad}, ["json_payload", named])
        for good, bad, named in [
            (json_of(MIB), json_of(MIB + 1), "1 MiB"),
            (nested(100), nested(101), "100"),
            (nested(1), nested(500_000), "100"),
            ("1e9999", "1e10000", "9999"),
            ("1", "1e999999999", "9999"),
            ("9" * 1000, "9" * 1001, "000"),
            ('"\\u0000"', '"\0"', "JSON"),
            ("null", "", "JSON"),
            ("0", "NaN", "NaN"),
            ('{"a":1,"b":1}', '{"a":1,"a":1}', "member"),
        ]
    ],
    ("claim", ignoring(*["/a"] * 100), ignoring(*["/a"] * 101), ["ignore_fields", "100"]),
    ("claim", ignoring("/" + "a" * 1023), ignoring("/" + "a" * 1024), ["ignore_fields", "024"]),
    ("claim", ignoring("/a"), ignoring("a"), ["ignore_fields", "Pointer"]),
    ("claim", {}, {"ignore_fields": ["/a"]}, ["ignore_fields", "json_payload"]),
    *[
        (kind, {"lease": good}, {"lease": bad}, ["lease", "100 ms", "24 h"])
        for kind in ("claim", "renew")
        for good, bad in [
            (0.1, Duration(nanos=99_999_999)),
            (DAY, Duration(seconds=DAY, nanos=1)),
            (None, 0),
            (1, -1),
            (1, Duration(seconds=2**63 - 1)),
        ]
    ],
    *[(k, {"wait": 0}, {"wait": Duration(nanos=-1)}, ["wait", "60 s"]) for k in KINDS[::4]],
    *[(k, {}, {"token": ""}, ["token", "1 to"]) for k in KINDS[1:4]],
    *[(k, {}, {"token": "t" * 129}, ["token", "128"]) for k in KINDS[1:4]],
    ("complete", {"body": bytes(MIB)}, {"body": bytes(MIB + 1)}, ["result", "1 MiB", "omitted"]),
    (
        "complete",
        {"result": {"headers": [HEADER], "body": bytes(MIB - 4)}},
        {"result": {"headers": [HEADER], "body": bytes(MIB - 3)}},
        ["result", "1 MiB"],
    ),
    (
        "complete",
        {"result": {"headers": [HEADER] * 1000}},
        {"result": {"headers": [HEADER] * 1001}},
        ["result.headers", "1000"],
    ),
    ("fail", final(body=bytes(MIB)), final(body=bytes(MIB + 1)), ["result", "1 MiB"]),
    ("fail", {"result": {}}, {"result": {"body": b"x"}}, ["result", "FINAL"]),
    ("fail", {"kind": 1}, {"kind": 0}, ["kind", "FAILURE_KIND_RETRYABLE"]),
    ("fail", {"kind": 3}, {"kind": 4}, ["kind", "FAILURE_KIND_UNKNOWN"]),
    ("fail", {"message": "\0é" * 512}, {"message": "m" * 1025}, ["message", "1024"]),
    *[
        ("renew", {"checkpoint": good}, {"checkpoint": bad}, named)
        for good, bad, named in [
            ({"data": bytes(64 * KIB)}, {"data": bytes(64 * KIB + 1)}, ["checkpoint", "64 KiB"]),
            ({"sequence": 2**63 - 1}, {"sequence": -1}, ["checkpoint.sequence", "0"]),
        ]
    ],
]
NAMES = [f"{number}-{kind}-{named[0]}" for number, (kind, _, _, named) in enumerate(LIMITS)]


def prepare(new_key, kind, fields):
    """A key in a state to take the operation, and what makes that operation."""
    unique = new_key().triple["key"]
    key = new_key(scope=fields.get("scope", unique), key=fields.get("key", unique))
    needs = {} if kind in ("claim", "lookup") else {"token": key.acquire()}
    if kind == "fail":
        needs["kind"] = RETRYABLE
    return key, lambda changes: getattr(key.op, kind)(**(needs | changes))


def send_among_others(stub, operation):
    replies = batch(stub, Operations().claim(), operation, Operations().claim())
    assert replies[0].claim.outcome == replies[2].claim.outcome == pb.OUTCOME_ACQUIRED
    if replies[1].HasField("error"):
        raise Refused.of_reply(replies[1])
    return getattr(replies[1], operation.WhichOneof("operation"))


def send_unary(stub, operation):
    return send(IdempotencyServiceStub(stub.channel), operation)


@pytest.mark.parametrize(("kind", "at", "past", "named"), LIMITS, ids=NAMES)
def test_limit(grpc_server, grpc_stub, new_key, kind, at, past, named):
    for deliver in (send, send_unary, send_among_others):
        key, make = prepare(new_key, kind, at)
        row = grpc_server.row(key)
        with refused("INVALID_ARGUMENT") as caught:
            deliver(grpc_stub, make(past))
        assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT
        assert all(word in caught.value.message for word in named), caught.value
        assert len(caught.value.message) < 200
        assert grpc_server.row(key) == row

        deliver(grpc_stub, make(at))
        assert (grpc_server.row(key) == row) == (kind == "lookup")


@pytest.mark.parametrize("kind", ["claim", "lookup"])
def test_wait_is_a_minute_at_most_and_refused_in_a_batch(key, grpc_stub, kind):
    make = getattr(key.op, kind)
    with refused("INVALID_ARGUMENT") as caught:
        send(grpc_stub, make(wait=Duration(seconds=60, nanos=1)))
    assert "wait must be 0 to 60 s" in caught.value.message
    with refused("INVALID_ARGUMENT") as caught:
        send_among_others(grpc_stub, make(wait=0.001))
    assert "wait must be unset inside a Batch" in caught.value.message
    assert key.lookup().state == pb.STATE_ABSENT
    send(grpc_stub, make(wait=60))


def test_an_oversized_complete_keeps_the_lease_for_an_omitted_one(key):
    token = key.acquire()
    with refused("INVALID_ARGUMENT"):
        key.complete(token, bytes(10 * MIB))
    assert key.claim().outcome == pb.OUTCOME_IN_PROGRESS
    key.complete(token, result={"code": 200, "omitted": True})
    assert key.claim().result == pb.Result(code=200, omitted=True)


def test_the_largest_result_replays(key):
    body = bytes(range(256)) * (4 * KIB)
    key.finish(body)
    assert key.replay() == key.lookup().result.body == body


def test_a_batch_takes_a_thousand_operations(grpc_stub):
    claims = [Operations().claim() for _ in range(1001)]
    with refused("INVALID_ARGUMENT") as caught:
        batch(grpc_stub, *claims)
    assert "operations must be at most 1000" in caught.value.message
    replies = batch(grpc_stub, *claims[:1000])
    assert [reply.claim.outcome for reply in replies] == [pb.OUTCOME_ACQUIRED] * 1000


def test_a_batch_takes_four_mebibytes(grpc_stub, new_key):
    owners = [(key, key.acquire()) for key in [new_key() for _ in range(4)]]

    def completes(last):
        sizes = [MIB, MIB, MIB, last]
        return [k.op.complete(t, bytes(size)) for (k, t), size in zip(owners, sizes, strict=True)]

    excess = pb.BatchRequest(operations=completes(MIB)).ByteSize() - 4 * MIB
    with refused("INVALID_ARGUMENT") as caught:
        batch(grpc_stub, *completes(MIB - excess + 1))
    assert "operations must take at most 4 MiB" in caught.value.message
    assert owners[0][0].lookup().state == pb.STATE_STARTED
    assert all(reply.HasField("complete") for reply in batch(grpc_stub, *completes(MIB - excess)))
