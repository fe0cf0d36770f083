"""Two regions on loopback, which reach each other only through proxies."""

from dataclasses import dataclass

import grpc

from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.support.proxy import Proxy
from tests.support.server import SemelServer


@dataclass
class Region:
    name: str
    server: SemelServer
    # How the other region reaches this one.
    inbound: Proxy
    credentials: grpc.ChannelCredentials | None = None

    def channel(self):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if self.credentials:
            return grpc.secure_channel(self.server.address, self.credentials, options)
        return grpc.insecure_channel(self.server.address, options)

    def call(self, method, request, token=None, timeout=30):
        metadata = [("authorization", f"Bearer {token}")] if token else []
        with self.channel() as channel:
            stub = IdempotencyServiceStub(channel)
            return getattr(stub, method)(request, metadata=metadata, timeout=timeout)

    def claim(self, namespace, key, *, token=None, timeout=30, fingerprint="f", **fields):
        request = pb.ClaimRequest(namespace=namespace, key=key, fingerprint=fingerprint, **fields)
        return self.call("Claim", request, token, timeout)

    def complete(self, namespace, key, grant, body, token=None):
        result = pb.Result(code=201, headers=[{"name": "a", "value": "b"}], body=body)
        request = pb.CompleteRequest(namespace=namespace, key=key, token=grant.token, result=result)
        return self.call("Complete", request, token)

    def run(self, namespace, key, body, token=None):
        grant = self.claim(namespace, key, token=token)
        assert grant.outcome == pb.OUTCOME_ACQUIRED
        self.complete(namespace, key, grant, body, token)


def refusal(call, *args, **options):
    """The status and reason with which a call fails, or None if it succeeds."""
    try:
        call(*args, **options)
    except grpc.RpcError as error:
        return error.code(), error.details().partition(":")[0]
    return None
