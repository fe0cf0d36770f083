"""When the caller of a function with a receipt waits for its Complete."""

import psycopg
import pytest

import semel
from semel import State
from tests.client.ledgers import insert

NAMES = {"key": lambda payment: payment, "scope": "", "receipt": "db", "ignore": "then"}


def pay(db, payment: str, then) -> int:
    [(row,)] = db.execute(insert(payment))
    then()
    return row


@pytest.fixture
def proxy(make_proxy, service):
    return make_proxy(service.address)


@pytest.fixture
def connect(books, closing):
    return lambda: closing(psycopg.connect(books, autocommit=True))


def test_the_caller_goes_on_and_a_retry_gets_its_result(proxy, client, connect, key, rows, threads):
    with semel.Client(proxy.address, timeout=60) as slow:
        call = threads.submit(slow.idempotent("pay", **NAMES)(pay), connect(), key, proxy.stall)
        assert [call.result(timeout=40)] == rows()
        assert client.lookup(key, operation="pay").state is State.STARTED
        retry = threads.submit(client.idempotent("pay", **NAMES)(pay), connect(), key, pytest.fail)
        proxy.heal()
        assert [retry.result()] == rows()


def test_closing_the_client_waits_for_the_complete(proxy, client, connect, key):
    with semel.Client(proxy.address) as slow:
        slow.idempotent("pay", **NAMES)(pay)(connect(), key, lambda: proxy.delay(requests=0.2))
    assert client.lookup(key, operation="pay").state is State.COMPLETED


@pytest.mark.parametrize("options", [{"wait": 0}, {"after": lambda _: None}], ids=["wait", "after"])
def test_the_caller_waits_if_a_retry_would_not(proxy, client, connect, key, options):
    with semel.Client(proxy.address, timeout=60) as slow:
        protected = slow.idempotent("pay", **NAMES, **options)(pay)
        protected(connect(), key, lambda: proxy.delay(requests=0.2))
        assert client.lookup(key, operation="pay").state is State.COMPLETED
