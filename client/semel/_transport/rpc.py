"""One try: some calls go out in one RPC, and each gets its answer or its error."""

import threading
from collections.abc import Callable
from typing import Any

import grpc

from semel._transport.call import TRY_SECONDS, Call
from semel._transport.endpoint import Endpoint, error_from_rpc, error_from_status
from semel._transport.replicas import ReplicaChannel, Replicas
from semel.errors import SemelError, UnavailableError
from semel.v1 import idempotency_pb2 as pb

Answer = Any
"""A response message, or a SemelError."""


class Exchange:
    def __init__(self, endpoint: Endpoint) -> None:
        self._metadata = endpoint.metadata
        self._replicas = Replicas(endpoint)

    def send(self, calls: list[Call[Any]], timeout: float) -> list[Answer]:
        """Sends one call as itself and several as a Batch, on this thread."""
        first = calls[0]
        if len(calls) == 1:
            return [self._unary(first.method, first.request, first, timeout)]
        batch = pb.BatchRequest()
        add = batch.operations.add
        for call in calls:
            getattr(add(), call.method).MergeFromString(call.data)
        response = self._unary("batch", batch, first, timeout)
        if isinstance(response, SemelError):
            return [_copy(response) for _ in calls]
        return [
            error_from_status(reply.error.code, reply.error.reason, reply.error.message)
            if reply.HasField("error")
            else getattr(reply, call.method)
            for call, reply in zip(calls, response.replies, strict=True)
        ]

    def park(self, call: Call[Any], timeout: float, then: Callable[[Answer], None]) -> None:
        """Sends a call that waits at the server. It takes no thread while it does."""
        link = self._replicas.acquire()

        def landed(future: Any) -> None:
            try:
                answer = future.result()
            except grpc.RpcError as error:
                answer = error_from_rpc(error)
            self._release(link, answer, timeout)
            then(answer)

        method = link.methods[call.method]
        method.future(call.request, timeout, self._metadata_for(call)).add_done_callback(landed)

    def close(self) -> None:
        self._replicas.close()

    @property
    def closed(self) -> bool:
        return self._replicas.closed

    def _unary(self, method: str, request: Any, first: Call[Any], timeout: float) -> Answer:
        link = self._replicas.acquire()
        answer = None
        try:
            answer = link.methods[method](request, timeout, self._metadata_for(first))
        except grpc.RpcError as error:
            answer = error_from_rpc(error)
        finally:
            # An exception from a signal handler can leave gRPC's lock on the channel held.
            if answer is None and threading.current_thread() is threading.main_thread():
                self._replicas.abandon(link)
            else:
                self._release(link, answer, timeout)
        return answer

    def _metadata_for(self, call: Call[Any]) -> tuple[tuple[str, str], ...]:
        if call.traceparent is None:
            return self._metadata
        return (*self._metadata, ("traceparent", call.traceparent))

    def _release(self, link: ReplicaChannel, answer: Answer, timeout: float) -> None:
        failed = isinstance(answer, UnavailableError)
        timed_out = failed and answer.code is grpc.StatusCode.DEADLINE_EXCEEDED
        self._replicas.release(link, failed=failed, stalled=timed_out and timeout > TRY_SECONDS / 8)


def _copy(error: SemelError) -> SemelError:
    """Each caller raises its own error, and may attach its own value to it."""
    copy = type(error)(*error.args)
    copy.__dict__.update(error.__dict__)
    return copy
