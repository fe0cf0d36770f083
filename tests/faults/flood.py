"""Just enough of an HTTP/2 client to send unary gRPC calls faster than a server can answer.

On a small machine, making the calls through grpcio would take the processor from the server that
is being measured.
"""

import asyncio
import re
import struct
from collections import deque
from collections.abc import Callable
from typing import cast

import grpc

# Gets the response's bytes, or else the name of the status.
OnReply = Callable[[bytes | str], None]

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_HEADER_TABLE_SIZE, _INITIAL_WINDOW_SIZE = 1, 4
_FIRST_WINDOW, _LARGEST_WINDOW = 65_535, 2**31 - 1
_LARGEST_FRAME = 16_384
# The status that gRPC gives a call whose stream is reset with each of these codes.
_RESETS = {7: "UNAVAILABLE", 8: "CANCELLED", 11: "RESOURCE_EXHAUSTED"}
_STATUSES = {code.value[0]: code.name for code in grpc.StatusCode}
_STATUS_HEADER = re.compile(rb"grpc-status[\x01\x02](\d+)")
_frame_header = struct.Struct("!IBI")


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _frame_header.pack(len(payload) << 8 | kind, flags, stream) + payload


def call_headers(method: str, timeout: float) -> bytes:
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": f"/semel.v1.IdempotencyService/{method}",
        ":authority": "semel",
        "content-type": "application/grpc",
        "te": "trailers",
        "grpc-timeout": f"{timeout * 1000:.0f}m",
    }
    return b"".join(
        b"\0%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())
        for name, value in headers.items()
    )


class Connection(asyncio.Protocol):
    """A request must fit in the window with which every stream starts."""

    def __init__(self) -> None:
        self._stream = -1
        self._window = _FIRST_WINDOW
        self._unsent: deque[tuple[bytes, bytes, OnReply]] = deque()
        self._open: dict[int, OnReply] = {}
        self._bodies: dict[int, list[bytes]] = {}
        self._input = b""
        self._pong = asyncio.Event()

    def call(self, headers: bytes, request: bytes, on_reply: OnReply) -> None:
        message = len(request).to_bytes(5) + request
        assert len(message) <= _FIRST_WINDOW
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append((headers, message, on_reply))

    async def until_received(self) -> None:
        """Returns once the server's gRPC core has read every call so far."""
        while self._unsent:
            await asyncio.sleep(0.001)
        self._pong.clear()
        self._transport.write(_frame(_PING, 0, 0, bytes(8)))
        await self._pong.wait()

    def stop_reading(self) -> None:
        """Takes in no more of any response, as gRPC does for a caller that does not read."""
        self._transport.write(_frame(_SETTINGS, 0, 0, struct.pack("!HI", _INITIAL_WINDOW_SIZE, 0)))

    def close(self) -> None:
        self._unsent.clear()
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # Without a table, the server spells every header out.
        settings = struct.pack("!HIHI", _HEADER_TABLE_SIZE, 0, _INITIAL_WINDOW_SIZE, 2**24)
        self._transport.write(
            _PREFACE
            + _frame(_SETTINGS, 0, 0, settings)
            + _frame(_WINDOW_UPDATE, 0, 0, (_LARGEST_WINDOW - _FIRST_WINDOW).to_bytes(4))
        )

    def data_received(self, data: bytes) -> None:
        data, at = self._input + data, 0
        while len(data) - at >= _frame_header.size:
            length_and_kind, flags, stream = _frame_header.unpack_from(data, at)
            start = at + _frame_header.size
            end = start + (length_and_kind >> 8)
            if end > len(data):
                break
            self._on_frame(length_and_kind & 0xFF, flags, stream, data[start:end])
            at = end
        self._input = data[at:]

    def _on_frame(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _DATA:
            self._bodies.setdefault(stream, []).append(payload)
        elif kind == _HEADERS and flags & _END_STREAM:
            if stream in self._bodies:
                self._end(stream, b"".join(self._bodies[stream])[5:])
            else:
                (code,) = _STATUS_HEADER.findall(payload)
                self._end(stream, _STATUSES[int(code)])
        elif kind == _RST_STREAM:
            self._end(stream, _RESETS.get(int.from_bytes(payload), "INTERNAL"))
        elif kind == _WINDOW_UPDATE and not stream:
            self._window += int.from_bytes(payload)
            self._flush()
        elif kind == _PING and flags & _ACK:
            self._pong.set()
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._transport.write(_frame(kind, _ACK, 0, payload if kind == _PING else b""))

    def _end(self, stream: int, reply: bytes | str) -> None:
        self._bodies.pop(stream, None)
        if on_reply := self._open.pop(stream, None):
            on_reply(reply)

    def _flush(self) -> None:
        frames = []
        while self._unsent and len(self._unsent[0][1]) <= self._window:
            headers, message, on_reply = self._unsent.popleft()
            self._stream += 2
            self._window -= len(message)
            self._open[self._stream] = on_reply
            frames.append(_frame(_HEADERS, _END_HEADERS, self._stream, headers))
            while message:
                part, message = message[:_LARGEST_FRAME], message[_LARGEST_FRAME:]
                frames.append(_frame(_DATA, 0 if message else _END_STREAM, self._stream, part))
        if frames and not self._transport.is_closing():
            self._transport.write(b"".join(frames))


async def connect(address: str) -> Connection:
    host, _, port = address.rpartition(":")
    return (await asyncio.get_running_loop().create_connection(Connection, host, int(port)))[1]
