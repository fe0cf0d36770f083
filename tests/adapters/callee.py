"""A payment service behind Semel, over HTTP and gRPC, in a process that a test can kill.

A request is JSON with an `id`. It may ask to `fail` with a status, or at first to `wait`
until a file named after the id exists. Arrivals and runs are appended to files, with their keys.
"""

import asyncio
import json
import sys
import uuid
from pathlib import Path

import grpc
import uvicorn
from google.protobuf.wrappers_pb2 import StringValue
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

import semel
from semel.asgi import IdempotencyMiddleware
from semel.interceptor import AsyncIdempotencyInterceptor
from tests.support.daemon import Daemon
from tests.support.ports import HOST, free_port
from tests.support.programs import ROOT


class Callee(Daemon):
    def __init__(self, semel_address, on_unknown, lease):
        super().__init__("callee", {"SEMEL_ADDRESS": semel_address, "PYTHONPATH": str(ROOT)})
        self.address, self.grpc_address = (f"{HOST}:{free_port()}" for _ in range(2))
        self._arguments = [self.address, self.grpc_address, on_unknown, str(lease)]

    def command(self):
        return [sys.executable, "-m", __spec__.name, *self._arguments]

    def start(self, **options):
        self._starts = self.log().count("Uvicorn running") if self.log_file.exists() else 0
        return super().start(**options)

    def ready(self):
        return self.log().count("Uvicorn running") > self._starts

    def runs(self, id_):
        """The key of each run of the handler."""
        return self._lines(f"{id_}.runs")

    def arrivals(self, key):
        return self._lines("arrivals").count(key)

    def let_finish(self, id_):
        (self.directory / f"{id_}.go").touch()

    def _lines(self, name):
        file = self.directory / name
        return file.read_text().splitlines() if file.exists() else []


def note(name, line):
    with Path(name).open("a") as file:
        file.write(f"{line}\n")


async def pay(order):
    work = semel.current()
    note(f"{order['id']}.runs", work.key)
    while order.get("wait") and work.attempt == 1 and not Path(f"{order['id']}.go").exists():
        await asyncio.sleep(0.02)
    return f"paid {uuid.uuid4()}"


async def over_http(request):
    order = await request.json()
    return PlainTextResponse(await pay(order), order.get("fail", 201))


async def over_grpc(request, context):
    order = json.loads(request.value)
    answer = await pay(order)
    if "fail" in order:
        codes = {402: grpc.StatusCode.NOT_FOUND, 503: grpc.StatusCode.UNAVAILABLE}
        await context.abort(codes[order["fail"]], answer)
    return StringValue(value=answer)


def http_caller(scope):
    note("arrivals", dict(scope["headers"])[b"idempotency-key"].decode())
    return "shop"


def grpc_caller(context):
    note("arrivals", dict(context.invocation_metadata()).get("idempotency-key"))
    return "shop"


async def serve(address, grpc_address, on_unknown, lease):
    client = semel.AsyncClient(timeout=60)
    options = {"client": client, "on_unknown": on_unknown, "lease": float(lease)}
    interceptor = AsyncIdempotencyInterceptor(operation="grpc", caller=grpc_caller, **options)
    server = grpc.aio.server(interceptors=[interceptor])
    handler = grpc.unary_unary_rpc_method_handler(
        over_grpc, StringValue.FromString, StringValue.SerializeToString
    )
    methods = {"charges": handler, "refunds": handler}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop", methods)])
    server.add_insecure_port(grpc_address)
    await server.start()
    app = Starlette(routes=[Route("/{name}", over_http, methods=["POST"])])
    app.add_middleware(IdempotencyMiddleware, operation="http", caller=http_caller, **options)
    await uvicorn.Server(uvicorn.Config(app, HOST, int(address.rpartition(":")[2]))).serve()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
