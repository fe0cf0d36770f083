"""HTTP as old clients, careless services and cloud balancers speak it."""

import threading
from dataclasses import replace

import aiohttp
import pytest
from uvicorn.protocols.http import httptools_impl

from semel_server.core.errors import ConfigError
from semel_server.gateway import attempts
from semel_server.gateway.timings import GatewayTimings
from tests.gateway.harness import (
    CHUNKED,
    CLOSE,
    TIMINGS,
    chunk,
    problem,
    read_response,
    read_to_the_end,
    replayed,
    response,
)
from tests.support.ports import free_port
from tests.support.waiting import eventually

GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.mark.parametrize(
    "answer", [[CHUNKED, chunk(b"pa"), chunk(b"id"), chunk(b"")], response(200, b"paid")]
)
def test_an_http_1_0_client_gets_no_chunks(open_shop, answer):
    shop = open_shop(answer)
    payment = shop.head("Expect: 100-continue").replace(b"HTTP/1.1", b"HTTP/1.0") + b"pay"
    for request in (b"GET / HTTP/1.0\r\n\r\n", payment, payment):
        with shop.connect(request) as connection:
            head, body = read_to_the_end(connection).split(b"\r\n\r\n", 1)
        assert (head[:12], body, b"transfer-encoding" in head) == (b"HTTP/1.1 200", b"paid", False)
    assert shop.service.runs == 2


def test_half_a_download_never_looks_whole_in_http_1_0(open_shop):
    shop = open_shop([CHUNKED, chunk(b"half"), CLOSE])
    with shop.connect(b"GET / HTTP/1.0\r\n\r\n") as connection, pytest.raises(ConnectionResetError):
        while connection.recv(1000):
            pass


@pytest.mark.parametrize("length", [0, 3, 300_000])
def test_bytes_that_are_not_utf_8_arrive_unchanged(open_shop, length):
    shop = open_shop(timings=replace(TIMINGS, upstream_idle=60))
    body, cookie = (b"\xe9\r\n\r\n" * length)[:length], b"a=caf\xe9; b=caf\xc3\xa9\xa0\x85"
    head = shop.head("Cookie: ?", length=str(length)).replace(b"?", cookie)
    assert [shop.raw(head + body).text for _ in range(2)] == ["run 1", "run 1"]
    assert shop.raw(GET.replace(b"\r\n\r\n", b"\r\nCookie: %s\r\n\r\n" % cookie)).text == "run 2"
    assert shop.get().text == "run 3"
    sent = [(it.headers.get("Cookie", "").encode("latin-1"), it.body) for it in shop.service.seen]
    assert (sent, shop.service.connections) == ([(cookie, body), (cookie, b""), (b"", b"")], 1)


TWICE = response(201, b"paid", ["X-A: b", "content-length:4"])


@pytest.mark.parametrize(
    "answer",
    [
        TWICE,
        b"HTTP/1.1 201 X\r\nContent-Length: 4, 4\r\n\r\npaid",
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + TWICE,
        [
            step
            for byte in TWICE
            for step in (bytes([byte]), lambda _: threading.Event().wait(0.001))
        ],
    ],
    ids=["twice", "as a list", "after early hints", "byte by byte"],
)
def test_an_equal_content_length_may_be_repeated(open_shop, answer):
    shop = open_shop(answer)
    for got in (shop.get(), shop.post(), again := shop.post()):
        assert (got.text, got.headers.get_list("Content-Length")) == ("paid", ["4"])
    assert replayed(again)


def test_a_body_that_looks_like_a_head_is_left_alone(open_shop):
    shop = open_shop(response(200, TWICE))
    assert shop.get().content == TWICE


@pytest.mark.parametrize(
    ("target", "line"),
    [("http://shop.example:81/a?b", "GET /a?b"), ("HTTPS://shop.example:81?b", "GET /?b")],
)
def test_an_absolute_target_outranks_host(open_shop, target, line):
    shop = open_shop()
    shop.raw(f"GET {target} HTTP/1.1\r\nHost: other.example\r\n\r\n".encode())
    [seen] = shop.service.seen
    assert seen.line == f"{line} HTTP/1.1"
    assert seen.headers.get_all("Host") == [seen.headers["X-Forwarded-Host"]] == ["shop.example:81"]


def test_http_1_1_needs_one_valid_host(open_shop):
    shop = open_shop()
    for head in (
        b"GET / HTTP/1.1",
        b"GET http://shop.example/ HTTP/1.1",
        b"GET / HTTP/1.1\r\nHost: shop.example/admin",
        b"GET http://ann@shop.example/ HTTP/1.1\r\nHost: a",
        b"OPTIONS * HTTP/1.1\r\nHost: a",
    ):
        assert problem(shop.raw(head + b"\r\n\r\n")) == (400, "malformed"), head
    assert shop.raw(b"GET / HTTP/1.1\r\nHost: [::1]:80\r\n\r\n").text == "run 1"


