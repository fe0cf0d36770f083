"""One client's HTTP/1.1 connection: uvicorn's protocol, with limits on size and time added."""

import asyncio
import enum
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.server import ServerState

from semel._for_server.http import Message
from semel.asgi import Send
from semel_server.gateway.headers import MAX_HEAD_BYTES, RawHeaders, date_header
from semel_server.gateway.insides.output import CoalescingWriter
from semel_server.gateway.problems import GatewayProblem, Refused
from semel_server.gateway.request_head import asks_for_websocket, check_head, head_too_large
from semel_server.gateway.timings import GatewayTimings

# The key under which a request's scope has its `Arrival`.
ARRIVAL = "semel.arrival"


@dataclass(frozen=True)
class ConnectionLimits:
    """The limits on clients' connections, and what a connection needs to refuse a request.

    `report` is told of each refusal, since the app never sees these requests whole.
    """

    max_connections: int
    client_timeout: float
    timings: GatewayTimings
    report: Callable[[GatewayProblem], None]
    cors_headers: Callable[[Any], RawHeaders]
    """Takes a request's scope, since the request's task may not have started yet."""


@dataclass(slots=True)
class Arrival:
    """The facts about one request that its connection knows and ASGI does not pass on."""

    connection: "ClientConnection"
    cycle: RequestResponseCycle
    websocket: bool
    whole: bool = False

    def sender(self, send: Send) -> Send:
        """uvicorn's `send`, which for an HTTP/1.0 client must not frame a body in chunks."""
        cycle = self.cycle
        if cycle.scope["http_version"] != "1.0":
            return send

        async def send_unframed(message: Message) -> None:
            if message["type"] == "http.response.start":
                cycle.chunked_encoding = False  # uvicorn then reads no length from the headers.
            else:
                cycle.expected_content_length = len(message.get("body", b""))
            await send(message)

        return send_unframed


class _Awaited(enum.Enum):
    """What the client is to send next."""

    REQUEST = enum.auto()
    HEAD = enum.auto()
    BODY = enum.auto()
    # After a WebSocket handshake, which is the connection's last request.
    FRAMES = enum.auto()
    # Its input is thrown away.
    NOTHING = enum.auto()


