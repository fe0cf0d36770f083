"""Receipts, on every library."""

from datetime import timedelta

import psycopg
import pytest

import semel
from semel import State
from tests.client.ledgers import LEDGERS, Psycopg, open_books
from tests.client.traced import ObjectProxy
from tests.support.durability import note_durability
from tests.support.waiting import eventually


class Declined(Exception):
    pass


def raising(error):
    def then():
        raise error

    return then


@pytest.fixture(params=LEDGERS)
def ledger(request, books, service):
    def make(address=service.address, url=books, **options):
        return request.param(url, address, final_on=Declined, **options)

    return make


def test_a_payment_commits_once_and_replays(ledger, client, key, rows):
    assert [ledger().pay(key)] == [ledger().pay(key, pytest.fail)] == rows()
    assert client.lookup(key, operation="pay").state is State.COMPLETED


def test_an_exception_rolls_back_and_the_retry_runs(ledger, client, key, rows):
    with pytest.raises(KeyError):
        ledger().pay(key, raising(KeyError()))
    assert (rows(), client.lookup(key, operation="pay").state) == ([], State.UNKNOWN)
    assert [ledger().pay(key)] == rows()


def test_a_paused_owner_gets_its_successors_result(ledger, make_proxy, service, key, rows, threads):
    proxy, answers = make_proxy(service.address), []

    def pause():
        proxy.cut()
        answers.append(threads.submit(ledger().pay, key).result())
        proxy.heal()

    assert [ledger(proxy.address, lease=0.2).pay(key, pause)] == answers == rows()


def test_a_paused_owner_cannot_commit_after_a_final_failure(
    ledger, make_proxy, service, key, rows, threads
):
    proxy = make_proxy(service.address)

    def pause():
        proxy.cut()
        successor = threads.submit(ledger().pay, key, raising(Declined("no funds")))
        assert isinstance(successor.exception(), Declined)
        proxy.heal()

    with pytest.raises(semel.StoredError, match="no funds"):
        ledger(proxy.address, lease=0.2).pay(key, pause)
    with pytest.raises(semel.StoredError, match="no funds"):
        ledger().pay(key)
    assert rows() == []


@pytest.fixture
def forgetful(make_server):
    """A server that has no record of what the shared one did."""
    return make_server().address


def test_receipts_outlive_their_records(books, service, forgetful, key, rows):
    first = Psycopg(books, service.address).pay(key)
    assert [Psycopg(books, forgetful).pay(key, pytest.fail)] == [first] == rows()
    other = Psycopg(books, service.address).pay(key + "-other")
    with pytest.raises(semel.MismatchError):
        Psycopg(books, forgetful).pay(key + "-other", pytest.fail, amount=99)
    assert Psycopg(books, forgetful).pay(key + "-other", pytest.fail) == other


def test_committed_work_is_returned_when_semel_is_down(books, make_proxy, service, key, rows):
    proxy = make_proxy(service.address)
    first = Psycopg(books, proxy.address, timeout=6, lease=0.2).pay(key, proxy.cut)
    assert [Psycopg(books, service.address).pay(key, pytest.fail)] == [first] == rows()


@pytest.fixture
def at_commit(postgres, books, key):
    """Has Postgres run a statement while it commits this test's row, until the result is called."""

    def install(statement):
        postgres.sql(
            f"""CREATE FUNCTION f{key}() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN {statement}; RETURN NULL; END';
                CREATE CONSTRAINT TRIGGER t{key} AFTER INSERT ON ledger INITIALLY DEFERRED
                FOR EACH ROW WHEN (NEW.payment = '{key}') EXECUTE FUNCTION f{key}()""",
            url=books,
        )
        return lambda: postgres.sql(f"DROP TRIGGER t{key} ON ledger", url=books)

    return install


def test_a_refused_commit_is_not_a_success(ledger, at_commit, client, key, rows):
    remove = at_commit("RAISE integrity_constraint_violation")
    with pytest.raises(Exception, match="integrity_constraint_violation"):
        ledger().pay(key)
    assert (rows(), client.lookup(key, operation="pay").result) == ([], None)
    remove()
    assert [ledger().pay(key)] == rows()


def test_a_commit_whose_reply_is_lost_is_found_by_the_retry(
    ledger, at_commit, postgres, books, make_proxy, client, key, rows, threads
):
    at_commit("PERFORM pg_advisory_xact_lock(1)")
    proxy = make_proxy(postgres.address)
    waiting = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    with psycopg.connect(books) as gate:
        gate.execute("SELECT pg_advisory_xact_lock(1)")
        first = threads.submit(ledger(url=proxy.reroute(books), retry_on=Exception).pay, key)
        eventually(lambda: postgres.sql(waiting))
        proxy.cut()
        assert first.exception() is not None
        assert client.lookup(key, operation="pay").state is State.UNKNOWN
        retry = threads.submit(ledger().pay, key, pytest.fail)
        eventually(lambda: client.lookup(key, operation="pay").attempt == 2)
    assert [retry.result()] == rows()


def test_the_row_format_is_pinned(postgres, books, service):
    number = Psycopg(books, service.address).pay("pinned")
    query = "SELECT encode(id, 'hex'), namespace, scope, fingerprint, version, result"
    body = str(number).encode()
    fingerprint = "v1:c5db8315b86c9f231d8ccef93fe894e5dbf4dcaec7170275f9351cb478d87316"
    assert postgres.sql(f"{query} FROM semel_receipts WHERE key = 'pinned'", url=books) == [
        (
            "6a46b9bc7b1a4347e5482dd6c302f3b3b1e911d32d6bdcfdd6abf45a80b5113b",
            "default",
            "pay",
            fingerprint,
            1,
            bytes([0x1A, len(body)]) + body + b"\xc2\x3e\x43" + fingerprint.encode(),
        )
    ]


