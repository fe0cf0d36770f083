"""What is particular to httpx: proxies, streamed answers and the statuses that are sent again."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

import semel.httpx
from semel.httpx import (
    AsyncIdempotencyClient,
    AsyncIdempotencyTransport,
    IdempotencyClient,
    IdempotencyTransport,
)
from tests.support.ports import HOST, free_port

pytestmark = pytest.mark.fast

URL = "http://shop.test/charges"
NOON = "Fri, 01 Jan 2100 12:00:00 GMT"


class Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """Gives its chunks, and raises any exception among them."""

    def __init__(self, *chunks):
        self.chunks = chunks
        self.given = 0

    def __iter__(self):
        for chunk in self.chunks:
            if isinstance(chunk, Exception):
                raise chunk
            self.given += 1
            yield chunk

    async def __aiter__(self):
        for chunk in self:
            yield chunk


def broken(*chunks):
    return httpx.Response(201, stream=Body(*chunks, httpx.ReadError("reset")))


def answering(*responses):
    """A transport that gives these in turn, and the keys that it was sent."""
    keys = []

    def answer(request):
        keys.append(request.headers.get("Idempotency-Key"))
        return responses[len(keys) - 1]

    return httpx.MockTransport(answer), keys


def blocking(transport, method="POST"):
    with httpx.Client(transport=IdempotencyTransport(transport), follow_redirects=True) as http:
        return http.request(method, URL)


def suspending(transport, method="POST"):
    async def send():
        keyed = AsyncIdempotencyTransport(transport)
        async with httpx.AsyncClient(transport=keyed, follow_redirects=True) as http:
            return await http.request(method, URL)

    return asyncio.run(send())


@pytest.mark.parametrize("send", [blocking, suspending])
@pytest.mark.parametrize(
    ("method", "status", "headers", "sends"),
    [
        ("DELETE", 504, {}, 2),
        ("POST", 429, {}, 2),
        ("POST", 409, {"Retry-After": "0"}, 2),
        ("POST", 503, {"Retry-After": "soon"}, 2),
        ("POST", 307, {"Location": "/elsewhere"}, 2),
        ("POST", 409, {}, 1),
        ("POST", 500, {}, 1),
        ("POST", 503, {"Retry-After": "3600"}, 1),
        ("POST", 503, {"Retry-After": NOON}, 1),
        ("POST", 503, {"Idempotent-Replayed": "true"}, 1),
        ("GET", 503, {}, 1),
    ],
)
def test_which_answers_are_sent_again(send, method, status, headers, sends):
    first = httpx.Response(status, headers=headers, stream=Body())
    transport, keys = answering(first, httpx.Response(201, text="paid"))
    response = send(transport, method)
    assert (keys, keys[0] is None) == (keys[:1] * sends, method == "GET")
    assert (response.text == "paid") == (sends == 2)
    assert response.elapsed is not None


@pytest.mark.parametrize(
    "headers",
    [{"Retry-After": "7"}, {"Date": NOON, "Retry-After": "Fri, 01 Jan 2100 12:00:07 GMT"}],
)
def test_a_429_waits_as_long_as_it_asks(headers, monkeypatch):
    pauses = []
    monkeypatch.setattr(semel.httpx, "time", type("Clock", (), {"sleep": pauses.append}))
    transport, _ = answering(httpx.Response(429, headers=headers), httpx.Response(201))
    assert (blocking(transport).status_code, pauses) == (201, [7])


def test_the_first_event_of_a_stream_does_not_wait_for_the_last():
    events = Body(b"one", b"two")
    transport, _ = answering(httpx.Response(200, stream=events))
    with IdempotencyClient(transport=transport) as http, http.stream("POST", URL) as response:
        assert [(chunk, events.given) for chunk in response.iter_raw()] == [
            (b"one", 1),
            (b"two", 2),
        ]


async def test_nor_in_async_code():
    events = Body(b"one", b"two")
    transport, _ = answering(httpx.Response(200, stream=events))
    async with AsyncIdempotencyClient(transport=transport) as http, http.stream("POST", URL) as got:
        assert [events.given async for _ in got.aiter_raw()] == [1, 2]


@pytest.mark.parametrize("send", [blocking, suspending])
def test_a_body_that_breaks_off_goes_on_from_its_replay(send):
    whole = httpx.Response(201, stream=Body(b"p", b"aid", b" in full"))
    transport, keys = answering(broken(b"pa"), httpx.Response(503), broken(b"p"), whole)
    assert (send(transport).text, len(set(keys))) == ("paid in full", 1)


@pytest.mark.parametrize("send", [blocking, suspending])
@pytest.mark.parametrize(
    ("status", "text", "cause"),
    [(201, "owed", "another body"), (201, "p", "shorter body"), (409, "paid", "status 409")],
)
def test_two_different_answers_are_never_spliced(send, status, text, cause):
    transport, _ = answering(broken(b"pa"), httpx.Response(status, text=text))
    with pytest.raises(httpx.ProtocolError, match=cause):
        send(transport)


@pytest.fixture
def proxy():
    """A forward proxy that answers by itself, with the target and the key that it was sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"{self.path} {len(self.headers['Idempotency-Key'])}".encode())

    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://{HOST}:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("given_as", ["option", "variable"])
async def test_a_client_with_a_proxy_uses_it_and_sends_the_key(proxy, given_as, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    options = {"proxy": proxy} if given_as == "option" else {}
    if not options:
        monkeypatch.setenv("http_proxy", proxy)
    url = f"http://{HOST}:{free_port()}/charges"  # Nothing listens there.
    with IdempotencyClient(retry_for=0, **options) as http:
        assert http.post(url).text == f"{url} 36"
    async with AsyncIdempotencyClient(retry_for=0, **options) as http:
        assert (await http.post(url)).text == f"{url} 36"
