"""A gRPC service with reflection, which is as quick as the HTTP app's and Restate's."""

import gc
import sys
from typing import Any

import grpc
import uvloop
from google.protobuf import descriptor_pool, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.struct_pb2 import Struct
from google.protobuf.wrappers_pb2 import StringValue
from grpc_reflection.v1alpha import reflection

from benchmarks.drivers import RESULT_BYTES
from semel_server.loadgen import random_result

DESCRIPTOR = f"""
name: "payments.proto"
dependency: ["{Struct.DESCRIPTOR.file.name}", "{StringValue.DESCRIPTOR.file.name}"]
service {{ name: "Payments" method [
  {{ name: "Charge" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" }},
  {{ name: "Runs" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" }}
] }}
"""  # noqa: E501

runs = 0


async def charge(request: Struct, context: object) -> StringValue:
    global runs
    runs += 1
    return StringValue(value=random_result(RESULT_BYTES))


async def count(request: Struct, context: object) -> StringValue:
    return StringValue(value=str(runs))


async def serve(port: str) -> None:
    descriptor_pool.Default().Add(text_format.Parse(DESCRIPTOR, FileDescriptorProto()))
    methods: dict[str, Any] = {
        name: grpc.unary_unary_rpc_method_handler(
            behavior, Struct.FromString, StringValue.SerializeToString
        )
        for name, behavior in (("Charge", charge), ("Runs", count))
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Payments", methods)])
    reflection.enable_server_reflection(["Payments"], server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    gc.freeze()
    gc.set_threshold(20_000)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
