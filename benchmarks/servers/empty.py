"""A grpcio server that does nothing, with the event loop and options of `semel serve`."""

import gc
import sys

import grpc
import uvloop

from semel.v1 import idempotency_pb2 as pb
from semel_server.rpc.transport import new_server


async def nothing(request: bytes, context: object) -> bytes:
    return b""


async def serve(port: str) -> None:
    server = new_server()
    service = pb.DESCRIPTOR.services_by_name["IdempotencyService"].full_name
    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(nothing)
    methods = {"Claim": handler, "Complete": handler}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    gc.freeze()
    gc.set_threshold(20_000)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
