import pytest

import semel
from tests.gateway.harness import Customer, Service, gateway_on_a_thread


@pytest.fixture(scope="module")
def backend():
    return "sqlite"


@pytest.fixture
def client(grpc_addr):
    with semel.Client(grpc_addr, timeout=30) as client:
        yield client


@pytest.fixture
def open_shop(grpc_addr, closing):
    """Starts a service with these answers and a gateway with these settings. Gives a customer."""

    def open_shop(*answers, address=grpc_addr, **settings):
        service = closing(Service(*answers))
        gateway = closing(gateway_on_a_thread(address, **{"upstream": service.url} | settings))
        return Customer(gateway, service)

    return open_shop
