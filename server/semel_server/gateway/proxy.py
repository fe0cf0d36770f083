"""The ASGI app that the middleware protects: it asks the upstream, and relays the answer."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp
from aiohttp.http import HttpProcessingError

from semel._for_server.http import ENDS_BY_CLOSING, VERDICT, Message
from semel.asgi import Receive, Scope, Send
from semel.limits import RESULT_BYTES
from semel_server.gateway import tunnel
from semel_server.gateway.attempts import begin_forwarding, declared_verdict
from semel_server.gateway.headers import CHUNK_BYTES, RawHeaders, response_headers
from semel_server.gateway.insides.connection import ClientConnection
from semel_server.gateway.insides.pool import take_over
from semel_server.gateway.problems import GatewayProblem, instead_of_upstream
from semel_server.gateway.silence import SilenceLimit
from semel_server.gateway.transit import TRANSIT, Transit
from semel_server.gateway.upstream import NotAnswered, NotSent, Upstream


class CutShort(Exception):
    """The response has begun and cannot be finished, so the client's connection must be cut."""


class Proxy:
    """Forwards one route's requests to the upstream, and relays the responses.

    `SilenceLimit` says what `timeout` and `deadline` bound.
    """

    def __init__(self, upstream: Upstream, timeout: float, deadline: float) -> None:
        self._upstream = upstream
        self._timeout = timeout
        self._deadline = deadline

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transit: Transit = scope[TRANSIT]
        headers = begin_forwarding(transit)
        if transit.attempt and transit.traffic.too_many_late:
            return await _answer(transit, GatewayProblem.BUSY, send, may_have_run=False)
        if transit.arrival.websocket:
            headers = [*headers, (b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
        first = await receive()
        if first["type"] == "http.disconnect":
            return
        silence = SilenceLimit(transit, self._timeout, self._deadline)
        upload = _Upload(first, receive, silence)
        try:
            response = await silence.wait(self._ask(transit, headers, upload))
        except NotSent as error:
            problem, transit.cause = GatewayProblem.UPSTREAM_UNREACHABLE, str(error)
        except NotAnswered as error:
            problem, transit.cause = GatewayProblem.UPSTREAM_FAILED, str(error)
        except TimeoutError:
            problem, transit.cause = GatewayProblem.UPSTREAM_TIMEOUT, "TimeoutError"
        else:
            try:
                if response.status == 101:
                    return await _tunnel(response, transit)
                await _relay(response, transit, upload, silence, send)
                transit.late_status = response.status if transit.late else 0
                return
            finally:
                response.close()  # After a whole response, its connection is back in the pool.
        if not upload.abandoned:
            sent = problem is not GatewayProblem.UPSTREAM_UNREACHABLE
            await _answer(transit, problem, send, may_have_run=sent)

    async def _ask(
        self, transit: Transit, headers: RawHeaders, upload: "_Upload"
    ) -> aiohttp.ClientResponse:
        scope = transit.scope
        response = await self._upstream.send(
            scope["method"],
            scope["raw_path"],
            scope["query_string"],
            headers,
            upload.body(),
            self._timeout,
        )
        switches = response.status == 101 and transit.arrival.websocket
        if not (200 <= response.status <= 599 or switches):
            response.close()
            raise NotAnswered(f"status {response.status}")
        return response


class _Upload:
    """Feeds the client's request body to the upstream call, then watches for its disconnect."""

    abandoned = False
    """The client left in the middle of the body."""

    def __init__(self, first: Message, receive: Receive, silence: SilenceLimit) -> None:
        self._first = first
        self._receive = receive
        self._silence = silence

    def body(self) -> bytes | AsyncIterator[bytes] | None:
        return self._chunks() if self._first.get("more_body") else self._first.get("body") or None

    async def until_client_leaves(self, connection: ClientConnection) -> None:
        if self._first.get("more_body"):  # `receive` may still be in use for the body.
            await connection.lost.wait()
        else:  # The middleware delays the disconnect for a while, so that a result can be stored.
            await self._receive()

    async def _chunks(self) -> AsyncIterator[bytes]:
        message = self._first
        yield message["body"]
        while message.get("more_body"):
            self._silence.pause()
            message = await self._receive()
            self._silence.restart()
            if message["type"] == "http.disconnect":
                self.abandoned = True
                # To return would end the body cleanly, and half of it would pass for whole.
                raise ConnectionAbortedError
            yield message["body"]


async def _relay(
    response: aiohttp.ClientResponse,
    transit: Transit,
    upload: _Upload,
    silence: SilenceLimit,
    send: Send,
) -> None:
    headers, outcomes = response_headers(response.status, response.raw_headers)
    content, length = response.content, response.content_length
    at_hand = content.is_eof() and content.total_bytes <= CHUNK_BYTES
    transit.streams = not at_hand and (length is None or length > CHUNK_BYTES)
    start = _start(response.status, headers, declared_verdict(outcomes))
    if length is None and "chunked" not in response.headers.get("Transfer-Encoding", "").lower():
        start[ENDS_BY_CLOSING] = True
    await send(start)
    if at_hand:
        return await send({"type": "http.response.body", "body": await _read(content, None)})
    watcher = asyncio.create_task(upload.until_client_leaves(transit.connection))
    watcher.add_done_callback(lambda _: response.close())
    try:
        size, counted, more = 0, 0, True
        while more:
            # A stream that nothing protects may be quiet for as long as its client stays.
            chunk = await _read(content, silence if transit.attempt else None)
            more = not content.at_eof()
            size += len(chunk)
            # The middleware keeps a copy, until the response is too large to store.
            if size > RESULT_BYTES:
                transit.share.give_back(counted)
                counted = 0
            elif transit.keyed and size > CHUNK_BYTES:
                await transit.share.take(size - counted)
                counted = size
            await send({"type": "http.response.body", "body": chunk, "more_body": more})
    finally:
        watcher.cancel()


async def _answer(
    transit: Transit, problem: GatewayProblem, send: Send, *, may_have_run: bool
) -> None:
    """Answer in the upstream's place, and tell the middleware what that means for the key."""
    refused, verdict = instead_of_upstream(problem, may_have_run=may_have_run)
    status, headers, body = transit.answer_to(refused)
    await send(_start(status, headers, verdict))
    await send({"type": "http.response.body", "body": body})


def _start(status: int, headers: RawHeaders, verdict: str | None) -> Message:
    return {"type": "http.response.start", "status": status, "headers": headers, VERDICT: verdict}


async def _read(content: aiohttp.StreamReader, silence: SilenceLimit | None) -> bytes:
    try:
        return await (silence.wait(content.readany()) if silence else content.readany())
    except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
        raise CutShort(type(error).__name__) from None


async def _tunnel(response: aiohttp.ClientResponse, transit: Transit) -> None:
    client, taken = transit.connection, take_over(response)
    if taken is None or client.transport.is_closing():
        raise CutShort("the WebSocket closed at once")
    upstream, frames = taken
    transit.status = 101
    try:
        upstream.write(client.switch_protocols(response_headers(101, response.raw_headers)[0]))
        client.transport.write(frames)
        await tunnel.join(client.transport, upstream)
    finally:
        client.cut()
