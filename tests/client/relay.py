"""A gRPC proxy for the Stream method, which notes what passes and misbehaves on request."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc

from semel._transport.endpoint import Endpoint
from semel.v1 import idempotency_pb2 as pb
from semel.v1.idempotency_pb2_grpc import (
    IdempotencyServiceServicer,
    IdempotencyServiceStub,
    add_IdempotencyServiceServicer_to_server,
)


class Relay(IdempotencyServiceServicer):
    def __init__(self, upstream):
        self.requests = []
        self.streams = 0
        # While it is clear, requests are noted and held.
        self.open = threading.Event()
        self.open.set()
        # Each of these statuses ends one stream in place of its next request.
        self.refusals = []
        self._channel = Endpoint(upstream).open()
        self._contexts = set()
        self._server = grpc.server(ThreadPoolExecutor(64))
        add_IdempotencyServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *exception):
        self.open.set()
        self._server.stop(0).wait()
        self._channel.close()

    @property
    def operations(self):
        return [entry for request in self.requests for entry in request.operations]

    def reset_streams(self):
        """Ends the open streams abruptly, as a proxy does with those that are idle."""
        for context in list(self._contexts):
            context.cancel()

    def Stream(self, requests, context):
        self.streams += 1
        self._contexts.add(context)
        held, refusal = queue.SimpleQueue(), []

        def note():
            with suppress(grpc.RpcError):
                for request in requests:
                    self.requests.append(request)
                    held.put(request)
            held.put(None)

        def forward():
            while isinstance(request := held.get(), pb.StreamRequest):
                self.open.wait()
                if self.refusals:
                    refusal.append(self.refusals.pop())
                    return
                yield request

        threading.Thread(target=note, daemon=True).start()
        context.send_initial_metadata(())
        with suppress(grpc.RpcError):
            yield from IdempotencyServiceStub(self._channel).Stream(forward())
        if refusal:
            context.abort(refusal[0], "not now")
