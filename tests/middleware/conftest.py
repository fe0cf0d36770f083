import socket
import uuid

import grpc
import httpx
import pytest

import semel
from tests.gateway.grpc_harness import serve_gateway
from tests.middleware.apps import FRAMEWORKS, PATIENT, Shop, django_settings
from tests.middleware.banks import DIRECT, Bank, serve, serve_aio


@pytest.fixture(scope="module")
def backend():
    return "sqlite"


@pytest.fixture(scope="module")
def server_settings():
    return {"namespaces": {"default": {}, "brief": {"retention": "1s", "max_retention": "90d"}}}


@pytest.fixture(scope="module", autouse=True)
def configured_django():
    with django_settings():
        yield


@pytest.fixture
def key():
    return str(uuid.uuid4())


@pytest.fixture
def client(grpc_addr):
    with semel.Client(grpc_addr) as client:
        yield client


class Site(Shop):
    """A running shop, and a customer who sends one key."""

    def __init__(self, key, client):
        super().__init__()
        self.key = key
        self.client = client
        self.port = None

    def post(self, path="/pay", *, method="POST", user="ann", key=..., headers=(), **request):
        key = self.key if key is ... else key
        headers = httpx.Headers(headers).multi_items()
        headers += [("Idempotency-Key", key)] if key is not None else []
        headers += [("X-User", user)] if user is not None else []
        if not request.keys() & {"content", "data", "files", "json"}:
            request["content"] = b"pay"
        url = f"http://127.0.0.1:{self.port}{path}"
        return httpx.request(
            method, url, headers=headers, timeout=30, trust_env=False, verify=False, **request
        )

    def connect(self, length=3):
        """Send what `post()` sends, and return the open socket."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        connection.sendall(
            f"POST /pay HTTP/1.1\r\nHost: 127.0.0.1\r\nX-User: ann\r\n"
            f"Idempotency-Key: {self.key}\r\nContent-Length: {length}\r\n\r\npay".encode()
        )
        return connection

    def state(self):
        return self.client.lookup(self.key, operation="http", scope="ann").state


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def open_site(framework, grpc_addr, closing, key, client):
    def open_site(*answers, address=grpc_addr, **options):
        site = Site(key, client)
        site.address = address
        site.answers = answers or site.answers
        if "reconcile" not in options:
            options.setdefault("on_unknown", "retry")
        options.setdefault("operation", "http")
        options.setdefault("timings", PATIENT)
        site.port = closing(FRAMEWORKS[framework](site, address, options))
        return site

    return open_site


@pytest.fixture(params=["sync", "aio", "aio with a plain handler", "gateway"])
def open_bank(request, closing, grpc_addr, key, client):
    def open_bank(*steps, address=grpc_addr, **options):
        bank = Bank(key, client, steps)
        if "reconcile" not in options:
            options.setdefault("on_unknown", "retry")
        bank.is_async = request.param == "aio"
        behavior = bank.handle_async if bank.is_async else bank.handle
        bank.is_proxied = request.param == "gateway"
        server = {"sync": serve, "gateway": serve_gateway}.get(request.param, serve_aio)
        port = closing(server(behavior, address, options))
        bank.channel = closing(grpc.insecure_channel(f"127.0.0.1:{port}", DIRECT))
        return bank

    return open_bank