class ClientConnection(HttpToolsProtocol):
    """Parses one client's requests, and refuses those that are malformed, too large or too slow.

    The gateway calls `sweep` on every connection at intervals.
    """

    def __init__(
        self, config: uvicorn.Config, state: ServerState, bounds: ConnectionLimits
    ) -> None:
        super().__init__(config, state, {})
        self.lost = asyncio.Event()
        self._bounds = bounds
        self._awaited = _Awaited.REQUEST
        self._surplus = False
        self._earlier_cycle: RequestResponseCycle | None = None
        self._declines_upgrade = False
        self._unparsed = 0
        self._early_frames = b""
        # Seconds as sweeps count them, so that a stall of this process is not blamed on a client.
        self._waited = 0.0
        self._unread_for = 0.0
        self._unread = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.output = CoalescingWriter(transport)
        self._surplus = len(self.connections) > self._bounds.max_connections
        if len(self.connections) > 2 * self._bounds.max_connections:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._abandon_requests()
        self.lost.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._awaited is _Awaited.NOTHING:
            return
        if self._awaited is _Awaited.FRAMES:
            return self._keep_frames(data)
        if self._surplus:
            return self._refuse(Refused(GatewayProblem.BUSY, "It has too many connections."))
        self._unset_keepalive_if_required()
        self._unparsed += len(data)
        try:
            while data:
                data = self._parse(data)
            # The parser keeps an unfinished header or trailer to itself, however long.
            if self._unparsed > MAX_HEAD_BYTES:
                raise head_too_large()
        except Refused as refused:
            self._refuse(refused)
        except _EnoughRequests:
            self.cycle.keep_alive = False
            self._expect(_Awaited.NOTHING)

    def _parse(self, data: bytes) -> bytes:
        """Feed data to the parser, and return any that must be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, Refused | _EnoughRequests):
                raise error.__context__ from None
            raise Refused(GatewayProblem.MALFORMED, "It is not valid HTTP/1.1.") from None
        except httptools.HttpParserUpgrade as upgrade:
            rest = data[upgrade.args[0] :]
            if self._declines_upgrade:
                return self._without_upgrade() + rest
            self._expect(_Awaited.FRAMES)
            self._keep_frames(rest)
        return b""

    def _without_upgrade(self) -> bytes:
        """Reset the parser, and return the request's head without `Upgrade`, to parse again.

        The parser skips the body of a request with `Upgrade`, as Java's client sends for h2c.
        """
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([*lines, b"", b""])

    def on_message_begin(self) -> None:
        if self.pipeline:
            # uvicorn would queue any number. The client sends the rest again, as HTTP tells it to.
            raise _EnoughRequests
        super().on_message_begin()
        self._awaited, self._waited = _Awaited.HEAD, 0.0
        self._declines_upgrade = False

    def on_header(self, name: bytes, value: bytes) -> None:
        # uvicorn would add trailers to the headers, past the proxy that vouches for those.
        if self._awaited is _Awaited.HEAD:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        method, version = self.parser.get_method(), self.parser.get_http_version()
        self.url = check_head(method, self.url, version, self.headers)
        upgrades = self.parser.should_upgrade()
        if upgrades and not asks_for_websocket(method, self.headers):
            self._declines_upgrade = True
            return
        if version == "1.0":
            self.expect_100_continue = False  # It would take that for the response.
        self._earlier_cycle = self.cycle if self._answering else None
        super().on_headers_complete()
        scope: Any = self.scope
        scope[ARRIVAL] = self._arrival = Arrival(self, self.cycle, upgrades)
        self.cycle.transport = self.output  # type: ignore[assignment]
        if upgrades:
            self.cycle.keep_alive = False
        self._expect(_Awaited.BODY)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._unparsed = 0
        if not self.cycle.response_complete:  # or else a refused body could go on for ever
            self._waited = 0.0

    def on_message_complete(self) -> None:
        if not self._declines_upgrade:
            super().on_message_complete()
            self._arrival.whole = True
            self._expect(_Awaited.REQUEST)

    def sweep(self, seconds: float) -> None:
        """Count `seconds` against a client that is not sending, or not reading."""
        bounds = self._bounds
        unread, before = self.transport.get_write_buffer_size(), self._unread
        self._unread = unread
        self._unread_for = self._unread_for + seconds if 0 < unread == before else 0.0
        if self._unread_for > bounds.client_timeout:
            return self.transport.abort()
        if self._answering and (
            self._awaited is not _Awaited.BODY
            or self.flow.read_paused
            or self.cycle.waiting_for_100_continue
        ):
            self._waited = 0.0
            return
        self._waited += seconds
        if self._awaited is _Awaited.NOTHING:
            patience = bounds.timings.linger
        elif self._awaited is _Awaited.REQUEST and self.cycle is not None:
            crowded = len(self.connections) > 0.9 * bounds.max_connections
            timings = bounds.timings
            patience = timings.client_idle_when_crowded if crowded else timings.client_idle
        else:
            patience = bounds.client_timeout
        if self._waited > patience:
            if self._awaited is _Awaited.HEAD or self._answering:
                self._refuse(Refused(GatewayProblem.TOO_SLOW, "It did not arrive in time."))
            else:
                self.transport.close()

    def cut(self) -> None:
        """Close in the middle of a response, which is how HTTP says that it is not whole."""
        self._abandon_requests()
        self._expect(_Awaited.NOTHING)
        if self.cycle.scope["http_version"] != "1.0" or self.transport.is_closing():
            return self.transport.close()
        # Here a clean close is how a whole response ends, so only a reset says otherwise.
        with suppress(OSError):
            raw = self.transport.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()

    def switch_protocols(self, headers: RawHeaders) -> bytes:
        """Accept the WebSocket, and return what the client sent ahead of that."""
        upgrade = [(b"connection", b"upgrade"), (b"upgrade", b"websocket")]
        self.transport.write(_head(101, [*headers, *upgrade]))
        return self._early_frames

    @property
    def _answering(self) -> bool:
        cycle = self.cycle
        return cycle is not None and not (cycle.response_complete or cycle.disconnected)

    def _expect(self, awaited: _Awaited) -> None:
        self._awaited, self._waited, self._unparsed = awaited, 0.0, 0

    def _keep_frames(self, data: bytes) -> None:
        """Buffer the WebSocket frames that arrive before the upstream has accepted the upgrade.

        If they were passed on sooner, the upstream could read them as requests.
        """
        self._early_frames += data
        if len(self._early_frames) > MAX_HEAD_BYTES:
            self.cut()

    def _abandon_requests(self) -> None:
        for cycle in (self._earlier_cycle, self.cycle):
            if cycle is not None and not cycle.response_complete:
                cycle.disconnected = True
                cycle.message_event.set()

    def _refuse(self, refused: Refused) -> None:
        """Send a refusal and read no more, or only close if it could pass for another answer."""
        if self._answering:
            if self._awaited is not _Awaited.BODY:
                # An earlier request is owed its answer, and this one's could be taken for it.
                self.cycle.keep_alive = False
                return self._expect(_Awaited.NOTHING)
            if self.pipeline or self.cycle.response_started:
                return self.cut()
        elif self._awaited is _Awaited.BODY:
            return self.cut()  # It has had its answer.
        has_head = self._awaited is _Awaited.BODY
        cors = self._bounds.cors_headers(self.cycle.scope) if has_head else []
        self._abandon_requests()
        self._expect(_Awaited.NOTHING)
        self._bounds.report(refused.problem)
        status, headers, body = refused.answer(cors, closing=True)
        if not self.transport.is_closing():
            self.transport.write(_head(status, [*headers, date_header()]) + body)


class _EnoughRequests(Exception):
    """Stops the parser at a request that this connection will not serve."""


def _head(status: int, headers: RawHeaders) -> bytes:
    return b"".join([STATUS_LINE[status], *(b"%s: %s\r\n" % header for header in headers), b"\r\n"])
