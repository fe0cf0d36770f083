"""The question that is posted to a reconcile endpoint, and what its answer means. No I/O."""

import base64
import json
from collections.abc import Callable
from typing import Any

import msgspec
from google.protobuf.message import Message

from semel import NOTHING_HAPPENED, Doubt, Result
from semel._for_server import NotKnown, Unusable, labels, result_of_message

MessageOf = Callable[[str, Any], Message]
"""Makes a gRPC method's response from its JSON form, given the method's full name."""

_NULL = b"null"


class _Happened(msgspec.Struct, forbid_unknown_fields=True):
    """An endpoint's answer that the work happened.

    A misspelt member is refused, or its result would be stored without it.
    """

    outcome: str
    status: int | None = None
    headers: dict[str, str | int | list[str]] | None = None
    body: msgspec.Raw = msgspec.Raw()
    body_base64: str | None = None


def question(doubt: Doubt) -> bytes:
    """The JSON body that asks the endpoint about one key in doubt."""
    checkpoint: object = None
    if doubt.checkpoint is not None:
        try:
            doubt.checkpoint.data.decode()
            checkpoint = msgspec.json.decode(doubt.checkpoint.data, type=msgspec.Raw)
        except (ValueError, msgspec.DecodeError):  # A low-level caller may save any bytes.
            checkpoint = {"base64": base64.b64encode(doubt.checkpoint.data).decode()}
    # A key that no provider saw would find no charge, and so free a key that must stay held.
    step = doubt.labels.get(labels.STEP)
    return msgspec.json.encode(
        {
            "namespace": doubt.namespace,
            "operation": doubt.operation,
            "account": doubt.account,
            "key": doubt.key,
            "attempt": doubt.attempt,
            "since": doubt.since,
            "labels": doubt.labels,
            "downstream_key": None if step is None else doubt.downstream_key(step),
            "checkpoint": checkpoint,
        }
    )


def found_in(answer: bytes, doubt: Doubt, message_of: MessageOf | None = None) -> object:
    """Parse an endpoint's answer into a Result or NOTHING_HAPPENED.

    Its errors are logged, so they quote nothing of the answer.
    """
    try:
        text = answer.decode(json.detect_encoding(answer))
        members = json.loads(text, object_pairs_hook=tuple, parse_constant=_not_json)
    except (ValueError, RecursionError):
        raise Unusable("the answer is not JSON") from None
    if not isinstance(members, tuple) or "outcome" not in (named := dict(members)):
        raise Unusable('the answer is not a JSON object with an "outcome"')
    if len(named) < len(members):
        raise Unusable("the answer has a member twice")
    if named["outcome"] == "nothing_happened":
        if any(named.get(name) for name in ("status", "body", "body_base64")):
            raise Unusable("the answer says that nothing happened, and also gives a result")
        return NOTHING_HAPPENED
    if named["outcome"] != "happened":
        raise NotKnown('the outcome is neither "happened" nor "nothing_happened"')
    try:
        happened = msgspec.json.decode(text, type=_Happened, strict=False)
    except (ValueError, msgspec.DecodeError):
        raise Unusable(
            "beside its outcome the answer may have only status (a number), headers (an object "
            "of strings), and body (JSON) or body_base64"
        ) from None
    if doubt.http:
        return _http_response(happened)
    if method := doubt.labels.get(labels.RPC):
        return _grpc_reply(happened, method, message_of)
    return _function_result(happened)


def _not_json(constant: str) -> None:
    raise Unusable(f"the answer has {constant}, which is not JSON")


def _http_response(answer: _Happened) -> Result:
    headers = [
        (name, str(value))
        for name, given in (answer.headers or {}).items()
        for value in (given if isinstance(given, list) else [given])
    ]
    body = _given_bytes(answer)
    if body is None:
        body = bytes(answer.body)
        content_type = next((v.lower() for n, v in headers if n.lower() == "content-type"), "json")
        if body == _NULL:
            body = b""
        elif body.startswith(b'"'):
            # A string is the body's own text, unless the response is JSON and it is no document.
            text = _text(answer).encode()
            if "json" not in content_type or text.lstrip()[:1] in (b"{", b"[", b""):
                body = text
        elif body and "json" not in content_type:
            raise Unusable("the Content-Type is not JSON, so the body must be a string")
    return Result(answer.status or 0, headers, body)


def _grpc_reply(answer: _Happened, method: str, message_of: MessageOf | None) -> Result:
    if answer.status and not 200 <= answer.status <= 299:
        has_text = bytes(answer.body).startswith(b'"')
        return Result(answer.status, [("details", _text(answer))] if has_text else [], failed=True)
    if (body := _given_bytes(answer)) is not None:
        return Result(body=body)
    if message_of is None:
        raise Unusable("its callers get a gRPC response: give the message's bytes as body_base64")
    try:
        return result_of_message(message_of(method, json.loads(bytes(answer.body))))
    except Exception:
        raise Unusable("the body is not the JSON form of the method's response") from None


def _function_result(answer: _Happened) -> Result:
    body = _given_bytes(answer)
    if body is None and not (body := bytes(answer.body)):
        raise Unusable("give the work's result as the body, or null if it has none")
    status = answer.status or 0
    return Result(status, body=body, failed=True) if status >= 400 else Result(body=body)


def _text(answer: _Happened) -> str:
    return msgspec.json.decode(answer.body, type=str)


def _given_bytes(answer: _Happened) -> bytes | None:
    has_body = bytes(answer.body) not in (b"", _NULL)
    if answer.body_base64 is None or (has_body and not answer.body_base64):
        return None
    if has_body:
        raise Unusable("give body or body_base64, not both")
    try:
        return base64.b64decode("".join(answer.body_base64.split()), validate=True)
    except ValueError:
        raise Unusable("body_base64 is not base64") from None
