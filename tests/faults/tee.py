"""Makes a store receive every request twice.

TCP drops a repeated packet, so the copy travels on a second connection, as a pooler's or a
proxy's retry would.
"""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tests.support.ports import HOST
from tests.support.proxy import Proxy


@contextmanager
def tee(target: str, lag: float) -> Iterator[str]:
    """An address that leads to `target`, and sends it a copy of each request `lag` later."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with suppress(OSError), _connect(target) as first, _connect(late.address) as second:
                for source, sinks in ((first, [self.request]), (second, [])):
                    threading.Thread(target=_pour, args=(source, sinks), daemon=True).start()
                _pour(self.request, [first, second])

    with Proxy(target) as late, socketserver.ThreadingTCPServer((HOST, 0), Handler) as server:
        late.delay(requests=lag)
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{HOST}:{server.server_address[1]}"
        finally:
            server.shutdown()


def _connect(address: str) -> socket.socket:
    return socket.create_connection((HOST, int(address.rpartition(":")[2])))


def _pour(source: socket.socket, sinks: list[socket.socket]) -> None:
    with suppress(OSError):
        while chunk := source.recv(1 << 16):
            for sink in sinks:
                sink.sendall(chunk)
    for sink in sinks:
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
