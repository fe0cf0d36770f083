"""Converts gRPC replies to stored results and back, and builds the replies for refusals."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from semel._middleware.endings import Verdict
from semel._middleware.headers import is_of_one_exchange
from semel._middleware.refusals import PROBLEM_HEADER, Problem, Refusal
from semel.model import Result

Metadata = list[tuple[str, str | bytes]]

CODES = {code.value[0]: code for code in StatusCode}
PROBLEM_TRAILER = PROBLEM_HEADER.lower()
PUSHBACK_TRAILER = "grpc-retry-pushback-ms"
_REFUSAL_CODES = {
    Problem.UNAUTHENTICATED: StatusCode.UNAUTHENTICATED,
    Problem.IN_PROGRESS: StatusCode.ABORTED,
    Problem.HELD: StatusCode.FAILED_PRECONDITION,
    Problem.UNAVAILABLE: StatusCode.UNAVAILABLE,
}
REPLAYED = ("idempotent-replayed", "true")


@dataclass
class Reply:
    """A unary call's whole answer: its response message, status and metadata."""

    response: object = None
    code: StatusCode = StatusCode.OK
    details: str = ""
    initial: Metadata = field(default_factory=list)
    trailing: Metadata = field(default_factory=list)
    cut_short: bool = False
    """The handler was told that its client had left."""
    error: Exception | None = None
    """What the handler raised, if it did not answer."""
    verdict: Verdict | None = None
    """The verdict of the gateway, or of the service behind it, if either gave one."""


def parse(type_name: str, data: bytes, types: DescriptorPool | None = None) -> Message | bytes:
    """Return the message, or its bytes if this process cannot read that type."""
    try:
        descriptor = (types or descriptor_pool.Default()).FindMessageTypeByName(type_name)
        return message_factory.GetMessageClass(descriptor).FromString(data)
    except (KeyError, DecodeError):
        return data


def result_of(reply: Reply, serialize: Callable[[Any], bytes]) -> Result:
    headers = [
        (f"{place}:{name}", to_text(name, value))
        for place, metadata in (("initial", reply.initial), ("trailing", reply.trailing))
        for name, value in metadata
        if not is_of_one_exchange(name)
    ]
    if reply.details:
        headers.append(("details", reply.details))
    body = b""
    if reply.code is StatusCode.OK:
        body = serialize(reply.response)
        if isinstance(reply.response, Message) and body == reply.response.SerializeToString():
            headers.append(("type", reply.response.DESCRIPTOR.full_name))
    return Result(code=reply.code.value[0], headers=headers, body=body)


def to_text(name: str, value: str | bytes) -> str:
    data = value.encode() if isinstance(value, str) else value
    return (base64.b64encode(data) if name.endswith("-bin") else data).decode("latin-1")


def replay(result: Result) -> Reply:
    headers = dict(result.headers)
    reply = Reply(
        code=CODES.get(result.code, StatusCode.UNKNOWN), details=headers.get("details", "")
    )
    for header, text in result.headers:
        place, _, name = header.partition(":")
        if place in ("initial", "trailing") and not is_of_one_exchange(name):
            value = base64.b64decode(text) if name.endswith("-bin") else text
            getattr(reply, place).append((name, value))
    reply.trailing.append(REPLAYED)
    if reply.code is not StatusCode.OK:
        return reply
    if result.failed:  # An operator resolved the key as failed and gave no code.
        reply.code = StatusCode.UNKNOWN
    elif result.omitted:  # An empty message would pass for the real response.
        reply.code = StatusCode.ALREADY_EXISTS
        reply.details = "The call succeeded earlier, but its response was not kept."
        reply.trailing.append((PROBLEM_TRAILER, "result-omitted"))
    else:
        reply.response = parse(headers["type"], result.body) if "type" in headers else result.body
    return reply


def refuse(refusal: Refusal) -> Reply:
    problem = refusal.problem
    code = _REFUSAL_CODES.get(problem, StatusCode.INVALID_ARGUMENT)
    reply = Reply(code=code, details=f"{problem.value}. {refusal.detail}")
    reply.trailing.append((PROBLEM_TRAILER, problem.slug))
    if refusal.retry_after is not None:
        reply.trailing.append((PUSHBACK_TRAILER, str(round(refusal.retry_after * 1000))))
    return reply
