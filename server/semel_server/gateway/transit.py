"""One request on its way through the gateway."""

import asyncio
import time
from email.utils import formatdate
from functools import lru_cache

from semel._middleware.http.starlette import Message
from semel.asgi import Receive, Scope, Send
from semel_server.gateway.budget import Share
from semel_server.gateway.connection import CONNECTION, Connection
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
        self.connection: Connection = scope[CONNECTION]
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
        try:
            # For the whole body, so that a trickle cannot keep its part of the budget.
            async with asyncio.timeout_at(self._body_deadline):
                message = await self._receive()
        except TimeoutError:
            raise Refused(GatewayProblem.TOO_SLOW, "It did not arrive in time.") from None
        self._body_bytes += len(message.get("body", b""))
        if not message.get("more_body"):
            self.share.give_back(self.share.size - self._body_bytes)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if self.forwarded:
                return await self._begin(message)
            self._start = message  # It waits for its body, for which there may be no room.
        elif self.forwarded:
            await self._send(message)
        else:
            await self._send_own_body(message)

    async def refuse(self, refused: Refused) -> None:
        status, headers, body = refused.answer()
        if refused.problem is GatewayProblem.TOO_SLOW:
            headers.append((b"connection", b"close"))
        self.problem = refused.problem.slug
        await self._begin({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    def _reserve_body(self) -> None:
        size = self._max_body
        if not self._scope["chunked"]:
            size = min(size, sum(map(int, values(self._scope["headers"], b"content-length"))))
        if not self.share.try_take(size):
            raise NoRoom(GatewayProblem.BUSY, "This attempt did not run. Retry with the same key.")

    async def _begin(self, start: Message) -> None:
        self.status = start["status"]
        headers = start["headers"]
        if not values(headers, b"date"):
            start = {**start, "headers": [*headers, (b"date", _date(int(time.time())))]}
        await self._send(start)

    async def _send_own_body(self, message: Message) -> None:
        """A replay or a refusal. It goes in parts, and so is counted until the client has it."""
        body: bytes = message.get("body", b"")
        if len(body) > CHUNK_BYTES and not self.share.try_take(len(body)):
            raise Refused(GatewayProblem.BUSY, "Its answer is stored. Retry with the same key.")
        if start := self._start:
            self._start = None
            named = dict(start["headers"])
            self.replayed = b"idempotent-replayed" in named
            if not self.replayed:
                self.problem = named.get(b"idempotency-problem", b"").decode()
            await self._begin(start)
        last = max(len(body) - 1, 0) // CHUNK_BYTES * CHUNK_BYTES
        for at in range(0, last, CHUNK_BYTES):
            await self._send({**message, "body": body[at : at + CHUNK_BYTES], "more_body": True})
        await self._send({**message, "body": body[last:]})


@lru_cache(1)
def _date(second: int) -> bytes:
    return formatdate(second, usegmt=True).encode()
