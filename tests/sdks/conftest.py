import pytest

from tests.support.mariadb import MariaDB
from tests.support.server import SemelServer


@pytest.fixture(scope="module")
def server():
    with SemelServer() as server:
        yield server


@pytest.fixture(scope="module")
def mariadb():
    with MariaDB() as server:
        yield server
