"""Clients for httpx that give each call an idempotency key, and retry it under that key."""

import hashlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing, closing, contextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import anyio
import httpx

from semel._outbound import RETRY_FOR, LogicalCall, OutboundPolicy, SendOutcome
from semel._supported import require
from semel.model import Span

__all__ = [
    "AsyncIdempotencyClient",
    "AsyncIdempotencyTransport",
    "IdempotencyClient",
    "IdempotencyTransport",
]

require("httpx")
if not hasattr(httpx.Client, "_transport_for_url"):
    raise ImportError(f"Semel cannot see which transport httpx {httpx.__version__} chooses")

_KEY = "Idempotency-Key"
_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
_TRANSIENT_STATUSES = frozenset({408, 429, 502, 503, 504})
_TRANSIENT_ERRORS = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError)

When = Callable[[httpx.Request], bool] | None


class IdempotencyClient(httpx.Client):
    """An `httpx.Client` for a service that honours `Idempotency-Key`. It takes the same options.

    Retries stop `retry_for` seconds after the first failure. `when` takes a request, and narrows
    which ones get a key.
    """

    def __init__(self, *, retry_for: Span = RETRY_FOR, when: When = None, **options: Any) -> None:
        self._policy = OutboundPolicy(retry_for, when)
        super().__init__(**options)

    def _transport_for_url(self, url: httpx.URL) -> httpx.BaseTransport:
        return _KeyedTransport(super()._transport_for_url(url), self._policy)


class AsyncIdempotencyClient(httpx.AsyncClient):
    """`IdempotencyClient` for async code."""

    def __init__(self, *, retry_for: Span = RETRY_FOR, when: When = None, **options: Any) -> None:
        self._policy = OutboundPolicy(retry_for, when)
        super().__init__(**options)

    def _transport_for_url(self, url: httpx.URL) -> httpx.AsyncBaseTransport:
        return _AsyncKeyedTransport(super()._transport_for_url(url), self._policy)


class _KeyedTransport(httpx.BaseTransport):
    """Wraps a transport to give each call a key, and to retry it under that key."""

    def __init__(self, transport: httpx.BaseTransport, policy: OutboundPolicy) -> None:
        self._transport = transport
        self._policy = policy

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if request.method in _SAFE_METHODS or not self._policy.covers(request):
            return self._transport.handle_request(request)
        request.read()  # A stream could be sent only once.
        answer = _ResumedAnswer()
        chunks = self._send(request, answer)
        next(chunks)
        return answer.response(_Body(chunks))

    def _send(
        self, request: httpx.Request, answer: "_ResumedAnswer"
    ) -> Generator[bytes, None, None]:
        """Yields an empty chunk once the answer has begun, and then its body."""
        with _keyed(self._policy, request) as call:
            while True:
                try:
                    with closing(self._transport.handle_request(request)) as response:
                        if (pause := call.pause_after(_outcome_of(response))) is None:
                            assert isinstance(response.stream, httpx.SyncByteStream)
                            yield answer.begin(response)
                            for chunk in response.stream:
                                yield answer.new_part(chunk)
                            return answer.end()
                except _TRANSIENT_ERRORS:
                    if (pause := call.pause_after(SendOutcome(transient=True))) is None:
                        raise
                time.sleep(pause)

    def close(self) -> None:
        self._transport.close()


class _AsyncKeyedTransport(httpx.AsyncBaseTransport):
    def __init__(self, transport: httpx.AsyncBaseTransport, policy: OutboundPolicy) -> None:
        self._transport = transport
        self._policy = policy

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if request.method in _SAFE_METHODS or not self._policy.covers(request):
            return await self._transport.handle_async_request(request)
        await request.aread()
        answer = _ResumedAnswer()
        chunks = self._send(request, answer)
        await anext(chunks)
        return answer.response(_AsyncBody(chunks))

    async def _send(
        self, request: httpx.Request, answer: "_ResumedAnswer"
    ) -> AsyncGenerator[bytes, None]:
        with _keyed(self._policy, request) as call:
            while True:
                try:
                    response = await self._transport.handle_async_request(request)
                    async with aclosing(response):
                        if (pause := call.pause_after(_outcome_of(response))) is None:
                            assert isinstance(response.stream, httpx.AsyncByteStream)
                            yield answer.begin(response)
                            async for chunk in response.stream:
                                yield answer.new_part(chunk)
                            answer.end()
                            return
                except _TRANSIENT_ERRORS:
                    if (pause := call.pause_after(SendOutcome(transient=True))) is None:
                        raise
                await anyio.sleep(pause)

    async def aclose(self) -> None:
        await self._transport.aclose()


