"""Fixtures for real servers. Shared ones last the whole run; break only those from a factory."""

import os
from contextlib import ExitStack
from unittest.mock import patch
from weakref import WeakValueDictionary

import pytest

from semel.v1.idempotency_pb2_grpc import IdempotencyServiceStub
from semel_server.app.background import BackgroundServer
from semel_server.config import Config
from tests.support.certificates import Certificates
from tests.support.citus import Citus, shared_shard_urls
from tests.support.patient import patient_timings
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.redis import Redis
from tests.support.server import SemelServer

pytest_plugins = ["tests.support.tiers"]

# A test that runs make must not inherit the arguments of the make that runs the tests.
for _name in ("ARGS", "MAKEFLAGS", "MAKELEVEL"):
    os.environ.pop(_name, None)

# What service tests run on. Each entry gives the server's storage settings, from a function
# that fetches fixtures, so that only the servers it names are started.
BACKENDS = {
    "sqlite": lambda get: {"store": f"sqlite:///{get('tmp_path_factory').mktemp('db')}/semel.db"},
    "postgres": lambda get: {"store": get("postgres").create_database()},
    "postgres+redis": lambda get: {
        "store": get("postgres").create_database(),
        "redis": get("redis").url,
    },
    "redis-store": lambda get: {"store": get("new_redis")().url},
}

# The same with every namespace in shards, for the modules that ask for EVERY_BACKEND.
SHARDED = {
    "shards": lambda get: get("same_shards_for_all") or BACKENDS["postgres+redis"](get),
    "citus": lambda get: {"store": get("closing")(Citus()).url},
}
EVERY_BACKEND = [*BACKENDS, pytest.param("shards", marks=pytest.mark.extended)]
ON_CITUS = pytest.param("citus", marks=pytest.mark.citus)

# A busy disk can hold a commit past the server's timeout. Only a power cut would need the flush.
NO_FLUSH = {"fsync": "off"}


@pytest.fixture(scope="module", autouse=True)
def own_functions():
    """A reconciler consults every decorated function of its process. Hides other modules'."""
    with patch("semel._attempt.declared._declared", WeakValueDictionary()):
        yield


@pytest.fixture(scope="session")
def postgres():
    with Postgres(NO_FLUSH) as server:
        yield server


@pytest.fixture(scope="session")
def citus():
    with Citus() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="module")
def new_redis():
    """Starts an empty Redis that lasts as long as the module, to serve as a store."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(Redis())


@pytest.fixture(scope="session")
def certificates():
    return Certificates()


@pytest.fixture
def database(postgres):
    """The URL of an empty database in the shared Postgres."""
    return postgres.create_database()


@pytest.fixture
def timings():
    """Long timeouts for this test's stores and servers, which see any change to them."""
    return patient_timings()


@pytest.fixture
def closing():
    """Takes a context manager, enters it, and leaves it when the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(scope="module")
def same_shards_for_all():
    """Namespaces share their shards, as on other backends they share a store. It saves CPU."""
    with patch("semel_server.app.stores.shard_urls", shared_shard_urls):
        yield


@pytest.fixture
def make_postgres(closing):
    return lambda settings=None: closing(Postgres(NO_FLUSH | (settings or {})))


@pytest.fixture
def make_redis(closing):
    return lambda *args, **options: closing(Redis(*args, **options))


@pytest.fixture
def make_server(closing):
    return lambda *args, **options: closing(SemelServer(*args, **options))


@pytest.fixture
def make_proxy(closing):
    return lambda target: closing(Proxy(target))


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    """The name of each backend in turn. Override it in a module to run on fewer."""
    return request.param


@pytest.fixture(scope="module")
def storage(request, backend):
    """The `store` and `redis` settings of a fresh backend."""
    return (BACKENDS | SHARDED)[backend](request.getfixturevalue)


@pytest.fixture(scope="module")
def server_settings():
    """Override in a module to give `grpc_server` namespaces or other settings."""
    return {}


@pytest.fixture(scope="module")
def grpc_server(storage, server_settings):
    """Replaces pytest-grpc's synchronous server with the real one, on a thread."""
    config = Config(listen="127.0.0.1:0", ops_listen="127.0.0.1:0", **storage, **server_settings)
    with BackgroundServer(config, timings=patient_timings()) as server:
        yield server


@pytest.fixture(scope="module")
def grpc_addr(grpc_server):
    return grpc_server.address


@pytest.fixture(scope="module")
def grpc_channel(grpc_create_channel):
    # A channel obeys http_proxy even for loopback.
    with grpc_create_channel(options=[("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


@pytest.fixture(scope="module")
def grpc_stub_cls():
    return IdempotencyServiceStub
