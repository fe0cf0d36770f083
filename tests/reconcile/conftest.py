import uuid

import pytest

import semel
from tests.client.sides import Blocking, Suspending
from tests.ops.helpers import Api


@pytest.fixture(scope="module")
def backend():
    return "sqlite"


@pytest.fixture
def client(grpc_addr):
    with semel.Client(grpc_addr, timeout=60) as client:
        yield client


@pytest.fixture(params=[Blocking, Suspending], ids=["sync", "async"])
def side(request, grpc_addr, closing):
    return closing(request.param(grpc_addr, timeout=60))


@pytest.fixture
def api(grpc_channel):
    return Api(grpc_channel)


@pytest.fixture
def operation():
    """A reconciler takes all of an operation's keys, so each test has its own."""
    return f"charge-{uuid.uuid4().hex[:8]}"
