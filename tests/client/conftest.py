import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import semel
from tests.client.ledgers import Psycopg, open_books
from tests.client.shops import Shop
from tests.client.sides import Blocking, Suspending
from tests.support.mariadb import MariaDB
from tests.support.server import SemelServer

CONFIG = """
[namespaces.payments]
[namespaces.brief]
retention = "1s"
"""


@pytest.fixture(scope="session")
def service(postgres, redis):
    """A shared server on Postgres and Redis. Tests that break it use a proxy."""
    with SemelServer(postgres.create_database(), redis.url, config=CONFIG) as server:
        yield server


@pytest.fixture(params=[Blocking, Suspending], ids=["sync", "async"])
def make_side(request, closing):
    return lambda *args, **options: closing(request.param(*args, **options))


@pytest.fixture
def side(make_side, service):
    return make_side(service.address, namespace="payments")


@pytest.fixture
def key():
    return uuid.uuid4().hex


@pytest.fixture
def threads():
    with ThreadPoolExecutor(64) as pool:
        yield pool


@pytest.fixture(scope="module")
def books(postgres):
    """The URL of an application's database, with a ledger and the table of receipts."""
    return open_books(postgres.create_database(), Psycopg)


@pytest.fixture(scope="module")
def sqlite_books(tmp_path_factory):
    return open_books(f"sqlite:///{tmp_path_factory.mktemp('books')}/books.db")


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="module")
def mysql_books(mariadb):
    return open_books(mariadb.create_database())


@pytest.fixture
def rows(postgres, books, key):
    """The ids of the committed ledger rows for this test's key."""
    query = "SELECT id FROM ledger WHERE payment = %s"
    return lambda: [row[0] for row in postgres.sql(query, [key], url=books)]


@pytest.fixture
def client(service):
    with semel.Client(service.address) as client:
        yield client


@pytest.fixture
def open_shop(request, client, closing):
    def make(kind, books="books"):
        ledger = kind(request.getfixturevalue(books), None)
        return Shop(ledger, closing(ledger.connect()), client)

    return make
