"""Transports for httpx that give each call an idempotency key, and retry it under that key."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
import httpx

from semel._outbound import RETRY_FOR, Answer, LogicalCall, Sender
from semel.model import Span

__all__ = ["AsyncIdempotencyTransport", "IdempotencyTransport"]

_KEY = "Idempotency-Key"
_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
_TRANSIENT_STATUSES = frozenset({408, 502, 503, 504})
_TRANSIENT_ERRORS = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError)


class IdempotencyTransport(httpx.BaseTransport):
    """For `httpx.Client(transport=...)`, towards a service that honours `Idempotency-Key`.

    `transport` does the sending. Retries stop `retry_for` seconds after the first failure. `when`
    takes a request, and narrows which ones get a key.
    """

    def __init__(
        self,
        transport: httpx.BaseTransport | None = None,
        *,
        retry_for: Span = RETRY_FOR,
        when: Callable[[httpx.Request], bool] | None = None,
    ) -> None:
        if not isinstance(transport, httpx.BaseTransport | None):
            raise TypeError("transport= must be a blocking transport, such as httpx.HTTPTransport")
        self._sender = Sender(retry_for, when)
        self._transport = transport or httpx.HTTPTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        if request.method in _SAFE_METHODS or not self._sender.covers(request):
            return self._transport.handle_request(request)
        request.read()  # A stream could be sent only once.
        with _keyed(self._sender, request) as call:
            while True:
                try:
                    response = self._exchange(request)
                except _TRANSIENT_ERRORS:
                    if (pause := call.pause_after(Answer(transient=True))) is None:
                        raise
                else:
                    if (pause := call.pause_after(_answer(response))) is None:
                        return response
                time.sleep(pause)

    def _exchange(self, request: httpx.Request) -> httpx.Response:
        response = self._transport.handle_request(request)
        assert isinstance(response.stream, httpx.SyncByteStream)
        try:
            return _whole(response, b"".join(response.stream))
        finally:
            response.close()

    def close(self) -> None:
        self._transport.close()


class AsyncIdempotencyTransport(httpx.AsyncBaseTransport):
    """`IdempotencyTransport` for `httpx.AsyncClient`."""

    def __init__(
        self,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        retry_for: Span = RETRY_FOR,
        when: Callable[[httpx.Request], bool] | None = None,
    ) -> None:
        if not isinstance(transport, httpx.AsyncBaseTransport | None):
            raise TypeError("transport= must be async, such as httpx.AsyncHTTPTransport")
        self._sender = Sender(retry_for, when)
        self._transport = transport or httpx.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if request.method in _SAFE_METHODS or not self._sender.covers(request):
            return await self._transport.handle_async_request(request)
        await request.aread()
        with _keyed(self._sender, request) as call:
            while True:
                try:
                    response = await self._exchange(request)
                except _TRANSIENT_ERRORS:
                    if (pause := call.pause_after(Answer(transient=True))) is None:
                        raise
                else:
                    if (pause := call.pause_after(_answer(response))) is None:
                        return response
                await anyio.sleep(pause)

    async def _exchange(self, request: httpx.Request) -> httpx.Response:
        response = await self._transport.handle_async_request(request)
        assert isinstance(response.stream, httpx.AsyncByteStream)
        try:
            return _whole(response, b"".join([chunk async for chunk in response.stream]))
        finally:
            await response.aclose()

    async def aclose(self) -> None:
        await self._transport.aclose()


@contextmanager
def _keyed(sender: Sender, request: httpx.Request) -> Iterator[LogicalCall]:
    """The key stays on the request, so that a redirect or a resend by its maker carries it too."""
    # The host and the query are left out, since a failover or a signature changes them.
    endpoint, given = f"{request.method} {request.url.path}", request.headers.get(_KEY)
    with sender.call(endpoint, lambda: request.url.query + b"\n" + request.content, given) as call:
        request.headers[_KEY] = call.key
        yield call


def _whole(response: httpx.Response, body: bytes) -> httpx.Response:
    """The body is read inside the retries, because a connection can break in the middle of it."""
    return httpx.Response(
        response.status_code,
        headers=response.headers,
        stream=httpx.ByteStream(body),
        extensions=response.extensions,
    )


def _answer(response: httpx.Response) -> Answer:
    status, headers = response.status_code, response.headers
    retry_after = headers.get("Retry-After", "")
    return Answer(
        succeeded=response.is_success or status == httpx.codes.SEE_OTHER,
        # Such a 409 is how a service that does not name its problem says "in progress".
        transient=status in _TRANSIENT_STATUSES or (status == 409 and bool(retry_after)),
        problem=headers.get("Idempotency-Problem", ""),
        replayed=headers.get("Idempotent-Replayed") == "true",
        retry_after=float(retry_after) if retry_after.isdecimal() else 0.0,
    )
