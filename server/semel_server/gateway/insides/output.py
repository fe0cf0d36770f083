"""Lets a response's headers and body leave in one packet, where uvicorn would send two."""

import asyncio


class CoalescingWriter:
    """Wraps a transport for uvicorn, and joins the writes made inside `with` into one."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._gathered: list[bytes] | None = None
        self.is_closing = transport.is_closing

    def __enter__(self) -> None:
        self._gathered = []

    def __exit__(self, *exception: object) -> None:
        self._flush()

    def write(self, data: bytes) -> None:
        if self._gathered is not None:
            self._gathered.append(data)
        elif not self.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        gathered, self._gathered = self._gathered, None
        if gathered:
            self.write(b"".join(gathered))
