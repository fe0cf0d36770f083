"""One stream to a replica, and the calls that are out on it."""

import threading
from typing import Any

from semel._transport.call import Call
from semel._transport.endpoint import error_from_status
from semel._transport.grpc_stream import GrpcStream
from semel.errors import SemelError
from semel.v1 import idempotency_pb2 as pb

Answer = Any
"""A response message, or a SemelError."""


class Stream:
    """The transport changes it under its own lock, and writes and cancels outside that lock."""

    def __init__(self, now: float) -> None:
        self.opened_at = now
        # When the last response came, or 0.
        self.heard_at = 0.0
        self.accepted = False
        # A request has left, or the server has been heard. Until then no call can have reached it.
        self.connected = False
        # The calls whose tries ended before that. Their request may yet leave.
        self.unsent: list[Call[Any]] = []
        self.writing = False
        # It gets no more calls, and is cancelled once those on it are answered.
        self.retired = False
        # By the id of their try.
        self.calls: dict[int, Call[Any]] = {}
        # How many of them wait on a key.
        self.waiting = 0
        self._last_id = 0
        self._grpc: GrpcStream | None = None
        self._lock = threading.RLock()
        self._first_request: bytes | None = None
        self._cancelled = False

    @property
    def load(self) -> int:
        """How many calls the server is working on."""
        return len(self.calls) - self.waiting

    def put(self, calls: list[Call[Any]], now: float) -> bytes:
        """Begins a try for each call. Returns the request to `write`."""
        request = pb.StreamRequest()
        add = request.operations.add
        for call in calls:
            self._last_id = number = self._last_id + 1
            self.calls[number] = call
            self.waiting += call.waiting
            entry = add(id=number, timeout_ms=int(call.begin_try(now) * 1000) + 1)
            getattr(entry.operation, call.method).MergeFromString(call.data)
            if call.trace:
                entry.traceparent, entry.tracestate = call.trace
        self.writing = True
        return request.SerializeToString()

    def take(self, number: int) -> None:
        """Ends a try that got no answer."""
        self.waiting -= self.calls.pop(number).waiting

    def take_all(self) -> list[Call[Any]]:
        calls, self.calls, self.waiting = list(self.calls.values()), {}, 0
        return calls

    def answers(self, response: pb.StreamResponse) -> list[tuple[Call[Any], Answer]]:
        """Ends the tries that a response answers, and returns each call with its answer."""
        answers = []
        for entry in response.replies:
            if (call := self.calls.pop(entry.id, None)) is not None:
                self.waiting -= call.waiting
                reply = entry.reply
                if reply.HasField(call.method):
                    answer = getattr(reply, call.method)
                elif reply.HasField("error"):
                    answer = error_from_status(
                        reply.error.code, reply.error.reason, reply.error.message
                    )
                else:
                    answer = SemelError(f"the server's reply does not answer a {call.method}")
                answers.append((call, answer))
        return answers

    def attach(self, grpc_stream: GrpcStream) -> None:
        """The stream's thread has opened the call. What was asked of it meanwhile is done now."""
        with self._lock:
            self._grpc = grpc_stream
            request, self._first_request = self._first_request, None
            cancelled = self._cancelled
        if cancelled:
            grpc_stream.cancel()
        elif request is not None:
            grpc_stream.write(request)

    def write(self, request: bytes) -> None:
        with self._lock:
            if (grpc_stream := self._grpc) is None:
                self._first_request = request
                return
        grpc_stream.write(request)

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            grpc_stream = self._grpc
        if grpc_stream is not None:
            grpc_stream.cancel()
