"""What the operations tests share."""

import uuid

import grpc
from google.protobuf.duration_pb2 import Duration
from prometheus_client.parser import text_string_to_metric_families

from semel._transport.endpoint import error_from_rpc
from semel.v1 import admin_pb2, admin_pb2_grpc, idempotency_pb2_grpc
from semel.v1 import idempotency_pb2 as pb
from semel_server.app.background import BackgroundServer
from semel_server.config import Config
from tests.support.patient import patient_timings
from tests.support.server import http_get
from tests.support.waiting import eventually

SHORT_LEASE = Duration(nanos=100_000_000)


def new_key():
    return uuid.uuid4().hex


def serve(stores=None, **settings):
    config = Config(listen="127.0.0.1:0", ops_listen="127.0.0.1:0", **settings)
    return BackgroundServer(config, stores, patient_timings())


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


def refusal(call, *args, **fields):
    """The error with which a call is refused."""
    try:
        answer = call(*args, **fields)
    except grpc.RpcError as error:
        return error_from_rpc(error)
    raise AssertionError(f"not refused: {answer}")


def metric(ops_address, name, **labels):
    """The sum of the samples that have these labels, or None if there are none."""
    status, page = http_get(ops_address, "/metrics")
    assert status == 200
    values = [
        sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


class Api:
    """Both services on one channel. Each method takes its request's fields."""

    def __init__(self, channel, namespace="", metadata=()):
        self.channel = channel
        self.namespace = namespace
        self.metadata = list(metadata)
        self._stubs = (
            (pb, idempotency_pb2_grpc.IdempotencyServiceStub(channel)),
            (admin_pb2, admin_pb2_grpc.AdminServiceStub(channel)),
        )

    def __getattr__(self, name):
        method = name.title().replace("_", "")
        module, stub = next(pair for pair in self._stubs if hasattr(pair[1], method))
        request_type = getattr(module, f"{method}Request")

        def call(**fields):
            if "namespace" in request_type.DESCRIPTOR.fields_by_name:
                fields.setdefault("namespace", self.namespace)
            send = getattr(stub, method)
            return send(request_type(**fields), metadata=self.metadata, timeout=60)

        return call

    def start(self, **fields):
        grant = self.claim(**{"fingerprint": "f", **fields})
        assert grant.outcome == pb.OUTCOME_ACQUIRED
        return grant.token

    def finish(self, key, body=b"done", scope=""):
        token = self.start(key=key, scope=scope)
        self.complete(key=key, scope=scope, token=token, result=pb.Result(code=201, body=body))
        return token

    def doubt(self, key, scope="", message="", **fields):
        """Make an attempt that fails as unknown."""
        token = self.start(key=key, scope=scope, **fields)
        self.fail(key=key, scope=scope, token=token, kind="FAILURE_KIND_UNKNOWN", message=message)
        return token

    def hold(self, key, **fields):
        return self.doubt(key, on_unknown=pb.ON_UNKNOWN_HOLD, **fields)

    def run_twice(self, key, body=b"second"):
        """A lease lapses, another attempt finishes, and the first owner then sends its result."""
        late = self.start(key=key, lease=SHORT_LEASE)
        token = eventually(lambda: self.claim(key=key, fingerprint="f").token)
        self.complete(key=key, token=token, result=pb.Result(body=body))
        assert refusal(self.complete, key=key, token=late).reason == "LEASE_LOST"

    def finish_many(self, keys, scope=""):
        names = [{"namespace": self.namespace, "scope": scope, "key": key} for key in keys]
        for at in range(0, len(names), 1000):
            part = names[at : at + 1000]
            grants = self.batch(operations=[{"claim": {**n, "fingerprint": "f"}} for n in part])
            pairs = zip(part, grants.replies, strict=True)
            done = self.batch(
                operations=[{"complete": {**n, "token": r.claim.token}} for n, r in pairs]
            )
            assert all(reply.HasField("complete") for reply in done.replies)