class IdempotencyTransport(_KeyedTransport):
    """A transport that acts as `IdempotencyClient` does, for a library that takes no client.

    `transport` does the sending, and has the settings for TLS and proxies.
    """

    def __init__(
        self,
        transport: httpx.BaseTransport | None = None,
        *,
        retry_for: Span = RETRY_FOR,
        when: When = None,
    ) -> None:
        if not isinstance(transport, httpx.BaseTransport | None):
            raise TypeError("transport= must be a blocking transport, such as httpx.HTTPTransport")
        super().__init__(transport or httpx.HTTPTransport(), OutboundPolicy(retry_for, when))


class AsyncIdempotencyTransport(_AsyncKeyedTransport):
    """`IdempotencyTransport` for async code."""

    def __init__(
        self,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        retry_for: Span = RETRY_FOR,
        when: When = None,
    ) -> None:
        if not isinstance(transport, httpx.AsyncBaseTransport | None):
            raise TypeError("transport= must be async, such as httpx.AsyncHTTPTransport")
        super().__init__(transport or httpx.AsyncHTTPTransport(), OutboundPolicy(retry_for, when))


class _ResumedAnswer:
    """Joins the responses to one call into one, when a connection breaks in the middle of a body.

    The replay goes on where the caller had got to, provided that it is the same up to there.
    """

    _first: httpx.Response | None = None

    def __init__(self) -> None:
        self._given, self._given_bytes = hashlib.sha256(), 0

    def begin(self, response: httpx.Response) -> bytes:
        self._first = self._first or response
        if response.status_code != self._first.status_code:
            raise _not_resumed(f"has the status {response.status_code}")
        self._repeated, self._to_skip = hashlib.sha256(), self._given_bytes
        return b""

    def new_part(self, chunk: bytes) -> bytes:
        if self._to_skip:
            old, chunk = chunk[: self._to_skip], chunk[self._to_skip :]
            self._repeated.update(old)
            self._to_skip -= len(old)
            if not self._to_skip and self._repeated.digest() != self._given.digest():
                raise _not_resumed("has another body")
        self._given.update(chunk)
        self._given_bytes += len(chunk)
        return chunk

    def end(self) -> None:
        if self._to_skip:
            raise _not_resumed("has a shorter body")

    def response(self, body: "_Body | _AsyncBody") -> httpx.Response:
        first = self._first
        assert first is not None
        return httpx.Response(
            first.status_code, headers=first.headers, stream=body, extensions=first.extensions
        )


def _not_resumed(difference: str) -> httpx.ProtocolError:
    return httpx.ProtocolError(f"the response broke off, and the answer to its resend {difference}")


class _Body(httpx.SyncByteStream):
    def __init__(self, chunks: Generator[bytes, None, None]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks

    def close(self) -> None:
        self._chunks.close()


class _AsyncBody(httpx.AsyncByteStream):
    def __init__(self, chunks: AsyncGenerator[bytes, None]) -> None:
        self._chunks = chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def aclose(self) -> None:
        await self._chunks.aclose()


@contextmanager
def _keyed(policy: OutboundPolicy, request: httpx.Request) -> Iterator[LogicalCall]:
    """Starts a logical call, and sets its key in the request's headers.

    The key stays on the request, so that a redirect or a resend by its maker carries it too.
    """
    # The host and the query are left out, since a failover or a signature changes them.
    endpoint, given = f"{request.method} {request.url.path}", request.headers.get(_KEY)
    with policy.call(endpoint, lambda: request.url.query + b"\n" + request.content, given) as call:
        request.headers[_KEY] = call.key
        yield call


def _outcome_of(response: httpx.Response) -> SendOutcome:
    status, headers = response.status_code, response.headers
    return SendOutcome(
        succeeded=response.is_success or status == httpx.codes.SEE_OTHER,
        # Such a 409 is how a service that does not name its problem says "in progress".
        transient=status in _TRANSIENT_STATUSES or (status == 409 and "Retry-After" in headers),
        problem=headers.get("Idempotency-Problem", ""),
        replayed=headers.get("Idempotent-Replayed") == "true",
        retry_after=_retry_after(headers),
    )


def _retry_after(headers: httpx.Headers) -> float:
    """Retry-After in seconds. A date counts from the response's `Date`, since clocks differ."""
    text = headers.get("Retry-After", "")
    if text.isdecimal():
        return float(text)
    until, sent = parsedate_tz(text), parsedate_tz(headers.get("Date", ""))
    return mktime_tz(until) - (mktime_tz(sent) if sent else time.time()) if until else 0.0
