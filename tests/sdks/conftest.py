import pytest

from tests.support.server import SemelServer


@pytest.fixture(scope="module")
def server():
    with SemelServer() as server:
        yield server
