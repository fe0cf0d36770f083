"""What is stored of an HTTP response, and what a retry or a refused request is sent."""

import gzip
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from semel import Result
from semel._middleware.refusals import Refusal
from semel.limits import RESULT_BYTES, RESULT_HEADERS

Headers = list[tuple[str, str]]

_NEVER_STORED = {
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authentication-info",
    "proxy-authorization",
    "proxy-connection",
    "set-cookie",
    "set-cookie2",
    "te",
    "trailer",
    "trailers",
    "transfer-encoding",
    "upgrade",
}
_BODILESS = (204, 304)
_REPLAYED = ("Idempotent-Replayed", "true")
_ACCEPTS_GZIP = re.compile(r"(gzip|\*)(?!\s*;\s*q=0(\.0*)?\s*(,|$))", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: Headers
    body: bytes


class Recorder:
    """Collects a response as it streams past, keeping no more than can be stored."""

    def __init__(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        self.status = status
        self._headers = list(headers)
        self._chunks: list[bytes] = []
        self._size = 0
        self._length = _promised_length(status, self._headers)

    def add(self, chunk: bytes) -> bool:
        """Take a chunk. True means that the client needs no more to see the response as whole."""
        if self._length is not None:
            chunk = chunk[: self._length - self._size]
        self._size += len(chunk)
        if self._size <= RESULT_BYTES:
            self._chunks.append(bytes(chunk))
        return self._size == self._length

    def result(self) -> Result | None:
        """Return what to store, or None if the body stopped short of its Content-Length."""
        if self._length not in (None, self._size):
            return None
        dropped = _NEVER_STORED | _tokens(self._headers, "connection")
        headers = _without(self._headers, dropped)
        result = Result(code=self.status, headers=headers, body=b"".join(self._chunks))
        if max(self._size, result.size) <= RESULT_BYTES and len(headers) <= RESULT_HEADERS:
            return result
        return Result(code=self.status, headers=_location(headers), omitted=True)


def replay(result: Result, accept_encoding: str) -> Response:
    # An operator who resolves a key by hand may give no status, and any text in a header.
    status = result.code if 200 <= result.code <= 599 else 500 if result.failed else 200
    headers = [(n, v.encode("latin-1", "replace").decode("latin-1")) for n, v in result.headers]
    if result.omitted:
        notice = ("Idempotent-Body-Omitted", "true")
        return Response(status, [*_location(headers), _REPLAYED, notice], b"")
    body = result.body
    if (
        _tokens(headers, "content-encoding") == {"gzip"}
        and "accept-encoding" in _tokens(headers, "vary")
        and not _ACCEPTS_GZIP.search(accept_encoding)
    ):
        # The first request asked for compression, and this one could not read it.
        body = gzip.decompress(body)
        headers = _without(headers, {"content-encoding", "content-length"})
        headers.append(("Content-Length", str(len(body))))
    return Response(status, [*headers, _REPLAYED], body)


def problem_response(refusal: Refusal) -> Response:
    problem = refusal.problem
    document = {
        "type": f"urn:semel:problem:{problem.slug}",
        "title": problem.title,
        "status": problem.status,
        "detail": refusal.detail,
    }
    body = json.dumps(document).encode()
    headers = [("Content-Type", "application/problem+json"), ("Content-Length", str(len(body)))]
    if refusal.retry_after is not None:
        headers.append(("Retry-After", str(max(1, math.ceil(refusal.retry_after)))))
    return Response(problem.status, headers, body)


def _promised_length(status: int, headers: Headers) -> int | None:
    if status in _BODILESS:
        return 0
    named = {name.lower(): value.strip() for name, value in headers}
    if "x-sendfile" in named or "x-accel-redirect" in named:
        return None  # The length is that of a file which the web server sends.
    length = named.get("content-length", "")
    return int(length) if length.isdecimal() else None


def _tokens(headers: Headers, name: str) -> set[str]:
    values = (value for other, value in headers if other.lower() == name)
    return {token.strip().lower() for value in values for token in value.split(",")}


def _without(headers: Headers, names: set[str]) -> Headers:
    return [header for header in headers if header[0].lower() not in names]


def _location(headers: Headers) -> Headers:
    return [header for header in headers if header[0].lower() == "location"]
