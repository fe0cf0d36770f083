"""How refusals look on the wire."""

from typing import NoReturn

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from semel.v1 import idempotency_pb2 as pb
from semel_server.errors import Reason, Refusal

Context = grpc.aio.ServicerContext[bytes, bytes]

CODES = {
    Reason.INVALID_ARGUMENT: StatusCode.INVALID_ARGUMENT,
    Reason.UNKNOWN_NAMESPACE: StatusCode.NOT_FOUND,
    Reason.LEASE_LOST: StatusCode.FAILED_PRECONDITION,
    Reason.ALREADY_FINISHED: StatusCode.FAILED_PRECONDITION,
    Reason.NOT_IN_DOUBT: StatusCode.FAILED_PRECONDITION,
    Reason.NOT_FINISHED: StatusCode.FAILED_PRECONDITION,
    Reason.PLACEMENT_CONFLICT: StatusCode.FAILED_PRECONDITION,
    Reason.STORE_UNAVAILABLE: StatusCode.UNAVAILABLE,
    Reason.HOME_UNAVAILABLE: StatusCode.UNAVAILABLE,
    Reason.OVERLOADED: StatusCode.RESOURCE_EXHAUSTED,
    Reason.REPLY_TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    Reason.UNAUTHENTICATED: StatusCode.UNAUTHENTICATED,
    Reason.PERMISSION_DENIED: StatusCode.PERMISSION_DENIED,
    Reason.CORRUPT_RECORD: StatusCode.DATA_LOSS,
    Reason.INTERNAL: StatusCode.INTERNAL,
}


def fill_error(error: pb.Error, refusal: Refusal) -> None:
    error.code = CODES[refusal.reason].value[0]
    error.reason = refusal.reason.value
    error.message = refusal.message


async def abort(context: Context, refusal: Refusal) -> NoReturn:
    code = CODES[refusal.reason]
    text = f"{refusal.reason}: {refusal.message}"
    status = status_pb2.Status(code=code.value[0], message=text)
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=refusal.reason.value, domain="semel")
    )
    await context.abort(code, text, (("grpc-status-details-bin", status.SerializeToString()),))
