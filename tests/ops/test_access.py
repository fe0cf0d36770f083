"""Every RPC that the server offers, tried by every kind of caller over TLS."""

from hashlib import sha256

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from pydantic import ValidationError

from semel._transport.endpoint import Endpoint
from semel.v1 import admin_pb2, peer_pb2
from semel.v1 import idempotency_pb2 as pb
from semel_server.config import Config
from tests.ops.helpers import Api, bearer, new_key, refusal, serve

# Each role, and those whose calls it may make.
ROLES = {
    "support": {"support"},
    "read": {"read"},
    "write": {"read", "write"},
    "admin": {"support", "read", "write", "admin"},
}
CALLERS = {role: (role, "payments") for role in ROLES} | {"stranger": ("admin", "other")}
TOKENS = {"nobody": "", "impostor": "a-wrong-token"} | {name: f"{name}-token" for name in CALLERS}
SECRET = b"a stored result"

# For each RPC, the least role that may call it, and a request that then succeeds.
RULES = {
    "semel.v1.IdempotencyService/Claim": (
        "write",
        lambda s: pb.ClaimRequest(**s.finished(), fingerprint="f"),
    ),
    "semel.v1.IdempotencyService/Complete": ("write", lambda s: pb.CompleteRequest(**s.started())),
    "semel.v1.IdempotencyService/Fail": (
        "write",
        lambda s: pb.FailRequest(**s.started(), kind=pb.FAILURE_KIND_RETRYABLE),
    ),
    "semel.v1.IdempotencyService/Renew": ("write", lambda s: pb.RenewRequest(**s.started())),
    "semel.v1.IdempotencyService/Lookup": ("read", lambda s: pb.LookupRequest(**s.finished())),
    "semel.v1.IdempotencyService/Batch": ("read", lambda s: pb.BatchRequest()),
    "semel.v1.AdminService/Namespaces": ("support", lambda s: admin_pb2.NamespacesRequest()),
    "semel.v1.AdminService/List": ("support", lambda s: admin_pb2.ListRequest(**s.finished())),
    "semel.v1.AdminService/History": (
        "support",
        lambda s: admin_pb2.HistoryRequest(**s.finished()),
    ),
    "semel.v1.AdminService/Stats": (
        "support",
        lambda s: admin_pb2.StatsRequest(namespace="payments"),
    ),
    "semel.v1.AdminService/Resolve": (
        "admin",
        lambda s: admin_pb2.ResolveRequest(**s.held(), attempt=1, not_run=True, reason="checked"),
    ),
    "semel.v1.AdminService/Redact": (
        "admin",
        lambda s: admin_pb2.RedactRequest(**s.finished(), reason="asked"),
    ),
    "semel.v1.AdminService/ResolveMany": (
        "admin",
        lambda s: admin_pb2.ResolveManyRequest(
            namespace="payments",
            resolutions=[s.held() | {"attempt": 1, "not_run": True, "reason": "checked"}],
        ),
    ),
    "semel.v1.AdminService/Correct": (
        "admin",
        lambda s: admin_pb2.CorrectRequest(**s.finished(), result={}, reason="wrong"),
    ),
    "semel.v1.AdminService/Erase": (
        "admin",
        lambda s: admin_pb2.EraseRequest(namespace="payments", account="ana", reason="asked"),
    ),
    "semel.v1.IdempotencyService/Stream": (
        "read",
        lambda s: pb.StreamRequest(operations=[{"operation": {"lookup": s.finished()}}]),
    ),
    "semel.v1.PeerService/Forward": ("read", lambda s: peer_pb2.ForwardRequest()),
    "semel.v1.PeerService/Describe": ("public", lambda s: peer_pb2.DescribeRequest()),
    "grpc.health.v1.Health/Check": ("public", lambda s: health_pb2.HealthCheckRequest()),
    "grpc.health.v1.Health/List": ("unserved", lambda s: health_pb2.HealthListRequest()),
    "grpc.health.v1.Health/Watch": ("public", lambda s: health_pb2.HealthCheckRequest()),
    "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": (
        "public",
        lambda s: reflection_pb2.ServerReflectionRequest(list_services=""),
    ),
}
CARRIERS = {
    "semel.v1.IdempotencyService/Batch": (pb.BatchRequest, pb.BatchResponse),
    "semel.v1.PeerService/Forward": (peer_pb2.ForwardRequest, peer_pb2.ForwardResponse),
}


class Scene:
    """Prepares one fresh key in the namespace `payments`."""

    def __init__(self, channel):
        self._api = Api(channel, "payments", bearer(TOKENS["admin"]))
        self._key = new_key()
        self._name = {"namespace": "payments", "key": self._key}

    def started(self):
        return self._name | {"token": self._api.start(key=self._key)}

    def finished(self):
        self._api.finish(self._key, SECRET)
        return self._name

    def held(self):
        self._api.hold(self._key)
        return self._name

    def snapshot(self):
        return self._api.history(key=self._key)


@pytest.fixture(scope="module")
def channel(certificates, tmp_path_factory):
    with (
        serve(
            store=f"sqlite:///{tmp_path_factory.mktemp('access')}/semel.db",
            tls_cert=certificates.server.cert,
            tls_key=certificates.server.key,
            region="us",
            namespaces={"payments": {"home": "us"}, "other": {"home": "us"}},
            callers={
                name: {
                    "role": role,
                    "namespaces": [namespace],
                    "token_sha256": [sha256(t.encode()).hexdigest() for t in (TOKENS[name], name)],
                }
                for name, (role, namespace) in CALLERS.items()
            },
        ) as server,
        Endpoint(server.address, tls_ca=certificates.ca).open() as channel,
    ):
        yield channel


