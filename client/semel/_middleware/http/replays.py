"""Turns a stored result into the answer to one retry."""

from semel._middleware.http import codings, json_rpc
from semel._middleware.http.request import Request
from semel._middleware.http.response import (
    Headers,
    Response,
    bodiless,
    header,
    is_cors,
    lasting,
    without,
)
from semel._middleware.refusals import log
from semel.model import Result

DECODED_BYTES = 16 << 20

_REPLAYED = ("Idempotent-Replayed", "true")
_OF_THE_STORED_BYTES = {
    "content-digest",
    "content-encoding",
    "content-length",
    "content-md5",
    "digest",
    "repr-digest",
}


def replay(result: Result, request: Request) -> Response:
    # An operator who resolves a key by hand may give no status, and any text in a header.
    status = result.code if 200 <= result.code <= 599 else 500 if result.failed else 200
    headers = [(n, v.encode("latin-1", "replace").decode("latin-1")) for n, v in result.headers]
    headers = lasting(headers)  # Another writer may have stored headers that this one drops.
    if header(headers, "access-control-allow-origin") not in ("*", request.header("origin")):
        headers = [each for each in headers if not is_cors(each[0])]
    if result.omitted:
        return _without_body(status, headers)
    body, must_decode = result.body, _must_decode(result, request)
    if must_decode or request.json_rpc_id is not None:
        try:
            content = codings.decode(body, header(headers, "content-encoding"), DECODED_BYTES)
        except codings.Undecodable as error:
            # An error status would tell the client that its request had failed.
            log.warning("a replay has no body, which cannot be decoded: %s", type(error).__name__)
            return _without_body(status, headers)
        answer = content
        if request.json_rpc_id is not None:
            answer = json_rpc.with_id(header(headers, "content-type"), content, request.json_rpc_id)
        if must_decode or answer != content:
            body = answer
            headers = [*without(headers, _OF_THE_STORED_BYTES), ("Content-Length", str(len(body)))]
    return Response(status, [*headers, _REPLAYED], body)


def is_rewritten(result: Result, request: Request) -> bool:
    """Whether the replay's body may differ from the stored one, which takes time."""
    return request.json_rpc_id is not None or _must_decode(result, request)


def _must_decode(result: Result, request: Request) -> bool:
    """Whether the first request asked for an encoding that this one could not read."""
    layers = codings.codings(header(result.headers, "content-encoding")) if result.body else []
    return not all(codings.accepts(request.header("accept-encoding") or "", c) for c in layers)


def _without_body(status: int, headers: Headers) -> Response:
    notice = ("Idempotent-Body-Omitted", "true")
    return Response(status, [*bodiless(headers), _REPLAYED, notice], b"")
