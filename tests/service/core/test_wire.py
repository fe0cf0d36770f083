"""What any gRPC client sees: statuses, reflection and health."""

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from semel.v1 import idempotency_pb2 as pb
from semel_server.core.errors import Reason
from semel_server.rpc.status import CODES
from tests.service.core.harness import RETRYABLE, Refused, refused
from tests.support.programs import ROOT

SERVICE = "semel.v1.IdempotencyService"


@pytest.fixture(scope="module")
def backend():
    return "sqlite"


def test_errors_have_a_code_and_a_reason_and_quote_no_secret(key, new_key):
    token = key.finish()
    name = key.triple["key"]
    for reason, code, call in [
        ("INVALID_ARGUMENT", "INVALID_ARGUMENT", lambda: key.claim(json_payload=f'["{token}"')),
        ("INVALID_ARGUMENT", "INVALID_ARGUMENT", lambda: key.claim(key=name * 10)),
        ("UNKNOWN_NAMESPACE", "NOT_FOUND", lambda: key.claim(namespace="typo")),
        ("LEASE_LOST", "FAILED_PRECONDITION", lambda: new_key().complete(token)),
        ("ALREADY_FINISHED", "FAILED_PRECONDITION", lambda: key.fail(token, RETRYABLE)),
    ]:
        with refused(reason) as caught:
            call()
        assert caught.value.code.name == code
        assert token not in caught.value.message
        assert name not in caught.value.message


@pytest.mark.parametrize("namespace", ["Other", "other ", "\0", "😀\n" * 100_000], ids=len)
def test_a_namespace_matches_exactly_or_is_not_found(key, namespace):
    with refused("UNKNOWN_NAMESPACE") as caught:
        key.claim(namespace=namespace)
    assert caught.value.message.isprintable()


@pytest.mark.parametrize("data", [b"\xff\xff\xff", b"\x1a\x02\xc3\x28"], ids=["junk", "not UTF-8"])
def test_bytes_that_are_no_request_are_invalid(grpc_channel, data):
    with pytest.raises(grpc.RpcError) as caught:
        grpc_channel.unary_unary(f"/{SERVICE}/Claim")(data, timeout=30)
    assert Refused.of_rpc(caught.value).reason == "INVALID_ARGUMENT"


def test_the_reference_lists_each_reason_with_its_status():
    page = (ROOT / "docs/reference/api.md").read_text()
    for reason in Reason:
        assert f"| `{reason}` | {CODES[reason].name} |" in page


def test_reflection_describes_the_service(grpc_channel):
    described = ProtoReflectionDescriptorDatabase(grpc_channel)
    assert {SERVICE, "grpc.health.v1.Health"} <= set(described.get_services())
    service = DescriptorPool(described).FindServiceByName(SERVICE)
    names = [method.name for method in service.methods]
    assert names == ["Claim", "Complete", "Fail", "Lookup", "Renew", "Batch", "Stream"]
    assert service.file.name == pb.DESCRIPTOR.name


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health(grpc_channel, service):
    request = health_pb2.HealthCheckRequest(service=service)
    response = health_pb2_grpc.HealthStub(grpc_channel).Check(request, timeout=30)
    assert response.status == response.SERVING