def send(channel, rpc, request, caller):
    """The status and the first reply. On the wire every kind of RPC is a pair of streams."""
    replies = channel.stream_stream(f"/{rpc}")(
        iter([request.SerializeToString()]), metadata=bearer(TOKENS[caller]), timeout=60
    )
    try:
        return "OK", next(replies)
    except grpc.RpcError as error:
        return error.code().name, error.details().encode()
    finally:
        replies.cancel()


def expected(least, request, caller):
    if least == "public":
        return "OK"
    if least == "unserved":
        return "UNIMPLEMENTED"
    if caller not in CALLERS:
        return "UNAUTHENTICATED"
    role, namespace = CALLERS[caller]
    foreign = getattr(request, "namespace", namespace) != namespace
    return "PERMISSION_DENIED" if foreign or least not in ROLES[role] else "OK"


def test_every_rpc_has_a_rule(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(database)
    offered = {
        f"{service}/{method.name}"
        for service in database.get_services()
        for method in pool.FindServiceByName(service).methods
    }
    assert offered == set(RULES)


@pytest.mark.parametrize("caller", TOKENS)
@pytest.mark.parametrize("rpc", RULES)
def test_rpc(channel, rpc, caller):
    least, make_request = RULES[rpc]
    scene = Scene(channel)
    request = make_request(scene)
    before = scene.snapshot()
    status, reply = send(channel, rpc, request, caller)
    assert status == expected(least, request, caller)
    if status != "OK" or caller == "support":
        assert SECRET not in reply
        assert scene.snapshot() == before


@pytest.mark.parametrize("caller", [name for name in CALLERS if name != "support"])
@pytest.mark.parametrize("kind", [field.name for field in pb.Operation.DESCRIPTOR.fields])
@pytest.mark.parametrize("rpc", CARRIERS)
def test_each_operation_is_checked_alone(channel, rpc, kind, caller):
    least, make_request = RULES[f"semel.v1.IdempotencyService/{kind.title()}"]
    request_type, response_type = CARRIERS[rpc]
    scene = Scene(channel)
    request = make_request(scene)
    allowed = {"lookup": {"namespace": CALLERS[caller][1], "key": new_key()}}
    before = scene.snapshot()
    _, data = send(channel, rpc, request_type(operations=[allowed, {kind: request}]), caller)
    first, second = response_type.FromString(data).replies
    assert first.lookup.state == pb.STATE_ABSENT
    if expected(least, request, caller) == "OK":
        assert second.WhichOneof("reply") == kind
    else:
        assert second.error.reason == "PERMISSION_DENIED"
        assert SECRET not in data
        assert scene.snapshot() == before


def test_a_caller_cannot_learn_which_namespaces_others_have(channel):
    stranger = Api(channel, metadata=bearer(TOKENS["stranger"]))
    assert [namespace.name for namespace in stranger.namespaces().namespaces] == ["other"]
    for name in ("payments", "no-such-namespace"):
        assert refusal(stranger.stats, namespace=name).reason == "PERMISSION_DENIED"


def test_a_page_token_does_not_open_another_namespace(channel):
    owner = Api(channel, "payments", bearer(TOKENS["admin"]))
    owner.finish_many([new_key() for _ in range(3)])
    token = owner.list(page_size=1).next_page_token
    stranger = Api(channel, "other", bearer(TOKENS["stranger"]))
    assert refusal(stranger.list, page_token=token).reason == "INVALID_ARGUMENT"


@pytest.mark.parametrize("header", ["bearer read-token", "BEARER  read-token", "Bearer read"])
def test_the_scheme_has_no_case_and_a_caller_may_have_two_tokens(channel, header):
    api = Api(channel, "payments", [("authorization", header)])
    assert api.lookup(key=new_key()).state == pb.STATE_ABSENT


@pytest.mark.parametrize(
    "header",
    ["read-token", "Basic read-token", "Bearer", f"Bearer {sha256(b'read-token').hexdigest()}"],
)
def test_other_credentials_are_refused(channel, header):
    api = Api(channel, "payments", [("authorization", header)])
    assert refusal(api.lookup, key="k").reason == "UNAUTHENTICATED"


STORE = {"store": "sqlite:///shared.db"}
TLS = {"tls_cert": "server.crt", "tls_key": "server.key"}
KNOWN = {"callers": {"a": {"token_sha256": ["0" * 64], "namespaces": ["*"], "role": "write"}}}


# These only validate settings. Nothing listens.
@pytest.mark.parametrize("listen", ["0.0.0.0:50051", ":50051", "[::]:50051", "semel.test:50051"])
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (TLS | KNOWN, "explicit --store"),
        ({"insecure": True}, "explicit --store"),
        (STORE, "needs TLS"),
        (STORE | TLS, r"\[callers\]"),
        (STORE | KNOWN, "needs TLS"),
    ],
)
def test_unsafe_settings_are_refused_beyond_loopback(listen, settings, complaint):
    with pytest.raises(ValidationError, match=complaint):
        Config(listen=listen, **settings)


@pytest.mark.parametrize("settings", [STORE | TLS | KNOWN, STORE | {"insecure": True}])
def test_safe_settings_are_accepted_beyond_loopback(settings):
    assert Config(listen="0.0.0.0:50051", **settings).listen == "0.0.0.0:50051"