def idle_for(shop, seconds):
    """Runs the sweep that would come after so long, and says how many connections it left."""
    [connection, *_] = connections = shop.gateway._listener.connections()
    done = threading.Event()
    for each in connections:
        assert each.timeout_keep_alive > seconds
        each.loop.call_soon_threadsafe(each.sweep, seconds)
    connection.loop.call_soon_threadsafe(done.set)
    assert done.wait(30)
    return sum(not each.transport.is_closing() for each in connections)


@pytest.mark.parametrize(("max_connections", "left"), [(1024, 1), (1, 0)])
def test_an_idle_connection_outlasts_600_s_unless_it_keeps_others_out(
    open_shop, max_connections, left
):
    shop = open_shop(timings=GatewayTimings(sweep=600), max_connections=max_connections)
    with shop.connect(GET) as connection:
        read_response(connection)
        eventually(lambda: shop.metric("semel_gateway_requests_total"))
        assert idle_for(shop, 605) == left


def test_the_gateways_own_answers_can_be_read_by_sdks_and_by_pages(open_shop, monkeypatch):
    gate = threading.Event()
    shop = open_shop(CLOSE, [gate, CLOSE], upstream_timeout="1s", client_timeout="1s")
    origin = {"Origin": "https://shop.example"}
    answers = [
        open_shop(upstream=f"127.0.0.1:{free_port()}").post(headers=origin),
        shop.post(headers=origin),
        shop.post(headers=origin, key=f"{shop.key}-late"),
        shop.raw(shop.head("Origin: https://shop.example") + b"p"),
    ]
    gate.set()
    monkeypatch.setattr(attempts, "_attempt_headers", lambda _: 1 / 0)
    answers.append(shop.post(headers=origin, key=f"{shop.key}-bug"))
    names = ["upstream-unreachable", "upstream-failed", "upstream-timeout", "too-slow", "internal"]
    assert [problem(it)[1] for it in answers] == names
    assert [it.json()["error"]["code"] for it in answers] == names
    assert [it.headers.get("Access-Control-Allow-Origin") for it in answers] == [
        *origin.values()
    ] * 5


ORIGIN = "Origin: https://shop.example"
NO_SWEEPS = replace(TIMINGS, sweep=600)


def test_a_slow_body_gets_the_same_headers_from_either_timer(open_shop):
    hasty = open_shop(timings=NO_SWEEPS, client_timeout="100ms")
    from_app = hasty.raw(hasty.head(ORIGIN) + b"p")
    shop = open_shop(timings=NO_SWEEPS, client_timeout="600s")
    with shop.connect(shop.head(ORIGIN, "Expect: 100-continue")) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 100")  # The app is reading the body.
        idle_for(shop, 605)
        from_connection = read_response(connection)
    assert problem(from_connection) == (408, "too-slow")
    assert from_connection.headers["Access-Control-Allow-Origin"] == "https://shop.example"
    for answer in (from_app, from_connection):
        del answer.headers["Date"]
    assert from_connection.headers == from_app.headers


@pytest.mark.parametrize(
    ("body", "expected"),
    [(b"zz\r\n", (400, "malformed")), (b"0\r\nA: " + b"b" * 2**20, (431, "headers-too-large"))],
    ids=["bad chunk", "long trailer"],
)
def test_a_page_can_read_the_refusal_of_a_bad_body(open_shop, body, expected):
    shop = open_shop()
    answer = shop.raw(shop.head(ORIGIN, length=None) + body)
    assert problem(answer) == expected
    assert answer.headers["Access-Control-Allow-Origin"] == "https://shop.example"
    assert (answer.headers.get_list("Connection"), shop.service.runs) == (["close"], 0)


def test_a_refused_head_gets_no_cors_headers_from_the_request_before_it(open_shop):
    shop = open_shop()
    with shop.connect(shop.head(ORIGIN) + b"pay") as connection:
        assert read_response(connection).status_code == 201
        connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
        answer = read_response(connection)
    assert problem(answer) == (400, "malformed")
    assert "Access-Control-Allow-Origin" not in answer.headers


def test_a_library_that_lacks_a_name_stops_the_start(open_shop, monkeypatch):
    def without(name, kind):
        def init(self, *args, original=kind.__init__, **kwargs):
            original(self, *args, **kwargs)
            delattr(self, name)

        return init

    for library, kind, name in [
        ("uvicorn", httptools_impl.RequestResponseCycle, "disconnected"),
        ("aiohttp", aiohttp.TCPConnector, "_factory"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(kind, "__init__", without(name, kind))
            with pytest.raises(ConfigError, match=f"cannot use {library} .* has no {name};"):
                open_shop()
