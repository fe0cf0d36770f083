"""The committed Go stubs describe the proto. `make check-generated` covers the other languages'."""

import re

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from sdks.builds import SDKS
from semel.v1 import idempotency_pb2 as pb

pytestmark = pytest.mark.fast

STUBS = SDKS / "go/gen/semel/v1"
ADVICE = "run `make -C sdks generate`"


def test_the_messages_are_the_protos():
    [literal] = re.findall(
        r"_rawDesc = \[\]byte\{(.*?)\}", (STUBS / "idempotency.pb.go").read_text(), re.S
    )
    in_go = FileDescriptorProto.FromString(bytes.fromhex("".join(re.findall("0x(..)", literal))))
    # Only some generators fill these in.
    for message in in_go.message_type:
        for field in message.field:
            field.ClearField("json_name")
    assert in_go == FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb), ADVICE


def test_the_calls_are_the_protos():
    source = (STUBS / "idempotency_grpc.pb.go").read_text()
    service = pb.DESCRIPTOR.services_by_name["IdempotencyService"]
    assert set(re.findall(rf'"/{service.full_name}/(\w+)"', source)) == set(
        service.methods_by_name
    ), ADVICE
