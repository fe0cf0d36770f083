import uuid

import pytest

import semel
from tests.client.sides import Blocking, Suspending


@pytest.fixture(scope="module", params=["sqlite"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def client(grpc_addr):
    with semel.Client(grpc_addr, timeout=60) as client:
        yield client


@pytest.fixture(scope="module", params=[Blocking, Suspending], ids=["sync", "async"])
def side(request, grpc_addr):
    with request.param(grpc_addr, timeout=60) as side:
        yield side


@pytest.fixture
def key():
    return uuid.uuid4().hex
