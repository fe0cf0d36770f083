"""Collects an HTTP response for storing, and builds the problem responses for refusals."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from semel._middleware.headers import is_of_one_exchange
from semel._middleware.http import bodies, codings
from semel._middleware.refusals import PROBLEM_HEADER, Problem, Refusal
from semel.limits import RESULT_BYTES, RESULT_HEADERS
from semel.model import Result

Headers = list[tuple[str, str]]

STATUSES = {
    Problem.KEY_MISSING: 400,
    Problem.KEY_MALFORMED: 400,
    Problem.BODY_UNREADABLE: 400,
    Problem.UNAUTHENTICATED: 401,
    Problem.IN_PROGRESS: 409,
    Problem.HELD: 409,
    Problem.LENGTH_REQUIRED: 411,
    Problem.BODY_TOO_LARGE: 413,
    Problem.MISMATCH: 422,
    Problem.EXPIRED: 422,
    Problem.UNAVAILABLE: 503,
}
_HOP_BY_HOP = {
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authentication-info",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "trailers",
    "transfer-encoding",
    "upgrade",
}
_BODILESS = (204, 304)


@dataclass(frozen=True, slots=True)
class Response:
    """A replay or a refusal, for the framework to send."""

    status: int
    headers: Headers
    body: bytes


class ResponseBuffer:
    """Collects a response as it streams past, keeping no more than can be stored."""

    def __init__(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        self.status = status
        self.headers = list(headers)
        self._chunks: list[bytes] = []
        self._size = 0
        self._length = _promised_length(status, self.headers)

    def add(self, chunk: bytes) -> bool:
        """Take a chunk. True means that the client needs no more to see the response as whole."""
        if self._length is not None:
            chunk = chunk[: self._length - self._size]
        self._size += len(chunk)
        if self._size <= RESULT_BYTES:
            self._chunks.append(bytes(chunk))
        else:
            self._chunks.clear()
        return self._size == self._length

    def result(self, ends_by_closing: bool = False) -> Result | None:
        """Return what to store, or None if the body stopped short of its Content-Length.

        A body that `ends_by_closing` is omitted if its content shows that it may have been cut.
        Its status is kept: a service may also finish such a body, and must not run again then.
        """
        if self._length not in (None, self._size):
            return None
        headers = lasting(self.headers)
        result = Result(code=self.status, headers=headers, body=b"".join(self._chunks))
        fits = max(self._size, result.size) <= RESULT_BYTES and len(headers) <= RESULT_HEADERS
        if fits and not (ends_by_closing and self._length is None and _is_broken(result)):
            return result
        return Result(code=self.status, headers=bodiless(headers), omitted=True)


def _is_broken(result: Result) -> bool:
    """Whether a body is not the whole JSON or compressed stream that its headers name."""
    try:
        encoding = header(result.headers, "content-encoding")
        content = codings.decode(result.body, encoding, RESULT_BYTES)
        if bodies.is_json(header(result.headers, "content-type")):
            json.loads(content.decode("utf-8-sig", "replace"), strict=False)
    except (codings.TooLarge, RecursionError):
        return False
    except (codings.Undecodable, ValueError):
        return True
    return False


def problem_response(refusal: Refusal) -> Response:
    problem = refusal.problem
    response = problem_document(
        problem.slug, STATUSES[problem], problem.value, refusal.detail, refusal.retry_after
    )
    if refusal.challenge:
        response.headers.append(("WWW-Authenticate", refusal.challenge))
    return response


def problem_document(
    slug: str, status: int, title: str, detail: str, retry_after: float | None = None
) -> Response:
    # SDKs in Stripe's style take a body that has no `error` for a success, whatever its status.
    error = {"type": _error_type(status), "code": slug, "message": f"{title}. {detail}"}
    problem = {"type": f"urn:semel:problem:{slug}", "title": title, "status": status}
    body = json.dumps(problem | {"detail": detail, "error": error}).encode()
    headers = [
        ("Content-Type", "application/problem+json"),
        ("Content-Length", str(len(body))),
        (PROBLEM_HEADER, slug),
    ]
    if retry_after is not None:
        headers.append(("Retry-After", str(max(1, math.ceil(retry_after)))))
    return Response(status, headers, body)


def _error_type(status: int) -> str:
    if status >= 500:
        return "api_error"
    if status in (409, 422):
        return "idempotency_error"
    return "authentication_error" if status == 401 else "invalid_request_error"


def header(headers: Sequence[tuple[str, str]], name: str) -> str:
    return ",".join([value.strip() for other, value in headers if other.lower() == name])


def without(headers: Headers, names: Collection[str]) -> Headers:
    return [each for each in headers if each[0].lower() not in names]


def lasting(headers: Headers) -> Headers:
    """Return the headers that are still true of a replay."""
    hops = _HOP_BY_HOP
    if named := header(headers, "connection"):
        hops = hops | {name.strip() for name in named.lower().split(",")}
    return [h for h in headers if h[0].lower() not in hops and not is_of_one_exchange(h[0])]


def bodiless(headers: Headers) -> Headers:
    """Return the headers that a replay needs when it has no body."""
    return [h for h in headers if h[0].lower() == "location" or is_cors(h[0])]


def is_cors(name: str) -> bool:
    return name.lower().startswith("access-control-")


def _promised_length(status: int, headers: Headers) -> int | None:
    if status in _BODILESS:
        return 0
    named = {name.lower(): value.strip() for name, value in headers}
    if "x-sendfile" in named or "x-accel-redirect" in named:
        return None  # The length is that of a file which the web server sends.
    length = named.get("content-length", "")
    return int(length) if length.isdecimal() else None
