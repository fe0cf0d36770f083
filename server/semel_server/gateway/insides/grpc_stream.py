"""Writes to a gRPC stream whose other end may already have answered."""

from contextlib import suppress
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from semel_server.gateway.insides import require


def check_names() -> None:
    require("grpcio", cygrpc._AioCall, "send_serialized_message")


async def write(call: Any, message: bytes) -> bool:
    """Write a message to a gRPC call. Returns False if the call has ended.

    `call.write` would then replace the service's status with INTERNAL. A service that refuses a
    stream without reading it does so at about the time of the first write.
    """
    with suppress(grpc.aio.InternalError, grpc.aio.AioRpcError):
        await call.wait_for_connection()
        await call._cython_call.send_serialized_message(message)
        return True
    return False