def test_workers_can_create_the_table_together(database, postgres, threads):
    def create(_):
        with psycopg.connect(database) as connection:
            semel.receipts.create_table(connection)

    list(threads.map(create, range(8)))
    assert postgres.sql("SELECT count(*) FROM semel_receipts", url=database) == [(0,)]


async def test_pruning_takes_only_old_receipts_of_one_namespace(database, postgres, client):
    async with await psycopg.AsyncConnection.connect(database) as connection:
        await semel.receipts.acreate_table(connection)
        await connection.execute(
            """INSERT INTO semel_receipts
               SELECT int4send(n), CASE WHEN n <= 10 THEN 'default' ELSE 'payments' END, '', n, '',
                      1, '', now() - CASE WHEN n > 12010 THEN '1 day' ELSE interval '9 days' END
               FROM generate_series(1, 12015) n"""
        )
        options = {"older_than": timedelta(days=8), "client": client}
        assert await semel.receipts.aprune(connection, namespace="payments", **options) == 12000
    with psycopg.connect(database) as connection:
        assert semel.receipts.prune(connection, namespace="default", **options) == 10
    assert postgres.sql("SELECT count(*) FROM semel_receipts", url=database) == [(5,)]


@pytest.fixture
def payments(database, semel_sandbox):
    """A connection, and a function with a receipt that returns how often it has run."""
    runs = []

    @semel.Client().idempotent("pay", key=lambda key: key, scope="", receipt="db")
    def pay(db, key: str) -> int:
        runs.append(key)
        return len(runs)

    with psycopg.connect(database, autocommit=True) as db:
        semel.receipts.create_table(db)
        yield db, pay


@pytest.mark.parametrize(("retention", "days"), [("24h", 1), ("30d", 10), ("forever", 1000)])
def test_pruning_refuses_an_age_at_which_retries_still_come(
    payments, semel_sandbox, retention, days
):
    db, pay = payments
    semel_sandbox.configure("default", retention=retention)
    pay(db, "k1")
    for age in ["0 days", "20 days"]:
        db.execute("UPDATE semel_receipts SET created_at = now() - %s::interval", [age])
        with pytest.raises(semel.InvalidArgumentError, match="a retry still needs"):
            semel.receipts.prune(db, namespace="default", older_than=timedelta(days=days))
    assert db.execute("SELECT key FROM semel_receipts").fetchall() == [("k1",)]


def test_pruning_keeps_the_receipt_of_a_key_in_doubt(payments, semel_sandbox):
    db, pay = payments
    pay(db, "finished")
    with semel_sandbox.lose_results():
        first = pay(db, "in doubt")
    semel_sandbox.advance(timedelta(days=40))
    db.execute("UPDATE semel_receipts SET created_at = now() - interval '40 days'")
    with semel_sandbox.outage(), pytest.raises(semel.UnavailableError):
        semel.receipts.prune(db, namespace="default", older_than=timedelta(days=8))
    assert semel.receipts.prune(db, namespace="default", older_than=timedelta(days=8)) == 1
    assert pay(db, "in doubt") == first


def test_pruning_asks_the_client_that_it_is_given(books, service, key):
    with semel.Client(service.address, namespace="brief") as client, psycopg.connect(books) as db:
        options = {"namespace": "brief", "older_than": timedelta(days=7, hours=1)}
        assert semel.receipts.prune(db, **options, client=client) == 0


def test_pruning_with_no_client_and_no_address_still_asks(books, service, key, monkeypatch):
    monkeypatch.delenv("SEMEL_ADDRESS", raising=False)
    monkeypatch.setattr("semel._transport.endpoint.DEFAULT_ADDRESS", service.address)
    Psycopg(books, service.address).pay(key)
    with psycopg.connect(books, autocommit=True) as db:
        db.execute("UPDATE semel_receipts SET created_at = '2020-01-01' WHERE key = %s", [key])
        assert semel.receipts.prune(db, namespace="default", older_than=timedelta(days=9)) == 0


def test_a_receipt_commits_durably_where_the_session_would_not(ledger, database, postgres, key):
    note_durability(postgres, open_books(database, Psycopg))
    ledger(url=database).pay(key)
    assert postgres.sql("SELECT * FROM durability", url=database) == [("on",)]


@pytest.mark.parametrize("amount", [1, 2])
def test_each_sandbox_has_receipts_of_its_own(books, semel_sandbox, amount):
    ledger, runs = Psycopg(books, None), []
    first = ledger.pay("k1", lambda: runs.append(amount), amount)
    assert (ledger.pay("k1", pytest.fail, amount), runs) == (first, [amount])


def test_a_connection_behind_a_tracers_proxy(books, service, key, rows):
    class Traced(Psycopg):
        def connect(self):
            return ObjectProxy(super().connect())

    ledger = Traced(books, service.address)
    assert [ledger.pay(key)] == [ledger.pay(key, pytest.fail)] == rows()


def test_a_missing_table_stops_the_work_and_frees_the_key(database, service, client, key):
    with pytest.raises(psycopg.errors.UndefinedTable, match="semel_receipts"):
        Psycopg(database, service.address).pay(key)
    assert client.lookup(key, operation="pay").state is State.FAILED
