"""One bank behind each interceptor, on real gRPC servers."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.wrappers_pb2 import StringValue
from google.rpc.error_details_pb2 import ErrorInfo, RequestInfo
from grpc import StatusCode

import semel
from semel.interceptor import AsyncIdempotencyInterceptor, IdempotencyInterceptor
from tests.middleware.apps import PATIENT
from tests.support.waiting import eventually

DIRECT = [("grpc.enable_http_proxy", 0)]
METHODS = {"Charge": ErrorInfo, "Refund": ErrorInfo, "Order": RequestInfo}  # a map; a request_id


class Bank:
    """Its handlers take the `steps` in turn: each is a list of context calls, a function that
    may return one, or an exception."""

    def __init__(self, key, client, steps):
        self.key, self.client, self.steps = key, client, steps
        self.runs = 0
        self.padding = ""
        self.entered, self.gate = threading.Event(), threading.Event()
        self.gate.set()
        self.channel = None

    def begin(self):
        self.runs += 1
        self.entered.set()
        assert self.gate.wait(30)
        step = self.steps[self.runs - 1] if self.runs <= len(self.steps) else []
        if isinstance(step, Exception):
            raise step
        return step() or [] if callable(step) else step

    def handle(self, _request, context):
        for name, *arguments in self.begin():
            getattr(context, name)(*arguments)
        return StringValue(value=f"run {self.runs}{self.padding}")

    async def handle_async(self, _request, context):
        for name, *arguments in await asyncio.to_thread(self.begin):
            if pending := getattr(context, name)(*arguments):
                await pending
        return StringValue(value=f"run {self.runs}{self.padding}")

    def start(self, request=b"", *, method="Charge", user="ann", key=..., extra=(), timeout=30):
        metadata = [("user", user), ("idempotency-key", self.key if key is ... else key), *extra]
        stub = self.channel.unary_unary(f"/bank/{method}", None, StringValue.FromString)
        data = request if isinstance(request, bytes) else request.SerializeToString()
        return stub.future(data, timeout, [pair for pair in metadata if pair[1] is not None])

    def call(self, *arguments, **options):
        call = self.start(*arguments, **options)
        return call.result().value if call.code() is StatusCode.OK else outcome(call)

    def state(self):
        return self.client.lookup(self.key, operation="grpc", scope="ann").state


def outcome(call):
    return call.code(), dict(call.trailing_metadata()).get("idempotency-problem", call.details())


def caller(context):
    return dict(context.invocation_metadata()).get("user")


DEFAULTS = {"operation": "grpc", "caller": caller, "timings": PATIENT}


def service(behavior):
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(
            behavior, request.FromString, StringValue.SerializeToString
        )
        for name, request in METHODS.items()
    }
    return [grpc.method_handlers_generic_handler("bank", handlers)]


@contextlib.contextmanager
def serve(behavior, address, options):
    with semel.Client(address, timeout=options.pop("timeout", 30)) as client:
        interceptor = IdempotencyInterceptor(client=client, **DEFAULTS | options)
        server = grpc.server(ThreadPoolExecutor(8), service(behavior), [interceptor])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield port
        server.stop(None).wait()


@contextlib.contextmanager
def serve_aio(behavior, address, options):
    started, stop = [], threading.Event()

    async def main():
        async with semel.AsyncClient(address, timeout=options.pop("timeout", 30)) as client:
            interceptor = AsyncIdempotencyInterceptor(client=client, **DEFAULTS | options)
            server = grpc.aio.server(ThreadPoolExecutor(8), service(behavior), [interceptor])
            port = server.add_insecure_port("127.0.0.1:0")
            await server.start()
            started.append(port)
            await asyncio.to_thread(stop.wait)
            await server.stop(None)

    thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    thread.start()
    try:
        eventually(lambda: started)
        yield started[0]
    finally:
        stop.set()
        thread.join(30)
