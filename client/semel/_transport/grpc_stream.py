"""One bidirectional gRPC call, which any thread may write to and one thread reads.

This is the only module that goes below grpcio's public API. That API takes requests from an
iterator on a thread of its own, and passes responses through two more, and those hand-overs cost
more than a stream saves. grpc.aio has fewer, but its channels are tied to one event loop and hang
in a forked child.
"""

import threading
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import grpc

from semel._transport.endpoint import Endpoint, channel_options, error_from_status, reason_in
from semel.errors import SemelError

_core = import_module("grpc._cython.cygrpc")
_channels = import_module("grpc._channel")
_METHOD = b"/semel.v1.IdempotencyService/Stream"
_RESPONSE, _ENDED = "response", "ended"

ACCEPTED = "accepted"
"""The server has taken the call up."""
WRITTEN = "written"
"""The last write has left, so another may follow."""


def open_channel(endpoint: Endpoint, target: str) -> grpc.Channel:
    """Makes grpcio's own kind of channel. Tracers replace its public functions with wrappers."""
    credentials = endpoint.credentials()
    core_credentials = credentials and credentials._credentials  # type: ignore[attr-defined]
    channel: grpc.Channel = _channels.Channel(
        target, channel_options(target), core_credentials, None
    )
    return channel


class GrpcStream:
    """Once `events` is exhausted, `error` is None if the server ended the call with OK."""

    error: SemelError | None = None

    def __init__(self, channel: grpc.Channel, metadata: tuple[tuple[str, str], ...]) -> None:
        headers = _core.SendInitialMetadataOperation(metadata, 0)
        batches = (
            ((headers, _core.ReceiveStatusOnClientOperation(0)), _ENDED),
            ((_core.ReceiveInitialMetadataOperation(0),), ACCEPTED),
            ((_core.ReceiveMessageOperation(0),), _RESPONSE),
        )
        self._due = {tag for _, tag in batches}
        flags = _core.PropagationConstants.GRPC_PROPAGATE_DEFAULTS
        # No host, deadline or credentials of the call's own.
        self._call = channel._channel.segregated_call(  # type: ignore[attr-defined]
            flags, _METHOD, None, None, metadata, None, batches
        )
        # gRPC frees the call with its last event, so the reader must know of every write.
        self._lock = threading.RLock()

    def write(self, request: bytes) -> None:
        """Does not wait for the network. The next write must wait for WRITTEN."""
        self._begin(_core.SendMessageOperation(request, 0), WRITTEN)

    def cancel(self) -> None:
        self._call.cancel(_core.StatusCode.cancelled, "the client gave the stream up")

    def abandon(self) -> None:
        """For a reader that stopped short. gRPC frees a call only once its events are taken."""
        self.cancel()
        for _ in self.events():
            pass

    def events(self) -> Iterator[bytes | str]:
        """Yields each response, ACCEPTED and WRITTEN, until the call is over."""
        while self._due or self._expects_more():
            event = self._call.next_event()
            tag = event.tag
            with self._lock:
                self._due.remove(tag)
            if tag is _ENDED:
                self._read_status(event.batch_operations[1])
            elif tag is not _RESPONSE:
                if event.success:  # Otherwise the call is about to end.
                    yield tag
            elif (response := event.batch_operations[0].message()) is not None:
                self._begin(_core.ReceiveMessageOperation(0), _RESPONSE)
                yield response

    def _expects_more(self) -> bool:
        """A write that has begun is in `_due` only once its writer lets go of the lock."""
        with self._lock:
            return bool(self._due)

    def _begin(self, operation: object, tag: str) -> None:
        with self._lock:
            if self._call.operate((operation,), tag):
                self._due.add(tag)

    def _read_status(self, status: Any) -> None:
        code, details = status.code(), status.details() or ""
        if code == _core.StatusCode.unimplemented:
            details = (
                "the server has no Stream method, so it is older than this client or is not"
                f" Semel: upgrade the servers first ({details})"
            )
        if code != _core.StatusCode.ok:
            self.error = error_from_status(code, reason_in(status.trailing_metadata()), details)
