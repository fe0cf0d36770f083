"""Joins a client to the upstream after a WebSocket handshake. Frames pass as bytes, unread."""

import asyncio


class _End(asyncio.Protocol):
    """Takes over one transport, and writes what it reads to the other."""

    def __init__(
        self, own: asyncio.Transport, other: asyncio.Transport, ended: asyncio.Event
    ) -> None:
        self._other = other
        self._ended = ended
        self._former = own.get_protocol()
        own.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        if not self._other.is_closing():
            self._other.pause_reading()

    def resume_writing(self) -> None:
        if not self._other.is_closing():
            self._other.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self._former.connection_lost(error)
        self._ended.set()


async def join(client: asyncio.Transport, upstream: asyncio.Transport) -> None:
    """Pass bytes both ways until either side closes. The caller then closes both."""
    ended = asyncio.Event()
    _End(client, upstream, ended)
    _End(upstream, client, ended)
    await ended.wait()
