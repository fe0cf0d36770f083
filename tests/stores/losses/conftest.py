import pytest

from tests.stores.losses.deployment import Deployment


@pytest.fixture
def deploy(make_server, closing):
    return lambda store, redis=None: Deployment(store, redis, make_server, closing)
