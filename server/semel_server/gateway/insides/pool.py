"""An aiohttp client that passes bytes unchanged: no cookies, decompression or added headers."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Iterable
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from multidict import CIMultiDict
from yarl import URL

from semel_server.gateway.headers import CHUNK_BYTES, MAX_HEAD_BYTES, MAX_HEADERS
from semel_server.gateway.insides import require

Body = bytes | AsyncIterator[bytes] | None

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_INTERIM = re.compile(rb"HTTP/\S+ 1(?!01)")
_LENGTH = re.compile(rb"\ncontent-length:([^\n]*)", re.IGNORECASE)
_NEVER_ADDED = frozenset(("Accept", "Accept-Encoding", "Content-Type", "User-Agent"))


class Pool:
    """Sends each request once, over aiohttp's pool of connections.

    It has no `ClientSession`, which would keep cookies and send some requests a second time.
    """

    def __init__(self, tls: ssl.SSLContext | None, idle: float) -> None:
        loop = self._loop = asyncio.get_running_loop()
        require(
            "aiohttp",
            ResponseHandler(loop),
            "transport close force_close set_parser set_response_params data_received",
        )
        require("aiohttp", aiohttp.ClientRequest, "send")
        require("aiohttp", aiohttp.ClientResponse, "start connection")
        connector: Any = aiohttp.TCPConnector(limit=0, ssl=tls or True, keepalive_timeout=idle)
        require("aiohttp", connector, "_factory connect")
        connector._factory = partial(_UpstreamProtocol, loop=loop)
        self._connector: aiohttp.TCPConnector = connector

    def request(
        self, method: str, url: URL, headers: CIMultiDict[str], body: Body
    ) -> aiohttp.ClientRequest:
        """Give it the target and headers decoded as Latin-1, and the same bytes are sent."""
        return _UpstreamRequest(
            method,
            url,
            headers=headers,
            skip_auto_headers=_NEVER_ADDED,
            data=body,
            loop=self._loop,
        )

    def connect(
        self, request: aiohttp.ClientRequest, timeout: aiohttp.ClientTimeout
    ) -> Awaitable[Connection]:
        return self._connector.connect(request, [], timeout)

    async def close(self) -> None:
        await self._connector.close()


async def send(request: aiohttp.ClientRequest, connection: Connection) -> aiohttp.ClientResponse:
    """Send a request, and return once the response's headers are in."""
    protocol = connection.protocol
    assert protocol is not None
    protocol.set_response_params(
        skip_payload=request.method == "HEAD",
        read_until_eof=True,
        auto_decompress=False,
        read_bufsize=CHUNK_BYTES,
        max_field_size=MAX_HEAD_BYTES,
        max_headers=MAX_HEADERS,
    )
    response = None
    try:
        response = await request.send(connection)
        await response.start(connection)
    except BaseException:
        if response is not None:
            response.close()
        connection.close()
        raise
    # Servers such as uvicorn close a connection unannounced once a handler has raised. A request
    # that took it just then would look as if it might have run, and its key would be held.
    if response.status >= 500:
        if response.connection is None:  # The whole response is in, and so it is in the pool.
            protocol.close()
        else:
            protocol.force_close()
    return response


def take_over(response: aiohttp.ClientResponse) -> tuple[asyncio.Transport, bytes] | None:
    """After a 101, return the upstream's transport and what came behind the handshake."""
    protocol = response.connection.protocol if response.connection else None
    if protocol is None or (transport := protocol.transport) is None:
        return None
    frames = _Frames()
    protocol.set_parser(frames, None)
    return transport, bytes(frames)


class _Frames(bytearray):
    """Stands in for aiohttp's WebSocket parser, and only collects."""

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.extend(data)
        return False, b""

    def feed_eof(self) -> None:
        pass


class _UpstreamRequest(aiohttp.ClientRequest):
    async def send(self, conn: Connection) -> aiohttp.ClientResponse:
        protocol: Any = conn.protocol
        text = "".join([self.url.raw_path_qs, *self.headers.values()])
        if not text.isascii() and protocol.transport is not None:
            protocol.transport = _Latin1Head(protocol)
        return await super().send(conn)


class _Latin1Head:
    """Stands in for a transport until a request's head is written, since aiohttp writes UTF-8."""

    def __init__(self, protocol: ResponseHandler) -> None:
        self._protocol = protocol
        self._transport: Any = protocol.transport

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._protocol.transport = self._transport
        head, end, body = bytes(data).partition(b"\r\n\r\n")
        self._transport.write(head.decode().encode("latin-1") + end + body)

    def writelines(self, chunks: Iterable[bytes]) -> None:
        self.write(b"".join(chunks))


class _UpstreamProtocol(ResponseHandler):
    """Merges equal Content-Length headers, as RFC 9110 allows and aiohttp's parser does not."""

    _unfinished_head: bytes | None = None
    """None once the head of the final response has gone to the parser."""

    def set_response_params(self, **params: Any) -> None:
        self._unfinished_head = b""
        super().set_response_params(**params)

    def data_received(self, data: bytes) -> None:
        if self._unfinished_head is None:
            return super().data_received(data)
        heads, rest = b"", self._unfinished_head + data
        self._unfinished_head = None
        while end := _END_OF_HEAD.search(rest):
            head, rest = rest[: end.end()], rest[end.end() :]
            heads += _with_one_length(head)
            if not _INTERIM.match(head):
                break
        else:
            if b"HTTP/".startswith(rest[:5]) and len(rest) <= MAX_HEAD_BYTES:
                self._unfinished_head, rest = rest, b""
        super().data_received(heads + rest)


def _with_one_length(head: bytes) -> bytes:
    lengths = b",".join(_LENGTH.findall(head)).split(b",")
    if len(lengths) == 1 or len({length.strip() for length in lengths}) > 1:
        return head  # The parser refuses lengths that differ.
    others = _LENGTH.sub(b"", head).rstrip(b"\r\n")
    return b"%s\r\nContent-Length: %s\r\n\r\n" % (others, lengths[0].strip())
