"""The gRPC rules that the gateway shares with the interceptors."""

from semel._middleware.endings import VERDICTS, Verdict
from semel._middleware.grpc.guard import GrpcGuard
from semel._middleware.grpc.replies import (
    PROBLEM_TRAILER,
    PUSHBACK_TRAILER,
    REPLAYED,
    Metadata,
    Reply,
    refuse,
)
from semel._middleware.grpc.rules import KEY_METADATA, GrpcRules

__all__ = [
    "KEY_METADATA",
    "PROBLEM_TRAILER",
    "PUSHBACK_TRAILER",
    "REPLAYED",
    "VERDICTS",
    "GrpcGuard",
    "GrpcRules",
    "Metadata",
    "Reply",
    "Verdict",
    "refuse",
]
