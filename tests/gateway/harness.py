"""A gateway on a thread, an upstream that a test scripts byte by byte, and a client for both."""

import asyncio
import contextlib
import http.client
import json
import socket
import socketserver
import struct
import threading
import uuid
from dataclasses import dataclass

import httpx
import uvloop

import semel
from semel._middleware.options import MiddlewareTimings
from semel_server.gateway.http_gateway import HttpGateway
from semel_server.gateway.settings import GatewaySettings
from semel_server.gateway.timings import GatewayTimings
from tests.support.server import http_get

# Only `sweep` is short. No stall of the machine may end a connection that a test still needs.
TIMINGS = GatewayTimings(
    sweep=0.05,
    connect=30,
    first_call=30,
    keys_fetch=30,
    linger=30,
    drain_unprotected=0.1,
    middleware=MiddlewareTimings(recording=30),
)
# A process answers after 2 s even if a stall has kept its result from being stored.
PATIENCE = ("--wait", "30s")
DEFAULTS = {
    "listen": "127.0.0.1:0",
    "ops_listen": "127.0.0.1:0",
    "operation": "shop",
    "on_unknown": "hold",
    "upstream_deadline": "60s",  # A test that fails must not make the drain wait for 15 minutes.
}
CALLERS = {"caller_header", "caller_jwt", "caller_api_key", "single_tenant"}


def settings_with(**settings):
    caller = {} if CALLERS & settings.keys() else {"caller_header": "X-User"}
    return GatewaySettings.model_validate(DEFAULTS | caller | settings)


@contextlib.contextmanager
def on_a_thread(service):
    """Enter an async context manager on an event loop of its own, for as long as this lasts."""
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(service.__aenter__(), loop).result()
        try:
            yield service
        finally:
            asyncio.run_coroutine_threadsafe(service.__aexit__(None, None, None), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def gateway_on_a_thread(address, timings=TIMINGS, **settings):
    client = semel.AsyncClient(address, namespace=settings.get("namespace"), timeout=30)
    return on_a_thread(HttpGateway(settings_with(**settings), client, timings))


def response(status=201, body=b"", headers=()):
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode("latin-1") + body


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def hang_up(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
CLOSE = object()


@dataclass
class Seen:
    """A request as the upstream got it. `body` is None if it was cut short."""

    line: str
    headers: http.client.HTTPMessage
    body: bytes | None


class Service:
    """An upstream. It gives the `answers` in turn, then repeats the last, by default "run N".

    An answer is a list of steps: bytes to send, an Event to wait for, CLOSE, or a function of the
    socket. Bytes alone are an answer too.
    """

    def __init__(self, *answers, port=0, tls=None):
        self.answers = answers
        self.seen = []
        self.connections = 0
        self._lock = threading.Lock()
        self._port, self._tls = port, tls

    @property
    def runs(self):
        return len(self.seen)

    def __enter__(self):
        service = self

        class Server(socketserver.ThreadingTCPServer):
            daemon_threads = allow_reuse_address = True
            request_queue_size = 128

            def finish_request(self, connection, _):
                with contextlib.suppress(OSError):
                    service._serve(connection)

        self._server = Server(("127.0.0.1", self._port), None)
        self.port = self._server.server_address[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, connection):
        self.connections += 1
        if self._tls:
            connection = self._tls.wrap_socket(connection, server_side=True)
        with connection, connection.makefile("rb") as stream:
            while line := stream.readline():
                headers = http.client.parse_headers(stream)
                seen = Seen(line.decode().strip(), headers, _read_body(stream, headers))
                with self._lock:
                    self.seen.append(seen)
                    number = self.runs
                answers = self.answers or [response(body=b"run %d" % number)]
                answer = answers[min(number, len(answers)) - 1]
                for step in answer if isinstance(answer, list) else [answer]:
                    if step is CLOSE:
                        return
                    if isinstance(step, threading.Event):
                        assert step.wait(60)
                    elif callable(step):
                        step(connection)
                    else:
                        connection.sendall(step)


def _read_body(stream, headers):
    if "Transfer-Encoding" not in headers:
        length = int(headers.get("Content-Length", 0))
        return body if len(body := stream.read(length)) == length else None
    body = b""
    while size := stream.readline().strip():
        body += stream.read(int(size, 16) + 2)[:-2]
        if size == b"0":
            return body
    return None


class Customer:
    """Sends one key to a gateway, or to whatever else has an `address`."""

    def __init__(self, gateway, service=None):
        self.gateway, self.service = gateway, service
        self.key = str(uuid.uuid4())

    def post(self, path="/pay", *, method="POST", user="ann", key=..., headers=(), **request):
        key = self.key if key is ... else key
        headers = httpx.Headers(headers).multi_items()
        headers += [("Idempotency-Key", key)] if key else []
        headers += [("X-User", user)] if user else []
        if method != "GET" and not request.keys() & {"content", "json"}:
            request["content"] = b"pay"
        options = {"timeout": 60, "trust_env": False, "verify": False} | request
        url = f"http://{self.gateway.address}{path}"
        return httpx.request(method, url, headers=headers, **options)

    def get(self, path="/", **request):
        return self.post(path, method="GET", key=None, **request)

    def connect(self, data=b"", source="127.0.0.1"):
        host, port = self.gateway.address.split(":")
        connection = socket.create_connection((host, int(port)), 60, (source, 0))
        connection.sendall(data)
        return connection

    def head(self, *more, length=3, key=None):
        """The start of what `post()` sends."""
        lines = ["POST /pay HTTP/1.1", "Host: 127.0.0.1", "X-User: ann", *more]
        lines += [f"Idempotency-Key: {key or self.key}"]
        lines += [f"Content-Length: {length}" if length else "Transfer-Encoding: chunked"]
        return "\r\n".join([*lines, "", ""]).encode()

    def raw(self, data, source="127.0.0.1"):
        with self.connect(data, source) as connection:
            return read_response(connection)

    def metric(self, series):
        lines = http_get(self.gateway.ops_address, "/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(series))


def read_response(connection):
    with http.client.HTTPResponse(connection) as raw:
        raw.begin()
        return httpx.Response(raw.status, headers=raw.getheaders(), content=raw.read())


def read_to_the_end(connection):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(1 << 16):
            data += more
    return data


def problem(response):
    assert response.headers["Content-Type"] == "application/problem+json"
    name = json.loads(response.content)["type"].removeprefix("urn:semel:problem:")
    assert response.headers["Idempotency-Problem"] == name
    return response.status_code, name


def replayed(response):
    return response.headers.get("Idempotent-Replayed") == "true"
