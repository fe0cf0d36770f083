"""Checks that a key's callers can read a result supplied by a reconciler or an operator.

A reconciler, `semel resolve` and the console all ask here, since a finished key replays for good.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

import grpc
import msgspec
from google.protobuf import descriptor_pool, empty_pb2, message_factory
from google.protobuf.message import DecodeError, Message

from semel._attempt import labels
from semel._transport import wire
from semel._values.results import fits_its_format, names_its_format
from semel.errors import InvalidArgumentError
from semel.model import Result
from semel.v1 import admin_pb2

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*")
_JSON_TYPE = re.compile(r"\s*[\w.+-]+/([\w.-]+\+)?json\s*(;|$)", re.IGNORECASE)
_GRPC_CODES = frozenset(code.value[0] for code in grpc.StatusCode)


def usable_result(entry: admin_pb2.Entry, result: Result) -> Result:
    """Returns the result to store, or raises InvalidArgumentError if no retry could use it.

    The error quotes nothing of the result, so it is safe to log.
    """
    _check_types(result)
    if entry.http:
        result = _for_http(result)
    elif method := entry.record.labels.get(labels.RPC):
        result = _for_grpc(result, method)
    elif names_its_format(result):
        if not (result.omitted or fits_its_format(result)):
            raise InvalidArgumentError("the body is not in the format that semel-format names")
    elif not (result.failed or result.omitted):
        _check_for_function(result, sealed=labels.RESULTS in entry.record.labels)
    wire.result_message(result)  # Raises if it is too large.
    return result


def result_of_message(message: Message) -> Result:
    """A gRPC response, as the interceptor stores it."""
    return Result(0, [("type", message.DESCRIPTOR.full_name)], message.SerializeToString())


def _check_types(result: Result) -> None:
    pairs = isinstance(result.headers, Sequence) and all(
        isinstance(pair, tuple | list) and [*map(type, pair)] == [str, str]
        for pair in result.headers
    )
    if not (pairs and isinstance(result.code, int) and isinstance(result.body, bytes)):
        raise InvalidArgumentError(
            "a result has a whole number as its code, pairs of text as its headers, and bytes as "
            "its body"
        )


def _for_http(result: Result) -> Result:
    if not 200 <= result.code <= 599:
        raise InvalidArgumentError("its callers get an HTTP response: give a status of 200 to 599")
    if not all(_HEADER_NAME.fullmatch(n) and _HEADER_VALUE.fullmatch(v) for n, v in result.headers):
        raise InvalidArgumentError("a header's name or value cannot be sent in HTTP")
    if result.body and result.code in (204, 304):
        raise InvalidArgumentError(f"a response with status {result.code} has no body")
    named = {name.lower(): value for name, value in result.headers}
    if named.get("content-encoding", "").strip().lower() not in ("", "identity"):
        raise InvalidArgumentError("give the body uncompressed, and leave Content-Encoding out")
    length = named.get("content-length")
    if length is not None and not result.omitted and length.strip() != str(len(result.body)):
        raise InvalidArgumentError(
            f"Content-Length does not match the body's {len(result.body)} bytes: leave it out"
        )
    headers = [(name, value.strip()) for name, value in result.headers]
    if result.body:
        content_type = named.get("content-type")
        if content_type is None and not _is_json(result.body):
            raise InvalidArgumentError("a body that is not JSON needs a Content-Type header")
        if content_type is None:
            headers.append(("content-type", "application/json"))
        elif _JSON_TYPE.match(content_type) and not _is_json(result.body):
            raise InvalidArgumentError("the Content-Type says JSON, and the body is not JSON")
    failed = result.failed or result.code >= 400
    return Result(result.code, headers, result.body, failed, result.omitted)


def _for_grpc(result: Result, method: str) -> Result:
    if result.code not in _GRPC_CODES:
        raise InvalidArgumentError("its callers get a gRPC status: give a code of 0 to 16")
    if result.code or result.failed or result.omitted:
        return msgspec.structs.replace(result, failed=result.failed or bool(result.code))
    kind = _response_type(method)
    stated = dict(result.headers).get("type")
    if kind is not None and stated not in (None, expected := kind.DESCRIPTOR.full_name):
        raise InvalidArgumentError(f"its callers expect a {expected}, and this is another message")
    not_a_message = InvalidArgumentError("its callers expect the bytes of a protobuf message")
    if stated is None and result.body.lstrip()[:1] in (b"{", b"[") and _is_json(result.body):
        raise not_a_message
    try:
        (kind or empty_pb2.Empty).FromString(result.body)
    except DecodeError:
        raise not_a_message from None
    return result


def _response_type(method: str) -> type[Message] | None:
    """None unless this process has imported the service's generated code."""
    with suppress(KeyError):
        found = descriptor_pool.Default().FindMethodByName(method.strip("/").replace("/", "."))
        return message_factory.GetMessageClass(found.output_type)
    return None


def _check_for_function(result: Result, *, sealed: bool) -> None:
    if sealed and result.body:
        raise InvalidArgumentError(
            "its function has results=, which must encode the result: settle it with "
            "client.reconciler, in a process that has imported the function"
        )
    if result.body and not _is_json(result.body):
        raise InvalidArgumentError("its callers read the body as JSON, and it is not JSON")


def _is_json(body: bytes) -> bool:
    try:
        body.decode()
        msgspec.json.decode(body, type=msgspec.Raw)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    return True
