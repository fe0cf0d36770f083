"""gRPC's options and decisions, free of I/O."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpc import StatusCode

from semel._attempt.ending import Ending
from semel._middleware.endings import Verdict, judge, unknown
from semel._middleware.grpc.replies import (
    PROBLEM_TRAILER,
    PUSHBACK_TRAILER,
    Metadata,
    Reply,
    result_of,
)
from semel._middleware.headers import header_names
from semel._middleware.options import GuardOptions, Rules
from semel._middleware.refusals import Problem, Refusal, is_unsettled
from semel.limits import KEY_CHARACTERS

KEY_METADATA = "idempotency-key"
_DENIED = {StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED}
_RETRYABLE = {*_DENIED, StatusCode.RESOURCE_EXHAUSTED, StatusCode.UNIMPLEMENTED}
_UNKNOWN = {
    StatusCode.ABORTED,
    StatusCode.CANCELLED,
    StatusCode.UNKNOWN,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.INTERNAL,
    StatusCode.UNAVAILABLE,
    StatusCode.DATA_LOSS,
}


class GrpcOptions(GuardOptions, total=False):
    """The keywords of both interceptors."""

    when: Callable[[str], bool] | None
    classify: Callable[[StatusCode], Verdict | None] | None


@dataclass(kw_only=True)
class GrpcRules(Rules):
    """Decides which calls are protected, and what an answer means."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.compare_headers = header_names("compare_headers", self.compare_headers)
        self.compared = "method and request"
        if self.compare_headers:
            self.compared += ", and this metadata: " + ", ".join(sorted(self.compare_headers))

    def covers(self, method: str) -> bool:
        # gRPC's own services, such as health checks, must work without a key.
        return not method.startswith("/grpc.") and (self.when is None or self.when(method))

    def key(self, request: object, metadata: Metadata) -> str | None:
        """Return the call's key, or None if it passes through."""
        keys = [value for name, value in metadata if name == KEY_METADATA]
        if not keys and (request_id := _request_id(request)):
            keys = [request_id]
        if not keys:
            if self.required:
                raise Refusal(Problem.KEY_MISSING, "Send idempotency-key metadata or a request_id.")
            return None
        key = str(keys[0]).strip(" ")
        if len(key) > 1 and key[0] == key[-1] == '"':  # as forwarded by an HTTP gateway
            key = key[1:-1]
        if len(keys) > 1 or not 0 < len(key) <= KEY_CHARACTERS or not key.isprintable():
            raise Refusal(
                Problem.KEY_MALFORMED,
                f"Send one key of 1 to {KEY_CHARACTERS} printable characters.",
            )
        return key

    def ending(
        self, reply: Reply, serialize: Callable[[Any], bytes], *, may_have_acted: bool
    ) -> Ending:
        if reply.cut_short:
            return unknown("the handler was told that its client had left")
        code = reply.code
        # That is how a generated servicer answers for a method that this replica does not have.
        is_stub = isinstance(reply.error, NotImplementedError) and code is StatusCode.UNIMPLEMENTED
        if reply.error is not None and not is_stub:
            return unknown(type(reply.error).__name__)
        return judge(
            result_of(reply, serialize),
            failed=code is not StatusCode.OK,
            message=code.name,
            declared=reply.verdict or (self.classify(code) if self.classify else None),
            by_status=_default_verdict(reply),
            stands_if_committed=code in _DENIED,
            handler_ran=not is_stub,
            may_have_acted=may_have_acted,
        )


def _default_verdict(reply: Reply) -> Verdict:
    if reply.code is StatusCode.OK:
        return "store"
    trailers = dict(reply.trailing)
    if reply.code in _UNKNOWN or is_unsettled(str(trailers.get(PROBLEM_TRAILER)), reply.details):
        return "unknown"
    if reply.code in _RETRYABLE:
        return "retryable"
    # RetryInfo and pushback are gRPC's Retry-After. A negative pushback says not to retry.
    details = trailers.get("grpc-status-details-bin")
    has_retry_info = isinstance(details, bytes) and b"/google.rpc.RetryInfo" in details
    try_again = has_retry_info or str(trailers.get(PUSHBACK_TRAILER)).isdecimal()
    return "unknown" if try_again else "store"


def _request_id(request: object) -> str:
    value = getattr(request, "request_id", "")
    return value if isinstance(value, str) else ""
