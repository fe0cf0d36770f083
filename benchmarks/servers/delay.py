"""A TCP relay that holds each request for a moment, as distance would.

One thread sleeps in select(), whose timeout is in microseconds. An event loop's timers would
round to milliseconds, and a thread for each connection would take CPU from what is measured.
"""

import select
import selectors
import socket
import sys
import time
from collections import deque
from contextlib import suppress

# Waking up and the two extra hops add the rest of a millisecond.
HOLD = 0.0009


def relay(port: int, target: int) -> None:
    listener = socket.create_server(("127.0.0.1", port), backlog=1024)
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    held: deque[tuple[float, socket.socket, bytes]] = deque()

    def accept() -> None:
        caller, _ = listener.accept()
        server = socket.create_connection(("127.0.0.1", target))
        for source, sink in ((caller, server), (server, caller)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(source, selectors.EVENT_READ, (source, sink, source is caller))

    def forward(source: socket.socket, sink: socket.socket, is_request: bool) -> None:
        with suppress(OSError):
            if data := source.recv(1 << 16):
                if is_request:
                    held.append((time.perf_counter() + HOLD, sink, data))
                else:
                    sink.sendall(data)
                return
        for end in (source, sink):
            if end.fileno() >= 0:
                selector.unregister(end)
                end.close()

    while True:
        timeout = max(0.0, held[0][0] - time.perf_counter()) if held else None
        if select.select([selector], [], [], timeout)[0]:
            for key, _ in selector.select(0):
                if key.data is None:
                    accept()
                else:
                    forward(*key.data)
        while held and held[0][0] <= time.perf_counter():
            _, sink, data = held.popleft()
            with suppress(OSError):
                sink.sendall(data)


if __name__ == "__main__":
    relay(int(sys.argv[1]), int(sys.argv[2]))
