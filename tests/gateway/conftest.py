import uuid

import pytest

import semel
from tests.gateway.grpc_harness import bank_files, grpc_gateway, plain_service, through
from tests.gateway.harness import Customer, Service, gateway_on_a_thread
from tests.middleware.banks import Bank, service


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


@pytest.fixture
def open_bank(grpc_addr, closing, client):
    """Starts a gRPC service that takes these steps, and a gateway with these settings."""

    def open_bank(*steps, files=..., handlers=service, **settings):
        bank = Bank(str(uuid.uuid4()), client, steps)
        bank.metadata = []

        def handle(request, context):
            bank.metadata.append([tuple(entry) for entry in context.invocation_metadata()])
            return bank.handle(request, context)

        port = closing(plain_service(handlers(handle), bank_files() if files is ... else files))
        return through(bank, closing(grpc_gateway(grpc_addr, port, **settings)), closing)

    return open_bank
