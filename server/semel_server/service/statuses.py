"""The gRPC status of each reason."""

from grpc import StatusCode

from semel.v1 import idempotency_pb2 as pb
from semel_server.core.errors import Reason, Refusal

CODES = {
    Reason.INVALID_ARGUMENT: StatusCode.INVALID_ARGUMENT,
    Reason.UNKNOWN_NAMESPACE: StatusCode.NOT_FOUND,
    Reason.LEASE_LOST: StatusCode.FAILED_PRECONDITION,
    Reason.ALREADY_FINISHED: StatusCode.FAILED_PRECONDITION,
    Reason.NOT_IN_DOUBT: StatusCode.FAILED_PRECONDITION,
    Reason.WORK_RAN: StatusCode.FAILED_PRECONDITION,
    Reason.NOT_FINISHED: StatusCode.FAILED_PRECONDITION,
    Reason.RECORD_CHANGED: StatusCode.FAILED_PRECONDITION,
    Reason.PLACEMENT_CONFLICT: StatusCode.FAILED_PRECONDITION,
    Reason.STORE_UNAVAILABLE: StatusCode.UNAVAILABLE,
    Reason.STORE_LOST_WRITES: StatusCode.UNAVAILABLE,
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
