"""The decisions of the gRPC interceptors, free of I/O. Fingerprints and results are stored."""

import base64
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc import StatusCode

from semel import Result
from semel._middleware.options import Door, DoorOptions, Ending, Verdict
from semel._middleware.refusals import Problem, Refusal, is_unsettled
from semel.fingerprint import FingerprintError, value_fingerprint
from semel.limits import KEY_CHARACTERS

Metadata = list[tuple[str, str | bytes]]

CODES = {code.value[0]: code for code in StatusCode}
_RETRYABLE = {
    StatusCode.UNAUTHENTICATED,
    StatusCode.PERMISSION_DENIED,
    StatusCode.RESOURCE_EXHAUSTED,
    StatusCode.UNIMPLEMENTED,
}
_UNKNOWN = {
    StatusCode.CANCELLED,
    StatusCode.UNKNOWN,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.INTERNAL,
    StatusCode.UNAVAILABLE,
    StatusCode.DATA_LOSS,
}
_REPLAYED = ("idempotent-replayed", "true")


@dataclass
class Reply:
    """All that a unary call answers."""

    response: object = None
    code: StatusCode = StatusCode.OK
    details: str = ""
    initial: Metadata = field(default_factory=list)
    trailing: Metadata = field(default_factory=list)
    cut_short: bool = False


class GrpcOptions(DoorOptions, total=False):
    when: Callable[[str], bool] | None
    classify: Callable[[StatusCode], Verdict | None] | None


@dataclass(frozen=True, kw_only=True)
class GrpcDoor(Door):
    operation: str = "grpc"
    when: Callable[[str], bool] | None = None
    classify: Callable[[StatusCode], Verdict | None] | None = None

    def covers(self, method: str) -> bool:
        # gRPC's own services, such as health checks, must work without a key.
        return not method.startswith("/grpc.") and (self.when is None or self.when(method))

    def key(self, request: object, metadata: Iterable[Any] | None) -> str | None:
        """Return the call's key, or None if it passes through."""
        keys = [value for name, value in metadata or () if name == "idempotency-key"]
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

    def fingerprint(self, method: str, request: object, key: str) -> str:
        try:
            value = _plain(request)
            # Beside another key, request_id may say what to act on, so then it is compared.
            if isinstance(value, dict) and value.get("request_id") == key:
                del value["request_id"]
            payload = value_fingerprint(value, self.ignore_fields)
        except (FingerprintError, RecursionError):
            raise Refusal(Problem.BODY_UNREADABLE, "It is nested more than 100 levels.") from None
        return "grpc-" + value_fingerprint([method, payload])

    def ending(self, reply: Reply, serialize: Callable[[Any], bytes]) -> Ending:
        if reply.cut_short:
            return Ending("unknown", message="the handler was told that its client had left")
        code = reply.code
        verdict = self.classify(code) if self.classify else None
        if verdict is None:
            unknown = code in _UNKNOWN or is_unsettled(reply.details)
            verdict = "unknown" if unknown else "retryable" if code in _RETRYABLE else "store"
        failed = code is not StatusCode.OK
        return Ending.of(verdict, _result(reply, serialize), failed=failed, message=code.name)


def _request_id(request: object) -> str:
    value = getattr(request, "request_id", "")
    return value if isinstance(value, str) else ""


def _plain(value: Any) -> object:
    """Turn a message into JSON values. Its bytes will not do: map entries come in any order."""
    if isinstance(value, Message):
        return _fields(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(value)
    if isinstance(value, str | int):
        return value
    if hasattr(value, "items"):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, Iterable):
        return [_plain(item) for item in value]
    raise TypeError(f"a request must be a protobuf message or bytes, not {type(value).__name__}")


def _fields(message: Any) -> dict[str, object]:
    fields = {
        descriptor.full_name if descriptor.is_extension else descriptor.name: _plain(value)
        for descriptor, value in message.ListFields()
    }
    if message.DESCRIPTOR.full_name == "google.protobuf.Any":
        fields["value"] = _plain(_parse(message.TypeName(), message.value))
    if unknown := _unknown(UnknownFieldSet(message)):
        fields["?"] = unknown
    return fields


def _unknown(fields: Any) -> list[object]:
    return [
        [
            each.field_number,
            each.wire_type,
            _plain(each.data) if isinstance(each.data, bytes | int) else _unknown(each.data),
        ]
        for each in fields
    ]


def _parse(type_name: str, data: bytes) -> Message | bytes:
    """Return the message, or its bytes if this process cannot read that type."""
    try:
        descriptor = descriptor_pool.Default().FindMessageTypeByName(type_name)
        return message_factory.GetMessageClass(descriptor).FromString(data)
    except (KeyError, DecodeError):
        return data


def _result(reply: Reply, serialize: Callable[[Any], bytes]) -> Result:
    headers = [
        (f"{place}:{name}", _to_text(name, value))
        for place, metadata in (("initial", reply.initial), ("trailing", reply.trailing))
        for name, value in metadata
        if name != "set-cookie"
    ]
    if reply.details:
        headers.append(("details", reply.details))
    body = b""
    if reply.code is StatusCode.OK:
        body = serialize(reply.response)
        if isinstance(reply.response, Message) and body == reply.response.SerializeToString():
            headers.append(("type", reply.response.DESCRIPTOR.full_name))
    return Result(code=reply.code.value[0], headers=headers, body=body)


def _to_text(name: str, value: str | bytes) -> str:
    data = value.encode() if isinstance(value, str) else value
    return (base64.b64encode(data) if name.endswith("-bin") else data).decode("latin-1")


def replay(result: Result) -> Reply:
    headers = dict(result.headers)
    reply = Reply(
        code=CODES.get(result.code, StatusCode.UNKNOWN), details=headers.get("details", "")
    )
    for header, text in result.headers:
        place, _, name = header.partition(":")
        if place in ("initial", "trailing"):
            value = base64.b64decode(text) if name.endswith("-bin") else text
            getattr(reply, place).append((name, value))
    reply.trailing.append(_REPLAYED)
    if reply.code is not StatusCode.OK:
        return reply
    if result.failed:  # An operator resolved the key as failed and gave no code.
        reply.code = StatusCode.UNKNOWN
    elif result.omitted:  # An empty message would pass for the real response.
        reply.code = StatusCode.ALREADY_EXISTS
        reply.details = "The call succeeded earlier, but its response was not kept."
        reply.trailing.append(("idempotency-problem", "result-omitted"))
    else:
        reply.response = _parse(headers["type"], result.body) if "type" in headers else result.body
    return reply


def refuse(refusal: Refusal) -> Reply:
    problem = refusal.problem
    reply = Reply(code=problem.code, details=f"{problem.title}. {refusal.detail}")
    reply.trailing.append(("idempotency-problem", problem.slug))
    if refusal.retry_after is not None:
        reply.trailing.append(("grpc-retry-pushback-ms", str(round(refusal.retry_after * 1000))))
    return reply
