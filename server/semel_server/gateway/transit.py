"""One HTTP request on its way through the gateway."""

import asyncio
from collections.abc import Callable

from semel._for_server.http import Message, Problem, Refusal
from semel.asgi import Receive, Scope, Send
from semel_server.gateway.exchange import Exchange, Traffic
from semel_server.gateway.headers import CHUNK_BYTES, RawHeaders, date_header
from semel_server.gateway.insides.connection import Arrival, ClientConnection
from semel_server.gateway.problems import GatewayProblem, Refused
from semel_server.gateway.route_settings import ProtectionSettings

# The key under which a request's scope has its transit.
TRANSIT = "semel.transit"


class Transit(Exchange):
    """One HTTP request's `receive` and `send`, which limit what the middleware buffers.

    `GatewayApp` makes one for each request. `report` logs what has been noted on it.
    """

    streams = False
    """The response's headers go out at once. Or else they wait for its first bytes, so that a
    client sees the status of a short response only once it is stored."""
    status: int
    _body_deadline: float | None = None
    _uncounted: Message | None = None
    _start: Message | None = None
    _dismissal: "asyncio.Task[None] | None" = None

    def __init__(
        self,
        scope: Scope,
        arrival: Arrival,
        receive: Receive,
        send: Send,
        traffic: Traffic,
        protection: ProtectionSettings,
        cors_headers: Callable[[Scope], RawHeaders],
        report: Callable[["Transit"], None],
    ) -> None:
        super().__init__(traffic, scope["method"], scope["headers"])
        self.scope = scope
        self.arrival = arrival
        self.connection: ClientConnection = self.arrival.connection
        self._receive = receive
        self._send: Send = self.arrival.sender(send)
        self._protection = protection
        self._cors_headers = cors_headers
        self._report = report

    @property
    def keyed(self) -> bool:
        return self._body_deadline is not None

    @property
    def late(self) -> bool:
        return self._dismissal is not None

    async def receive(self) -> Message:
        if self.forwarded:
            message, self._uncounted = self._uncounted, None
            return message or await self._receive()
        if self._body_deadline is None:
            self._body_deadline = asyncio.get_running_loop().time() + self.traffic.client_timeout
        message = await (self._receive() if self.arrival.whole else self._receive_in_time())
        if self.share.try_take(len(message.get("body", b""))):
            return message
        if self._protection.observe:
            # The middleware counts its own kind of refusal, and passes the request on.
            self._uncounted = message
            raise Refusal(Problem.UNAVAILABLE, "The gateway's memory is full.")
        raise Refused(GatewayProblem.BUSY, "This attempt did not run. Retry with the same key.")

    async def send(self, message: Message) -> None:
        if self._dismissal is None:
            await self._deliver(message)

    def answer_to(self, refused: Refused) -> tuple[int, RawHeaders, bytes]:
        """The status, headers and body of one of the gateway's own answers."""
        self.problem = refused.problem.slug
        return refused.answer(self._cors_headers(self.scope))

    async def refuse(self, refused: Refused) -> None:
        """Answer with a problem, or cut a response that has begun."""
        if not self.late:
            await self._refuse(refused)

    def cut(self, cause: str) -> None:
        self.cause = cause
        if not self.late:  # or else its connection may serve another request by now
            self.connection.cut()

    def dismiss_client(self, refused: Refused) -> None:
        self.traffic.late.add(self)
        self._dismissal = asyncio.create_task(self._refuse(refused))
        self._dismissal.add_done_callback(lambda _: self._report(self))

    async def close(self) -> None:
        self.share.give_back(self.share.size)
        if self._dismissal is None:
            self._report(self)
        else:
            self.traffic.late.discard(self)
            await self._dismissal

    async def _refuse(self, refused: Refused) -> None:
        if self.status:
            self.cause = refused.problem.slug
            return self.connection.cut()
        status, headers, body = self.answer_to(refused)
        await self._deliver({"type": "http.response.start", "status": status, "headers": headers})
        await self._deliver({"type": "http.response.body", "body": body})

    async def _deliver(self, message: Message) -> None:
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

    async def _receive_in_time(self) -> Message:
        """Receive the next part of the body, or raise Refused at the body's deadline.

        The limit is for the whole body, so that a trickle cannot keep its part of the budget.
        """
        try:
            async with asyncio.timeout_at(self._body_deadline):
                return await self._receive()
        except TimeoutError:
            raise Refused(GatewayProblem.TOO_SLOW, "It did not arrive in time.") from None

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
        return {**start, "headers": [*start["headers"], date_header()]}

    async def _send_large_replay(self, body: bytes) -> None:
        """Send a replay in parts, so that it counts against the budget until the client has it."""
        if not self.share.try_take(len(body)):
            raise Refused(GatewayProblem.BUSY, "Its answer is stored. Retry with the same key.")
        for at in range(0, len(body), CHUNK_BYTES):
            part, more = body[at : at + CHUNK_BYTES], at + CHUNK_BYTES < len(body)
            await self._deliver({"type": "http.response.body", "body": part, "more_body": more})
