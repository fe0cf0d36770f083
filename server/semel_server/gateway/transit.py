"""One request on its way through the gateway."""

import asyncio
import time
from email.utils import formatdate
from functools import lru_cache

from semel._for_server.http import Message
from semel.asgi import Receive, Scope, Send
from semel_server.gateway.budget import Share
from semel_server.gateway.connection import ARRIVAL, Arrival
from semel_server.gateway.headers import values
from semel_server.gateway.problems import GatewayProblem, Refused
from semel_server.gateway.upstream import CHUNK_BYTES

# The key under which a request's scope has its transit.
TRANSIT = "semel.transit"


class NoRoom(Refused):
    """The budget cannot take a request's body, of which nothing has been read."""


class Transit:
    """Stands between the client and the middleware, to bound what the middleware buffers.

    `GatewayApp` makes one for each request, and logs what it and `Proxy` have noted on it.
    """

    forwarded = False
    """The request has reached `Proxy`. Until then, whatever is read or sent is held whole."""
    attempt = 0
    """Not 0 if the upstream runs under a key."""
    streams = False
    """The response's headers go out at once. Or else they wait for its first bytes, so that a
    client sees the status of a short response only once it is stored."""
    status = 0
    replayed = False
    problem = ""
    cause = ""
    _body_deadline: float | None = None
    _body_bytes = 0
    _start: Message | None = None

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        share: Share,
        max_body: int,
        client_timeout: float,
    ) -> None:
        self.arrival: Arrival = scope[ARRIVAL]
        self.connection = self.arrival.connection
        self.share = share
        self._scope = scope
        self._receive = receive
        self._send = send
        self._max_body = max_body
        self._client_timeout = client_timeout

    @property
    def keyed(self) -> bool:
        """The middleware has taken the request, and so records its response, even to observe."""
        return self._body_deadline is not None

    async def receive(self) -> Message:
        if self.forwarded:
            return await self._receive()
        if self._body_deadline is None:
            self._reserve_body()
            self._body_deadline = asyncio.get_running_loop().time() + self._client_timeout
        message = await (self._receive() if self.arrival.whole else self._receive_in_time())
        self._body_bytes += len(message.get("body", b""))
        if not message.get("more_body"):
            self.share.give_back(self.share.size - self._body_bytes)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            if self.streams:
                await self._send(self._take_start())
            return
        body: bytes = message.get("body", b"")
        if not self.forwarded and len(body) > CHUNK_BYTES:
            return await self._send_large_replay(body)
        if self._start is None:
            return await self._send(message)
        with self.connection.output:
            await self._send(self._take_start())
            await self._send(message)

    async def refuse(self, refused: Refused) -> None:
        status, headers, body = refused.answer()
        if refused.problem is GatewayProblem.TOO_SLOW:
            headers.append((b"connection", b"close"))
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        await self.send({"type": "http.response.body", "body": body})

    async def _receive_in_time(self) -> Message:
        """The limit is for the whole body, so that a trickle cannot keep its part of the budget."""
        try:
            async with asyncio.timeout_at(self._body_deadline):
                return await self._receive()
        except TimeoutError:
            raise Refused(GatewayProblem.TOO_SLOW, "It did not arrive in time.") from None

    def _reserve_body(self) -> None:
        size = self._max_body
        if not self.arrival.chunked:
            size = min(size, sum(map(int, values(self._scope["headers"], b"content-length"))))
        if not self.share.try_take(size):
            raise NoRoom(GatewayProblem.BUSY, "This attempt did not run. Retry with the same key.")

    def _take_start(self) -> Message:
        assert self._start is not None
        start, self._start = self._start, None
        self.status, named = start["status"], dict(start["headers"])
        if not self.forwarded:
            self.replayed = b"idempotent-replayed" in named
            if not self.replayed:
                self.problem = named.get(b"idempotency-problem", b"").decode()
        if b"date" in named:
            return start
        return {**start, "headers": [*start["headers"], (b"date", _date(int(time.time())))]}

    async def _send_large_replay(self, body: bytes) -> None:
        """In parts, so that it is counted until the client has taken it."""
        if not self.share.try_take(len(body)):
            raise Refused(GatewayProblem.BUSY, "Its answer is stored. Retry with the same key.")
        for at in range(0, len(body), CHUNK_BYTES):
            part, more = body[at : at + CHUNK_BYTES], at + CHUNK_BYTES < len(body)
            await self.send({"type": "http.response.body", "body": part, "more_body": more})


@lru_cache(1)
def _date(second: int) -> bytes:
    return formatdate(second, usegmt=True).encode()
