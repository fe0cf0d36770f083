"""A TCP proxy that misbehaves on request."""

import queue
import random
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from tests.support.ports import HOST, free_port


@dataclass(eq=False)
class _Connection:
    caller: socket.socket
    target: socket.socket
    lost_bytes: bool = False

    def sever(self) -> None:
        for end in (self.caller, self.target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Forwards `address` to `target` ("host:port"). Setting `target` moves new connections.

    Faults add up, and last until `heal`. It runs on threads, so sync and async tests can use it.
    """

    def __init__(self, target: str) -> None:
        self.target = target
        self.port = free_port()
        self.address = f"{HOST}:{self.port}"
        self.connections = 0
        self.dropped_bytes = 0
        self._listener = socket.create_server((HOST, self.port), backlog=1024)
        self._lock = threading.Lock()
        self._open: set[_Connection] = set()
        self._flowing = threading.Event()
        self._closed = False
        self.heal()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    @property
    def is_unused(self) -> bool:
        return not self._open

    def reroute(self, url: str) -> str:
        """The same URL, through this proxy."""
        assert self.target in url, f"{url} does not point at {self.target}"
        return url.replace(self.target, self.address)

    def disconnect(self) -> None:
        """Close the open connections, once."""
        with self._lock:
            for connection in self._open:
                connection.sever()

    def cut(self) -> None:
        """Close the open connections, and each new one at once."""
        self._cut = True
        self.disconnect()

    def stall(self) -> None:
        """Hold all bytes, both ways. They are delivered on `heal`."""
        self._flowing.clear()

    def delay(self, requests: float = 0, replies: float = 0) -> None:
        """Deliver bytes this many seconds late, in order, without limiting throughput."""
        self._delays = {"requests": requests, "replies": replies}

    def drop_replies(self) -> None:
        """Deliver requests, and discard what the target answers."""
        self._dropping.add("replies")

    def drop_requests(self) -> None:
        self._dropping.add("requests")

    def tear(self, direction: str, chance: float) -> None:
        """With this chance for each chunk, deliver only its first half and close the connection."""
        self._tearing = {direction: chance}

    def heal(self) -> None:
        """End every fault. Connections that lost bytes close, as TCP never leaves a gap."""
        self._cut = False
        self._tearing: dict[str, float] = {}
        self._dropping: set[str] = set()
        self.delay()
        with self._lock:
            for connection in self._open:
                if connection.lost_bytes:
                    connection.sever()
        self._flowing.set()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self.cut()
        self._flowing.set()
        # Closing a socket does not wake a thread that is accepting on it.
        with suppress(OSError):
            socket.create_connection((HOST, self.port)).close()
        self._acceptor.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _accept(self) -> None:
        with self._listener:
            while not self._closed:
                caller, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[caller], daemon=True).start()

    def _serve(self, caller: socket.socket) -> None:
        host, port = self.target.rsplit(":", 1)
        with suppress(OSError), caller, socket.socket() as target:
            if self._cut:
                return
            target.connect((host, int(port)))
            connection = _Connection(caller, target)
            with self._lock:
                if self._cut:
                    return
                self._open.add(connection)
                self.connections += 1
            replies = threading.Thread(
                target=self._carry, args=[connection, "replies"], daemon=True
            )
            replies.start()
            self._carry(connection, "requests")
            replies.join()
            with self._lock:
                self._open.remove(connection)

    def _carry(self, connection: _Connection, direction: str) -> None:
        """Read one direction, stamping each chunk with the time when it is due."""
        source = connection.caller if direction == "requests" else connection.target
        chunks: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        sender = threading.Thread(
            target=self._deliver, args=[connection, direction, chunks], daemon=True
        )
        sender.start()
        with suppress(OSError):
            while chunk := source.recv(1 << 16):
                chunks.put((time.monotonic() + self._delays[direction], chunk))
        chunks.put((0, b""))
        sender.join()

    def _deliver(
        self,
        connection: _Connection,
        direction: str,
        chunks: queue.SimpleQueue[tuple[float, bytes]],
    ) -> None:
        sink = connection.target if direction == "requests" else connection.caller
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                due, chunk = chunks.get()
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                self._flowing.wait()
                if not chunk:
                    break
                with self._lock:
                    if dropping := direction in self._dropping:
                        connection.lost_bytes = True
                        self.dropped_bytes += len(chunk)
                if not dropping:
                    if connection.lost_bytes and not self._dropping:
                        break
                    if self._tearing and random.random() < self._tearing.get(direction, 0):
                        sink.sendall(chunk[: len(chunk) // 2])
                        break
                    sink.sendall(chunk)
        connection.sever()
