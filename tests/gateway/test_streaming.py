"""What is not protected passes through as it comes."""

import asyncio
import hashlib
import os
import socket
import ssl
import threading

import aiohttp
import httpx
import pytest
from aiohttp import web

from tests.gateway.harness import (
    CHUNKED,
    CLOSE,
    Service,
    chunk,
    hang_up,
    read_response,
    read_to_the_end,
    response,
)
from tests.support.waiting import eventually

HANDSHAKE = b"GET /feed HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
SWITCHING = b"HTTP/1.1 101 X\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"


def test_bodies_far_over_the_limit_pass_both_ways(open_shop):
    body = os.urandom(12 << 20)
    shop = open_shop(response(200, body), max_buffered="4MiB")
    for content in (body, iter([body[:100], body[100:]])):
        answer = shop.post(key=None, content=content)
        assert answer.content == body == shop.service.seen[-1].body


@pytest.mark.parametrize(
    "start", [b"Content-Length: 9\r\n\r\nhalf", b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n"]
)
def test_half_an_upload_never_looks_whole(open_shop, start):
    shop = open_shop()
    connection = shop.connect(b"POST /files HTTP/1.1\r\nHost: a\r\n" + start)
    eventually(lambda: shop.service.connections)
    hang_up(connection)
    eventually(lambda: shop.metric("semel_gateway_requests_total"))
    assert [seen.body for seen in shop.service.seen if seen.body is not None] == []


def test_half_a_download_never_looks_whole(open_shop):
    shop = open_shop([CHUNKED, chunk(b"half"), CLOSE])
    with pytest.raises(httpx.TransportError):
        shop.get()


def test_events_arrive_as_they_happen_and_stop_when_the_client_leaves(open_shop):
    gate, closed = threading.Event(), threading.Event()
    steps = [CHUNKED, gate, chunk(b"data: 1\n\n"), lambda it: it.recv(1) or closed.set()]
    shop = open_shop(steps)
    with shop.connect(b"GET /events HTTP/1.1\r\nHost: a\r\n\r\n") as it, it.makefile("rb") as lines:
        assert b"\r\n" in lines
        gate.set()
        assert b"data: 1\n" in lines
    assert closed.wait(30)


def test_a_response_to_an_unfinished_upload_stops_when_the_client_leaves(open_shop, closing):
    listener = closing(socket.create_server(("127.0.0.1", 0)))
    shop = open_shop(upstream=f"127.0.0.1:{listener.getsockname()[1]}")
    connection = shop.connect(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf")
    with listener.accept()[0] as upstream:
        upstream.settimeout(30)
        upstream.sendall(CHUNKED + chunk(b"so far"))
        assert connection.recv(12) == b"HTTP/1.1 200"
        hang_up(connection)
        assert read_to_the_end(upstream).endswith(b"half")


def test_a_quiet_stream_outlasts_every_timeout(open_shop):
    gate = threading.Event()
    steps = [CHUNKED, gate, chunk(b"late"), chunk(b"")]
    shop = open_shop(steps, gate, upstream_timeout="3s", client_timeout="2s")
    with shop.connect(b"GET /events HTTP/1.1\r\nHost: a\r\n\r\n") as connection:
        eventually(lambda: shop.service.runs)
        assert shop.get().status_code == 504
        gate.set()
        assert read_response(connection).text == "late"


async def test_a_websocket_keeps_its_protocol_messages_and_close_code(open_shop):
    async def digests(request):
        socket = web.WebSocketResponse(protocols=["pay.v2"], max_msg_size=0)
        await socket.prepare(request)
        await socket.send_str(f"{request.headers['X-User']} {'Semel-Attempt' in request.headers}")
        message = await socket.receive_bytes()
        await socket.send_bytes(message + hashlib.sha256(message).digest())
        await socket.close(code=4001)
        return socket

    app = web.Application()
    app.router.add_get("/feed", digests)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    shop = await asyncio.to_thread(open_shop, upstream=f"127.0.0.1:{runner.addresses[0][1]}")
    large, headers = os.urandom(8 << 20), {"X-User": "ann", "Semel-Attempt": "1"}
    async with (
        aiohttp.ClientSession(f"http://{shop.gateway.address}", headers=headers) as session,
        session.ws_connect("/feed", protocols=["pay.v1", "pay.v2"], max_msg_size=0) as socket,
    ):
        assert (socket.protocol, await socket.receive_str()) == ("pay.v2", "ann False")
        await socket.send_bytes(large)
        assert await socket.receive_bytes() == large + hashlib.sha256(large).digest()
        assert (await socket.receive()).data == 4001
    await runner.cleanup()


def test_frames_sent_with_either_handshake_are_not_lost(open_shop):
    shop = open_shop([SWITCHING + b"hello ", lambda it: it.sendall(it.recv(100)), CLOSE])
    with shop.connect(HANDSHAKE + b"early") as connection:
        assert read_to_the_end(connection).endswith(b"\r\n\r\nhello early")


def test_a_websocket_passes_with_tls_on_both_sides(open_shop, certificates, closing):
    pair = certificates.server
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(pair.cert, pair.key)
    service = closing(Service([SWITCHING, lambda it: it.sendall(it.recv(9)), CLOSE], tls=serving))
    own = {"listen_cert": pair.cert, "listen_key": pair.key}
    shop = open_shop(upstream=service.url, upstream_ca=certificates.ca, **own)
    trusting = ssl.create_default_context(cafile=certificates.ca)
    with trusting.wrap_socket(shop.connect(), server_hostname="localhost") as connection:
        connection.sendall(HANDSHAKE)
        assert connection.recv(1000).startswith(b"HTTP/1.1 101")
        connection.sendall(b"ping")
        assert read_to_the_end(connection) == b"ping"


def test_a_declined_websocket_opens_no_way_round_the_gateway(open_shop):
    shop = open_shop(response(403, b"no"))
    with shop.connect(HANDSHAKE + shop.head("Semel-Attempt: 7") + b"pay") as connection:
        answer = read_to_the_end(connection)
    assert answer.startswith(b"HTTP/1.1 403") and answer.endswith(b"\r\n\r\nno")
    assert [seen.line for seen in shop.service.seen] == ["GET /feed HTTP/1.1"]
