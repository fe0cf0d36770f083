"""The ASGI app that the middleware protects: it asks the upstream, and relays the answer."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
from aiohttp.http import HttpProcessingError

import semel
from semel._for_server import downstream_key
from semel._for_server.http import VERDICT, Message
from semel.asgi import Receive, Scope, Send
from semel.limits import RESULT_BYTES
from semel_server.gateway import tunnel
from semel_server.gateway.connection import Connection
from semel_server.gateway.headers import RawHeaders, response_headers
from semel_server.gateway.problems import GatewayProblem, Refused
from semel_server.gateway.transit import TRANSIT, Transit
from semel_server.gateway.upstream import CHUNK_BYTES, NotAnswered, NotSent, Upstream

log = logging.getLogger(__name__)

# What `semel.current().downstream_key` takes to give the value of Semel-Downstream-Key.
DOWNSTREAM_STEP = "upstream"

_OUTCOMES = {b"store": "store", b"retryable": "retryable", b"unknown": "unknown"}
_MAY_HAVE_RUN = "The request may have taken effect."


class CutShort(Exception):
    """The response has begun and cannot be finished, so the client's connection must be cut."""


class Proxy:
    """Each route has one. `timeout` is how long the upstream may stay silent."""

    def __init__(self, upstream: Upstream, timeout: float, deadline: float = 900) -> None:
        self._upstream = upstream
        self._deadline = deadline
        self._timeout = timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transit: Transit = scope[TRANSIT]
        transit.forwarded = True
        headers: RawHeaders = scope["headers"]
        with suppress(LookupError):
            if (work := semel.current()).protected:
                transit.attempt = work.attempt
                headers = [*headers, *_attempt_headers(work)]
        if transit.arrival.websocket:
            headers = [*headers, (b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
        first = await receive()
        if first["type"] == "http.disconnect":
            return
        upload = _Upload(first, receive, self._timeout)
        try:
            response = await self._ask(scope, headers, upload)
        except NotSent as error:
            problem, verdict, cause = GatewayProblem.UPSTREAM_UNREACHABLE, "no-handler", str(error)
        except NotAnswered as error:
            problem, verdict, cause = GatewayProblem.UPSTREAM_FAILED, "unknown", str(error)
        except TimeoutError:
            problem, verdict, cause = GatewayProblem.UPSTREAM_TIMEOUT, "unknown", ""
        else:
            try:
                if response.status == 101:
                    return await _tunnel(response, transit)
                return await self._relay(response, transit, upload, send)
            finally:
                response.close()  # After a whole response, its connection is back in the pool.
        if upload.abandoned:
            return
        transit.problem, transit.cause = problem.slug, cause
        detail = _MAY_HAVE_RUN if verdict == "unknown" else "This attempt did not run."
        status, headers, body = Refused(problem, detail).answer()
        await send(_start(status, headers, verdict))
        await send({"type": "http.response.body", "body": body})

    async def _ask(
        self, scope: Scope, headers: RawHeaders, upload: "_Upload"
    ) -> aiohttp.ClientResponse:
        try:
            async with asyncio.timeout(self._timeout) as upload.silence:
                response = await self._upstream.send(
                    scope["method"],
                    scope["raw_path"],
                    scope["query_string"],
                    headers,
                    upload.body(),
                    self._timeout,
                )
        finally:
            upload.silence = None
        switches = response.status == 101 and scope[TRANSIT].arrival.websocket
        if not (200 <= response.status <= 599 or switches):
            response.close()
            raise NotAnswered(f"status {response.status}")
        return response

    async def _relay(
        self, response: aiohttp.ClientResponse, transit: Transit, upload: "_Upload", send: Send
    ) -> None:
        headers, outcomes = response_headers(response.status, response.raw_headers)
        content, length = response.content, response.content_length
        at_hand = content.is_eof() and content.total_bytes <= CHUNK_BYTES
        transit.streams = not at_hand and (length is None or length > CHUNK_BYTES)
        await send(_start(response.status, headers, _verdict(outcomes)))
        if at_hand:
            return await send({"type": "http.response.body", "body": await _read(content, None)})
        # A stream that nothing protects may be quiet for as long as its client stays.
        timeout = self._timeout if transit.attempt else None
        watcher = asyncio.create_task(upload.until_client_leaves(transit.connection))
        watcher.add_done_callback(lambda _: response.close())
        try:
            size, more = 0, True
            while more:
                chunk = await _read(content, timeout)
                more = not content.at_eof()
                if transit.keyed and size <= CHUNK_BYTES < size + len(chunk):
                    # The middleware keeps a copy, until the response is too large to store.
                    await transit.share.take(min(length or RESULT_BYTES, RESULT_BYTES))
                size += len(chunk)
                await send({"type": "http.response.body", "body": chunk, "more_body": more})
        finally:
            watcher.cancel()


class _Upload:
    """The request's body, and after it the news that the client has left."""

    silence: asyncio.Timeout | None = None
    """Runs while the upstream is waited for, and not while the client is."""
    abandoned = False

    def __init__(self, first: Message, receive: Receive, timeout: float) -> None:
        self._first = first
        self._receive = receive
        self._timeout = timeout

    def body(self) -> bytes | AsyncIterator[bytes] | None:
        return self._chunks() if self._first.get("more_body") else self._first.get("body") or None

    async def until_client_leaves(self, connection: Connection) -> None:
        if self._first.get("more_body"):  # `receive` may still be in use for the body.
            await connection.lost.wait()
        else:  # The middleware keeps this news back for a while, so that a result can be stored.
            await self._receive()

    async def _chunks(self) -> AsyncIterator[bytes]:
        message, loop = self._first, asyncio.get_running_loop()
        yield message["body"]
        while message.get("more_body"):
            self._allow(None)
            message = await self._receive()
            self._allow(loop.time() + self._timeout)
            if message["type"] == "http.disconnect":
                self.abandoned = True
                # To return would end the body cleanly, and half of it would pass for whole.
                raise ConnectionAbortedError
            yield message["body"]

    def _allow(self, deadline: float | None) -> None:
        if self.silence and not self.silence.expired():
            self.silence.reschedule(deadline)


def _attempt_headers(work: semel.Work) -> RawHeaders:
    # Asking `work` would say that the upstream has used the key, and then even its 401 would hold.
    key = downstream_key(work.namespace, work.scope, work.key, DOWNSTREAM_STEP)
    return [
        (b"semel-attempt", b"%d" % work.attempt),
        (b"semel-previous-unknown", b"true" if work.previous_unknown else b"false"),
        (b"semel-downstream-key", key.encode()),
    ]


def _verdict(outcomes: list[bytes]) -> str | None:
    if not outcomes:
        return None
    verdict = _OUTCOMES.get(b",".join({outcome.lower() for outcome in outcomes}))
    if verdict is None:
        log.warning("bad_semel_outcome", extra={"allowed": list(_OUTCOMES.values())})
    return verdict or "unknown"


def _start(status: int, headers: RawHeaders, verdict: str | None) -> Message:
    return {"type": "http.response.start", "status": status, "headers": headers, VERDICT: verdict}


async def _read(content: aiohttp.StreamReader, timeout: float | None) -> bytes:
    try:
        if timeout is None:
            return await content.readany()
        async with asyncio.timeout(timeout):
            return await content.readany()
    except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
        raise CutShort(type(error).__name__) from None


class _Frames(bytearray):
    """Collects, as aiohttp's parser would, what the upstream sent right behind its handshake."""

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.extend(data)
        return False, b""

    def feed_eof(self) -> None:
        pass


async def _tunnel(response: aiohttp.ClientResponse, transit: Transit) -> None:
    client, connection = transit.connection, response.connection
    protocol = connection.protocol if connection else None
    if protocol is None or protocol.transport is None or client.transport.is_closing():
        raise CutShort("the WebSocket closed at once")
    frames, upstream = _Frames(), protocol.transport
    protocol.set_parser(frames, None)
    transit.status = 101
    try:
        upstream.write(client.switch_protocols(response_headers(101, response.raw_headers)[0]))
        client.transport.write(frames)
        await tunnel.join(client.transport, upstream)
    finally:
        client.cut()
