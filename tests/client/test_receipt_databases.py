"""What receipts must do on every database, whose locks and snapshots all differ."""

import asyncio
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import sqlalchemy
from django.db import transaction

import semel
from semel import State
from tests.client.ledgers import (
    AlchemyConnection,
    AlchemySession,
    AlchemySessionAfterARead,
    AsyncAlchemySession,
    Django,
    committed,
    django_connection,
    insert,
    open_books,
)
from tests.support.server import SemelServer
from tests.support.waiting import eventually

MYSQL = pytest.param("mysql_books", marks=pytest.mark.extended)
KINDS = [AlchemySession, AlchemySessionAfterARead, AlchemyConnection, AsyncAlchemySession, Django]


class Declined(Exception):
    pass


def decline():
    raise Declined("no funds")


@pytest.fixture(params=[MYSQL, "sqlite_books"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def rows(url, key):
    return lambda: [r[0] for r in committed(url, f"SELECT id FROM ledger WHERE payment = '{key}'")]


@pytest.fixture(scope="module")
def forgetful():
    """A server that has no record of what the shared one did."""
    with SemelServer() as server:
        yield server.address


def protect(client, ledger, **options):
    @client.idempotent("pay", key=lambda key: key, scope="", receipt="db", ignore="then", **options)
    def pay(db, key: str, then=lambda: None) -> int:
        row = ledger.execute(db, insert(key))
        then()
        return row

    return pay


@contextmanager
def block(ledger):
    with (
        ledger.connect() as db,
        transaction.atomic("ledger") if isinstance(ledger, Django) else db.begin(),
    ):
        yield db


@pytest.mark.parametrize("kind", KINDS)
def test_a_payment_commits_once_and_outlives_its_record(kind, url, service, forgetful, key, rows):
    with pytest.raises(Declined):
        kind(url, service.address).pay(key, decline)
    assert rows() == []
    first = kind(url, service.address).pay(key)
    with pytest.raises(semel.MismatchError):
        kind(url, forgetful).pay(key, pytest.fail, amount=2)
    assert [kind(url, forgetful).pay(key, pytest.fail)] == [first] == rows()
    assert committed(url, f"SELECT count(*) FROM semel_receipts r WHERE r.key = '{key}'") == [(1,)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_final_failure_commits_its_receipt_alone(kind, url, service, forgetful, key, rows):
    with pytest.raises(Declined):
        kind(url, service.address, final_on=Declined).pay(key, decline)
    with pytest.raises(semel.StoredError, match="no funds"):
        kind(url, forgetful).pay(key, pytest.fail)
    assert rows() == []


@pytest.mark.parametrize("kind", [AlchemySession, Django])
def test_the_caller_decides_in_its_own_transaction(kind, url, service, client, key, rows, threads):
    ledger = kind(url, service.address)
    pay = protect(client, ledger)
    with suppress(Declined), block(ledger) as db:
        pay(db, key)
        decline()
    assert (rows(), client.lookup(key, operation="pay").result) == ([], None)

    def duplicate():
        with block(ledger) as db:
            if url.startswith("mysql"):  # Takes a snapshot that lacks the receipt.
                ledger.execute(db, "SELECT count(*) FROM semel_receipts")
            return pay(db, key, pytest.fail)

    with block(ledger) as db:
        first = pay(db, key)
        assert pay(db, key, pytest.fail) == first
        later = threads.submit(duplicate)
        assert not wait([later], timeout=0.3).done
    assert [later.result()] == [first] == rows()
    eventually(lambda: client.lookup(key, operation="pay").state is State.COMPLETED)


@pytest.mark.filterwarnings("ignore:nested transaction already deassociated")
@pytest.mark.parametrize("kind", [AlchemySession, AlchemySessionAfterARead, Django])
def test_a_rollback_that_the_library_does_not_see_is_not_a_success(kind, url, client, key, rows):
    ledger = kind(url, None)
    with ledger.connect() as db, pytest.raises(Exception, match=r"(?i)rolled back|savepoint"):
        driver = db.connection if kind is not Django else lambda: db
        protect(client, ledger, final_on=Exception)(db, key, lambda: driver().connection.rollback())
    assert (rows(), client.lookup(key, operation="pay").state) == ([], State.UNKNOWN)


@pytest.mark.extended
@pytest.mark.parametrize("kind", [AlchemySessionAfterARead, Django])
def test_a_paused_owner_sees_past_its_snapshot(
    kind, mysql_books, make_proxy, service, key, threads
):
    proxy, answers = make_proxy(service.address), []

    def pause():
        proxy.cut()
        answers.append(threads.submit(kind(mysql_books, service.address).pay, key).result())
        proxy.heal()

    assert [kind(mysql_books, proxy.address, lease=0.2).pay(key, pause)] == answers


@pytest.fixture(params=["postgresql", pytest.param("mysql", marks=pytest.mark.extended), "sqlite"])
def empty(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/empty.db"
    server = request.getfixturevalue("mariadb" if request.param == "mysql" else "postgres")
    return server.create_database()


def test_the_schema_serves_a_django_migration(empty, service, key):
    connection = django_connection(empty, "migration")
    with connection.cursor() as cursor:
        for statement in semel.receipts.schema(connection.vendor):
            cursor.execute(statement, None)
    connection.close()
    open_books(empty, Django)
    assert Django(empty, service.address).pay(key) == 1


@pytest.mark.parametrize("kind", [AlchemySession, Django])
def test_pruning_takes_only_old_receipts(empty, service, forgetful, key, kind):
    ledger = kind(open_books(empty, kind), service.address)
    ledger.pay(key + "-old")
    committed(empty, "UPDATE semel_receipts SET created_at = '2020-01-01 00:00:00'")
    ledger.pay(key)
    with ledger.connect() as db, semel.Client(forgetful) as client:
        options = {"older_than": 8 * 86400, "client": client}
        assert semel.receipts.prune(db, namespace="other", **options) == 0
        assert semel.receipts.prune(db, namespace="default", **options) == 1
    assert committed(empty, "SELECT r.key FROM semel_receipts r") == [(key,)]


def test_erasure_takes_one_accounts_results_and_leaves_its_keys_used(empty, client, forgetful, key):
    ledger = AlchemySession(open_books(empty), None)

    def call(client, db, operation, account, number=0):
        options = {"key": lambda: f"{key}-{number}", "scope": account, "receipt": "db"}
        return client.idempotent(operation, **options)(lambda db: f"card of {account}")(db)

    hers = [("pay", "ann b"), ("re:fund", "ann b"), ("http", "ann%20b")]
    others = [("pay", "ann b "), ("pay", "Ann b"), ("pay", "x:ann b"), ("ann b", "")]
    with ledger.connect() as db, semel.Client(forgetful) as later:
        for name in hers + others:
            call(client, db, *name)
        for number in range(1, 101):
            call(client, db, "pay", "ann b", number)
        assert semel.receipts.erase(db, namespace="other", account="ann b") == 0
        assert semel.receipts.erase(db, namespace="default", account="ann b") == 103
        for name in hers:
            with pytest.raises(semel.ResultOmittedError):
                call(later, db, *name)
        for name in others:
            assert call(later, db, *name) == f"card of {name[1]}"
    results = [bytes(row[0]) for row in committed(empty, "SELECT result FROM semel_receipts")]
    assert sum(b"card of" in result for result in results) == len(others)
    with ledger.connect() as db:
        erase = partial(semel.receipts.erase, db, namespace="default")
        assert [erase(scope="pay:Ann b", key=f"{key}-{n}") for n in (1, 0, 0)] == [0, 1, 0]
        assert [erase(scope=scope) for scope in ("ann", "ann b")] == [0, 1]

    async def again():
        async with await AsyncAlchemySession(empty, None).connect() as db:
            return await semel.receipts.aerase(db, namespace="default", account="ann b")

    assert asyncio.run(again()) == 0


@pytest.mark.extended
@pytest.mark.parametrize("kind", [AlchemySession, AlchemyConnection, Django])
def test_mysql_is_sent_no_statement_that_would_commit_early(mysql_books, client, key, kind):
    ledger = kind(mysql_books, None)
    pay = protect(client, ledger)

    def make(table):
        statement = f"CREATE {table} scratch (a int)"
        if kind is Django:
            return db.cursor().execute(statement)
        return db.execute(sqlalchemy.text(statement))

    with ledger.connect() as db:
        with pytest.raises(semel.ReceiptError, match="MySQL commits before CREATE"):
            pay(db, key, partial(make, "TABLE"))
        row = pay(db, key, partial(make, "TEMPORARY TABLE"))
    assert committed(mysql_books, f"SELECT id FROM ledger WHERE payment = '{key}'") == [(row,)]
