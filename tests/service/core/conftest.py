from functools import partial

import pytest

from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from tests.conftest import BACKENDS, EVERY_BACKEND, SHARDED
from tests.service.core.harness import Key, SteeredServer, connect

# How `begin`, `send` and `Key` reach the server. No store knows how an operation came, so each
# backend takes one way, and a test that runs on them all covers all three.
WAYS = {"sqlite": "stream", "postgres": "unary", "postgres+redis": "stream", "redis-store": "batch"}
WAYS["shards"] = "stream"


@pytest.fixture(scope="module", params=EVERY_BACKEND)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def storage(request, backend):
    return _storage(request, backend)


def _storage(request, backend):
    settings = (BACKENDS | SHARDED)[backend](request.getfixturevalue)
    return settings | {"shards": 2} if backend in SHARDED else settings


@pytest.fixture(scope="module")
def grpc_stub(grpc_channel, backend):
    stub = IdempotencyServiceStub(grpc_channel)
    stub.way, stub.channel = WAYS[backend], grpc_channel
    return stub


@pytest.fixture(scope="module")
def grpc_server(storage):
    with SteeredServer(**storage) as server:
        yield server


@pytest.fixture
def new_key(grpc_stub):
    return partial(Key, grpc_stub)


@pytest.fixture
def key(new_key):
    return new_key()


@pytest.fixture
def advance(grpc_server):
    return grpc_server.advance


@pytest.fixture
def own_storage(request, backend):
    """Like `storage`, for one test alone."""
    return _storage(request, backend)


@pytest.fixture
def start(closing):
    """Starts another server in this process."""
    return lambda *args, **options: closing(SteeredServer(*args, **options))


@pytest.fixture
def stub_for(closing):
    return lambda server: IdempotencyServiceStub(closing(connect(server.address)))
