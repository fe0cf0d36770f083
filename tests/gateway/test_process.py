"""`semel gateway` as a process: its start, its log, its drain and its memory."""

import hashlib
import http.server
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from semel import State
from semel_server.core.errors import ConfigError
from tests.gateway.harness import (
    CHUNKED,
    PATIENCE,
    Customer,
    Service,
    chunk,
    gateway_on_a_thread,
    hang_up,
    read_response,
    read_to_the_end,
    replayed,
    response,
)
from tests.support.gateway import GatewayProcess
from tests.support.ports import free_port
from tests.support.waiting import eventually

SHOP = ["--operation", "shop", "--on-unknown", "hold", "--caller-header", "X-User", *PATIENCE]
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture
def start_shop(closing, grpc_addr):
    def start_shop(*answers, flags=("--address", grpc_addr)):
        service = closing(Service(*answers))
        return Customer(closing(GatewayProcess("--upstream", service.url, *SHOP, *flags)), service)

    return start_shop


def test_each_request_has_one_line_and_a_count_and_neither_holds_a_secret(start_shop):
    shop = start_shop(response(201, b"SECRET", ["Set-Cookie: SECRET"]), b"SECRET\r\n\r\n")
    shop.key += "SECRET"
    headers = {"Authorization": "SECRET", "Traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
    for body in (b"SECRET", b"SECRET", b"SECRET, changed"):
        shop.post("/SECRET?SECRET", user="SECRET", headers=headers, content=body)
    shop.get("/SECRET")
    shop.raw(b"SECRET\r\n\r\n")
    eventually(lambda: len(shop.gateway.events("request")) == 5)
    lines = shop.gateway.events("request")
    assert [(it["decision"], it["status"], it.get("problem")) for it in lines] == [
        ("ran", 201, None),
        ("replayed", 201, None),
        ("refused", 422, "mismatch"),
        ("passed", 502, "upstream-failed"),
        ("refused", 400, "malformed"),
    ]
    assert (lines[0]["attempt"], lines[0]["route"], lines[0]["trace_id"]) == (1, "*", TRACE)
    assert shop.metric('semel_gateway_requests_total{decision="replayed",route="*",status="2') == 1
    assert shop.metric('semel_gateway_problems_total{problem="mismatch"') == 1
    assert shop.metric("semel_gateway_request_seconds_count") == 4
    assert "SECRET" not in shop.gateway.get("/metrics")[1]
    assert shop.gateway.stop() == 0
    assert "SECRET" not in shop.gateway.log()
    assert "error" not in {json.loads(line)["level"] for line in shop.gateway.log().splitlines()}


def test_a_drain_lets_protected_requests_finish_and_be_recorded(start_shop, client):
    gate = threading.Event()
    shop = start_shop([gate, response(201, b"paid")])
    assert shop.gateway.get("/readyz") == (200, "ready\n")
    left = shop.connect(shop.head(key=f"left-{shop.key}") + b"pay")
    with shop.connect(shop.head() + b"pay") as waiting, shop.connect() as idle:
        eventually(lambda: shop.service.runs == 2)
        hang_up(left)
        shop.gateway.send_signal(signal.SIGTERM)
        assert read_to_the_end(idle) == b""
        assert (shop.gateway.get("/readyz")[0], shop.gateway.get("/healthz")[0]) == (503, 200)
        with pytest.raises(ConnectionRefusedError):
            shop.connect()
        gate.set()
        answer = read_response(waiting)
    assert (answer.text, answer.headers["Connection"], shop.gateway.wait()) == ("paid", "close", 0)
    for key in (shop.key, f"left-{shop.key}"):
        assert client.lookup(key, operation="shop", scope="ann").result.body == b"paid"


def test_a_drain_ends_streams_and_a_protected_one_last(grpc_addr, closing, client):
    def endless(connection):
        while not threading.Event().wait(0.05):
            connection.sendall(chunk(b"tick"))

    service = closing(Service([CHUNKED, endless]))
    running = gateway_on_a_thread(
        grpc_addr, upstream=service.url, upstream_timeout="3s", upstream_deadline="4s"
    )
    shop = Customer(running.__enter__())
    with (
        shop.connect(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n") as events,
        shop.connect(shop.head() + b"pay") as payment,
        ThreadPoolExecutor() as pool,
    ):
        eventually(lambda: service.runs == 2)
        pool.submit(running.__exit__, None, None, None)
        cut = [read_to_the_end(events), read_to_the_end(payment)]
    assert not any(stream.endswith(chunk(b"")) for stream in cut)
    assert client.lookup(shop.key, operation="shop", scope="ann").state is State.UNKNOWN


def test_the_embedded_server_keeps_keys_across_a_restart(start_shop):
    shop = start_shop(flags=["--embedded", f"127.0.0.1:{free_port()}", "--namespace", "payments"])
    assert shop.post().text == "run 1"
    shop.gateway.restart()
    assert replayed(shop.post())
    assert (shop.gateway.directory / "semel.db").exists()


def test_an_address_wins_over_the_embedded_server_and_may_be_down_at_start(start_shop):
    shop = start_shop(flags=["--embedded", "127.0.0.1:0", "--address", f"127.0.0.1:{free_port()}"])
    assert shop.get().text == "run 1"
    assert shop.gateway.events("semel_unavailable")
    assert not (shop.gateway.directory / "semel.db").exists()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"namespace": "typo"}, "namespace"),
        ({"address": "http://semel:50051"}, "address"),
        ({"lease": "2d"}, "lease"),
        ({"routes": {"hook": {"path": "/hook", "key": "id"}}}, "routes.hook: key must be"),
        ({"listen_cert": "none.pem", "listen_key": "none.pem"}, "listen_cert"),
        ({"upstream": "https://127.0.0.1:1", "upstream_ca": "none.pem"}, "upstream_ca"),
    ],
)
def test_what_only_shows_at_start_stops_it(open_shop, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        open_shop(**settings)


def test_a_mistake_is_one_line_and_status_2():
    command = [sys.executable, "-m", "semel_server", "gateway", "--upstream", "http://shop", *SHOP]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command += ["--listen", f"127.0.0.1:{taken.getsockname()[1]}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert done.stderr.startswith("semel: listen: cannot listen on")


class Digest(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        digest, left = hashlib.sha256(), int(self.headers["Content-Length"])
        while left and (data := self.rfile.read(min(left, 1 << 16))):
            digest.update(data)
            left -= len(data)
        self.wfile.write(response(200, digest.digest()))


@pytest.mark.extended
def test_a_gigabyte_passes_in_under_150_mb(closing, grpc_addr):
    service = closing(http.server.HTTPServer(("127.0.0.1", 0), Digest))
    threading.Thread(target=service.handle_request, daemon=True).start()
    flags = ["--upstream", f"127.0.0.1:{service.server_port}", "--address", grpc_addr]
    shop = Customer(closing(GatewayProcess(*flags, *SHOP)))
    block, digest, peak = bytes(range(256)) * 4096, hashlib.sha256(), 0
    process = psutil.Process(shop.gateway.pid)
    with shop.connect(
        b"PUT /file HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % 2**30
    ) as connection:
        for _ in range(1024):
            connection.sendall(block)
            digest.update(block)
            peak = max(peak, process.memory_info().rss)
        assert read_response(connection).content == digest.digest()
    print(f"peak memory: {peak / 1e6:.0f} MB")
    assert peak < 150e6
