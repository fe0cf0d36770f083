"""Requests that share a connection, as different users' do behind a proxy."""

import asyncio
import socket

import pytest
import uvicorn
from fastapi import BackgroundTasks, Depends, FastAPI

import semel
from semel.asgi import IdempotencyMiddleware
from semel.fastapi import idempotent


def session():
    yield


@pytest.mark.parametrize("way", ["middleware", "decorator"])
async def test_a_request_does_not_run_inside_the_attempt_before_it(grpc_addr, key, way):
    """uvicorn starts a pipelined request, or resumes its reading, from within the last `send`."""
    app, finish = FastAPI(), asyncio.Event()

    async def pay(tasks: BackgroundTasks):
        tasks.add_task(finish.wait)
        return semel.current().key

    @app.get("/whose")
    async def whose():
        try:
            return f"<{semel.current().key}>"
        except LookupError:
            return "<nobody's>"

    async with semel.AsyncClient(grpc_addr) as client:
        options = {"operation": "shop", "caller": lambda *_: "ann", "on_unknown": "hold"}
        if way == "middleware":
            app.add_middleware(IdempotencyMiddleware, client=client, **options)
        else:
            pay = idempotent(client, **options | {"caller": lambda: "ann"})(pay)
        app.post("/pay", dependencies=[Depends(session)])(pay)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            try:
                post = f"POST /pay HTTP/1.1\r\nHost: a\r\nIdempotency-Key: {key}\r\n\r\n"
                writer.write(f"{post}{post}GET /whose HTTP/1.1\r\nHost: a\r\n\r\n".encode())
                answers = await asyncio.wait_for(reader.readuntil(b'>"'), 60)
            finally:
                finish.set()
                writer.close()
                server.should_exit = True
                await serving
    assert [each[:3] for each in answers.split(b"HTTP/1.1 ")[1:]] == [b"200", b"409", b"200"]
    assert answers.endswith(b'"<nobody\'s>"')
