"""An ASGI app that takes 50 ms. Given Semel's address, it runs behind the middleware."""

import asyncio
import sys

import uvicorn

import semel
from benchmarks.drivers import RESULT_BYTES
from semel.asgi import App, IdempotencyMiddleware, Receive, Scope, Send
from semel_server.loadgen import random_result

runs = 0


async def handler(scope: Scope, receive: Receive, send: Send) -> None:
    global runs
    if scope["method"] == "POST":
        await receive()
        if scope["path"] == "/charges":  # Any other is as quick as Restate's service.
            await asyncio.sleep(0.05)
        runs += 1
        body = f'"{random_result(RESULT_BYTES)}"'.encode()
    else:
        body = b"%d" % runs
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def serve(port: str, address: str | None = None) -> None:
    app: App = handler
    if address:
        client = semel.AsyncClient(address)
        app = IdempotencyMiddleware(
            app, client=client, operation="pay", caller=lambda _: "shop", on_unknown="retry"
        )
    uvicorn.run(app, host="127.0.0.1", port=int(port), lifespan="off", log_level="warning")


if __name__ == "__main__":
    serve(*sys.argv[1:])
