"""A stand-in for a replica, which passes operations to a real server and injects faults."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import grpc
from google.rpc import status_pb2
from google.rpc.error_details_pb2 import ErrorInfo

from semel.v1 import idempotency_pb2 as pb
from semel.v1 import idempotency_pb2_grpc as pb_grpc

_LONGEST_CALL = 120
_THREADS = 300
_METHODS = ("claim", "complete", "fail", "lookup", "renew")
_STATUSES = {code.value[0]: code for code in grpc.StatusCode}

Effect = Literal[
    "status",
    "error",
    "end_stream",
    "hold_request",
    "hold_reply",
    "lose_reply",
    "swallow_reply",
    "strange_outcome",
]


@dataclass
class Fault:
    """README.md describes each effect. `code` is the name of a gRPC status."""

    method: str
    effect: Effect
    code: str = "UNAVAILABLE"
    times: float = 1
    reason: str = ""


@dataclass
class Traffic:
    """What a scenario's replicas share: the faults to inject, and what the client has sent."""

    faults: list[Fault] = field(default_factory=list)
    sent: list[tuple["Replica", pb.Operation]] = field(default_factory=list)
    healed: threading.Event = field(default_factory=threading.Event)
    over: threading.Event = field(default_factory=threading.Event)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def note(self, replica: "Replica", operation: pb.Operation) -> Fault | None:
        with self.lock:
            self.sent.append((replica, operation))
            for fault in self.faults:
                if fault.times > 0 and operation.HasField(fault.method):
                    fault.times -= 1
                    return fault
        return None

    def heal(self) -> None:
        self.faults.clear()
        self.healed.set()
        self.healed = threading.Event()


class _RpcEnds(Exception):
    def __init__(self, code: grpc.StatusCode) -> None:
        self.code = code


class Replica:
    """Serves the unary calls, Batch and Stream, so that a client may use any of them."""

    def __init__(self, server: pb_grpc.IdempotencyServiceStub, traffic: Traffic) -> None:
        self.silent = False
        self._upstream = server
        self._traffic = traffic
        self._threads = ThreadPoolExecutor(_THREADS)
        for method in _METHODS:
            setattr(self, method.title(), self._unary(method))
        options = [("grpc.so_reuseport", 0), ("grpc.http2.max_ping_strikes", 0)]
        self._server = grpc.server(self._threads, options=options)
        pb_grpc.add_IdempotencyServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def stop(self) -> None:
        self._server.stop(0).wait()
        self._threads.shutdown(wait=False)

    def _unary(self, method: str) -> Any:
        def handle(request: Any, context: grpc.ServicerContext) -> Any:
            operation = pb.Operation(**{method: request})
            [reply] = self.Batch(pb.BatchRequest(operations=[operation]), context).replies
            if reply.HasField("error"):
                status = status_pb2.Status(code=reply.error.code, message=reply.error.message)
                status.details.add().Pack(ErrorInfo(reason=reply.error.reason, domain="semel"))
                details = ("grpc-status-details-bin", status.SerializeToString())
                context.set_trailing_metadata((details,))
                context.abort(_STATUSES[reply.error.code], reply.error.message)
            return getattr(reply, method)

        return handle

    def Batch(self, request: pb.BatchRequest, context: grpc.ServicerContext) -> pb.BatchResponse:
        try:
            return pb.BatchResponse(replies=[self._answer(item) for item in request.operations])
        except _RpcEnds as end:
            ok = end.code is grpc.StatusCode.OK
            context.abort(grpc.StatusCode.UNAVAILABLE if ok else end.code, "injected")

    def Stream(
        self, requests: Iterator[pb.StreamRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.StreamResponse]:
        out: queue.SimpleQueue[pb.StreamResponse | _RpcEnds] = queue.SimpleQueue()

        def answer(item: pb.StreamOperation) -> None:
            try:
                reply = pb.StreamReply(id=item.id, reply=self._answer(item.operation))
                out.put(pb.StreamResponse(replies=[reply]))
            except _RpcEnds as end:
                out.put(end)

        def read() -> None:
            taken: list[Future[None]] = []
            with suppress(grpc.RpcError, RuntimeError):  # The client or the scenario has gone.
                for request in requests:
                    if not (request.operations or self.silent):
                        out.put(pb.StreamResponse())
                    taken += [self._threads.submit(answer, item) for item in request.operations]
                for future in taken:
                    future.result()
            out.put(_RpcEnds(grpc.StatusCode.OK))

        if not self.silent:
            context.send_initial_metadata(())
        threading.Thread(target=read, daemon=True).start()
        while not isinstance(response := out.get(), _RpcEnds):
            yield response
        if response.code is not grpc.StatusCode.OK:
            context.abort(response.code, "injected")

    def _answer(self, operation: pb.Operation) -> pb.Reply:
        traffic = self._traffic
        healed = traffic.healed
        fault = traffic.note(self, operation)
        effect = fault.effect if fault else None
        code = grpc.StatusCode[fault.code if fault else "UNAVAILABLE"]
        if self.silent:
            traffic.over.wait()
            raise _RpcEnds(code)
        match effect:
            case "status":
                raise _RpcEnds(code)
            case "error":
                reason = fault.reason if fault else ""
                error = pb.Error(code=code.value[0], reason=reason, message="injected")
                return pb.Reply(error=error)
            case "end_stream":
                raise _RpcEnds(grpc.StatusCode.OK)
            case "strange_outcome":
                return pb.Reply(claim=pb.ClaimResponse(outcome=99))  # type: ignore[arg-type]
            case "hold_request":
                healed.wait()
        reply = self._forward(operation)
        match effect:
            case "hold_reply":
                healed.wait()
            case "swallow_reply":
                traffic.over.wait()
            case "lose_reply":
                raise _RpcEnds(code)
        return reply

    def _forward(self, operation: pb.Operation) -> pb.Reply:
        method = str(operation.WhichOneof("operation"))
        call = getattr(self._upstream, method.title())
        try:
            return pb.Reply(**{method: call(getattr(operation, method), timeout=_LONGEST_CALL)})
        except grpc.RpcError as error:
            message = error.details() or ""
            reason = message.partition(": ")[0]
            code = error.code().value[0]
            return pb.Reply(error=pb.Error(code=code, reason=reason, message=message))
