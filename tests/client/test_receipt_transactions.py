"""Receipts inside transactions that the caller controls, or that the work interferes with."""

import asyncio
from concurrent.futures import wait
from contextlib import contextmanager, suppress

import psycopg
import pytest
import sqlalchemy
from django.db import transaction
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import semel
from semel import State
from tests.client.ledgers import (
    AlchemyConnection,
    AlchemySession,
    AlchemySessionAfterARead,
    AsyncAlchemySession,
    AsyncPsycopg,
    Django,
    Psycopg,
    alchemy_url,
    insert,
)


class Abort(Exception):
    pass


class Account:
    """A handle that stays open across calls, with a protected function on it."""

    def __init__(self, ledger, client, handle):
        self.ledger, self.handle, self.runs = ledger, handle, 0

        @client.idempotent("pay", receipt="db", **ledger.options)
        def pay(db, payment: str, amount: int, then) -> int:
            self.runs += 1
            row = ledger.execute(db, insert(payment))
            then()
            return row

        self.pay = lambda payment, then=lambda: None: pay(handle, payment, 1, then)

    def block(self):
        """A transaction, or a savepoint inside one. ATOMIC_REQUESTS puts a view in the first."""
        if isinstance(self.ledger, Django):
            return transaction.atomic(self.handle.alias)
        return self.handle.begin_nested() if self.handle.in_transaction() else self.handle.begin()

    @contextmanager
    def aborted_block(self):
        with suppress(Abort), self.block():
            yield
            raise Abort

    def swallow_an_error(self):
        with suppress(Exception):
            self.ledger.execute(self.handle, "SELECT 1/0")


@pytest.fixture
def open_account(books, service, client, closing):
    def make(kind):
        ledger = kind(books, service.address)
        return Account(ledger, client, closing(ledger.connect()))

    return make


@pytest.fixture(params=[Django, AlchemySession])
def account(request, open_account):
    return open_account(request.param)


@pytest.fixture
def state(client, key):
    def read():
        client.close()  # Waits for whatever is still on its way.
        return client.lookup(key, operation="pay").state

    return read


def test_complete_follows_the_callers_commit(account, client, state, key, rows):
    with account.block():
        first = account.pay(key)
        assert account.pay(key) == first
        assert (client.lookup(key, operation="pay").state, rows()) == (State.STARTED, [])
    assert (state(), rows(), account.runs) == (State.COMPLETED, [first], 1)


def test_the_callers_rollback_records_nothing(account, state, key, rows):
    with account.aborted_block():
        account.pay(key)
    assert (state(), rows()) == (State.UNKNOWN, [])
    assert [account.pay(key)] == rows()


def test_a_savepoint_rolled_back_under_a_commit_records_nothing(account, state, key, rows):
    with account.block(), account.aborted_block():
        account.pay(key)
    assert (state(), rows()) == (State.UNKNOWN, [])


def test_a_commit_that_postgres_turns_into_a_rollback_records_nothing(account, state, key, rows):
    with account.block():
        account.pay(key)
        account.swallow_an_error()
    assert (state(), rows()) == (State.UNKNOWN, [])


def test_a_duplicate_waits_for_the_callers_commit(account, key, rows, threads):
    with account.block():
        first = account.pay(key)
        duplicate = threads.submit(account.ledger.pay, key, pytest.fail)
        assert not wait([duplicate], timeout=0.3).done
    assert [duplicate.result()] == [first] == rows()


def test_failed_work_leaves_the_callers_transaction_usable(account, key, rows):
    with account.block():
        earlier = account.ledger.execute(account.handle, insert(key))
        with pytest.raises(Exception, match="aborted"):
            account.pay(key, account.swallow_an_error)
    assert rows() == [earlier]


@pytest.mark.parametrize("kind", [AlchemySession, AlchemySessionAfterARead, AlchemyConnection])
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_work_cannot_end_its_own_transaction(open_account, state, key, rows, kind, ending):
    account = open_account(kind)
    with pytest.raises(semel.ReceiptError):
        account.pay(key, getattr(account.handle, ending))
    account.handle.commit()
    assert (state(), rows()) == (State.UNKNOWN, [])
    assert [account.pay(key)] == rows()


@pytest.mark.parametrize("final_on", [(), Exception])
@pytest.mark.parametrize("opened", [Session, sqlalchemy.Engine.connect])
def test_work_cannot_commit_on_the_connection(books, client, key, rows, opened, final_on):
    @client.idempotent("pay", key=lambda: key, scope="", receipt="db", final_on=final_on)
    def pay(db) -> None:
        db.execute(sqlalchemy.text(insert(key)))
        (db.connection() if isinstance(db, Session) else db).commit()

    engine = sqlalchemy.create_engine(alchemy_url(books))
    for _ in range(2):
        with opened(engine) as db, pytest.raises(semel.SemelError, match="must not commit"):
            pay(db)
    engine.dispose()
    assert rows() == []


def test_a_session_with_no_default_engine_is_refused(client, key):
    pay = client.idempotent("pay", key=lambda: key, scope="", receipt="db")(lambda db: None)
    with pytest.raises(semel.ReceiptError, match="bind="):
        pay(Session())


def test_a_rollback_asked_for_by_the_work_is_not_a_success(open_account, state, key, rows):
    def rollback():
        raise psycopg.Rollback

    with pytest.raises(semel.ReceiptError):
        open_account(Psycopg).pay(key, rollback)
    with pytest.raises(transaction.TransactionManagementError):
        open_account(Django).pay(key, lambda: transaction.set_rollback(True, "ledger"))
    assert (state(), rows()) == (State.UNKNOWN, [])


def test_a_commit_that_cannot_be_observed_is_refused_before_the_claim(open_account, state, key):
    account = open_account(Psycopg)
    with account.handle.transaction(), pytest.raises(semel.ReceiptError, match="block"):
        account.pay(key)
    account = open_account(AlchemyConnection)
    with account.handle.begin(), pytest.raises(semel.ReceiptError, match="in a transaction"):
        account.pay(key)
    account = open_account(Django)
    account.handle.set_autocommit(False)
    with pytest.raises(semel.ReceiptError, match="autocommit"):
        account.pay(key)
    assert state() is State.ABSENT


def test_an_autocommit_engine_is_refused(books, service, client, key):
    ledger = AlchemySession(books, service.address)
    with Session(ledger.engine().execution_options(isolation_level="AUTOCOMMIT")) as session:
        account = Account(ledger, client, session)
        with pytest.raises(semel.ReceiptError, match="AUTOCOMMIT"):
            account.pay(key)
    assert account.runs == 0


def test_a_session_inside_a_connections_transaction_records_nothing(
    books, service, client, state, key, rows
):
    ledger = AlchemySession(books, service.address)
    with ledger.engine().connect() as connection, connection.begin() as outer:
        Account(ledger, client, Session(connection)).pay(key)
        outer.rollback()
    assert (state(), rows()) == (State.UNKNOWN, [])


def test_the_handle_may_be_global_or_found_by_a_function(books, service, client, key, rows):
    session = scoped_session(sessionmaker(AlchemySession(books, service.address).engine()))
    for scope, receipt in enumerate([session, lambda: session()]):

        @client.idempotent("pay", key=lambda payment: payment, scope=scope, receipt=receipt)
        def pay(payment: str) -> int:
            return session.scalar(sqlalchemy.text(insert(payment)))

        assert pay(key) == pay(key) == max(rows())
    session.remove()


async def test_an_async_session_completes_after_the_callers_commit(
    books, service, state, key, rows
):
    engine = create_async_engine(alchemy_url(books), pool_size=1, max_overflow=0)
    async with semel.AsyncClient(service.address) as client:

        @client.idempotent("pay", key=lambda payment: payment, scope="", receipt="db")
        async def pay(db: AsyncSession, payment: str) -> int:
            return await db.scalar(sqlalchemy.text(insert(payment)))

        async with AsyncSession(engine) as session, session.begin():
            first = await pay(session, key)
            assert (await client.lookup(key, operation="pay")).state is State.STARTED
    await engine.dispose()
    assert (state(), rows()) == (State.COMPLETED, [first])


@pytest.mark.parametrize("kind", [AsyncPsycopg, AsyncAlchemySession])
async def test_calls_that_overlap_cannot_share_a_handle(books, service, state, key, rows, kind):
    ledger = kind(books, service.address)
    second_ended = asyncio.Event()
    async with semel.AsyncClient(service.address) as client, await ledger.connect() as handle:

        @client.idempotent("pay", key=lambda payment: payment, scope="", receipt="db")
        async def first(db, payment: str) -> None:
            await client.fail(key, busy.token, "retryable", operation="pay")
            await second_ended.wait()
            raise Abort

        @client.idempotent("pay", key=lambda payment: payment, scope="", receipt="db")
        async def second(db, payment: str) -> int:
            return await ledger.execute(db, insert(payment))

        # Both find the handle idle, and the second waits for its key until the first has begun.
        busy = await client.claim(
            key, scope="", operation="pay", json_payload=f'{{"payment": "{key}"}}'
        )
        tasks = (
            asyncio.create_task(first(handle, key + "-first")),
            asyncio.create_task(second(handle, key)),
        )
        tasks[1].add_done_callback(lambda _: second_ended.set())
        errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert (state(), rows()) == (State.FAILED, [])
    assert [type(error) for error in errors] == [Abort, semel.ReceiptError]


def test_a_receipt_inside_another_commits_with_it(account, client, state, key, rows):
    def inner_then_abort():
        account.pay(key)
        raise Abort

    with pytest.raises(Abort):
        account.pay(key + "-outer", inner_then_abort)
    assert (state(), rows()) == (State.UNKNOWN, [])
    account.pay(key + "-outer", lambda: account.pay(key))
    assert (state(), len(rows())) == (State.COMPLETED, 1)


def test_a_connection_in_pipeline_mode_carries_a_receipt(open_account, state, key, rows):
    account = open_account(Psycopg)
    with account.handle.pipeline():
        assert [account.pay(key)] == rows()
    assert state() is State.COMPLETED


@pytest.mark.filterwarnings("ignore:nested transaction already deassociated")
@pytest.mark.parametrize(
    ("kind", "rollback"),
    [
        (Psycopg, lambda db: db.execute("ROLLBACK")),
        (Django, lambda db: db.connection.rollback()),
        (AlchemySession, lambda db: db.connection().connection.rollback()),
        (AlchemySessionAfterARead, lambda db: db.connection().rollback()),
        (AlchemyConnection, lambda db: db.exec_driver_sql("ROLLBACK")),
    ],
)
def test_a_rollback_that_the_library_does_not_see_is_not_a_success(
    open_account, state, key, rows, kind, rollback
):
    account = open_account(kind)
    with pytest.raises(semel.ReceiptError):
        account.pay(key, lambda: rollback(account.handle))
    assert (state(), rows()) == (State.UNKNOWN, [])


@pytest.mark.parametrize(
    "kind", [Psycopg, AlchemySession, AlchemySessionAfterARead, AlchemyConnection, Django]
)
@pytest.mark.parametrize("statement", ["COMMIT", "SELECT 1; /* done */ end;"])
def test_work_cannot_send_a_commit_as_sql(open_account, key, rows, kind, statement):
    account = open_account(kind)
    for _ in range(2):
        with pytest.raises(semel.ReceiptError, match="COMMIT that is sent as SQL"):
            account.pay(key, lambda: account.ledger.execute(account.handle, statement))
    assert rows() == []
    assert [account.pay(key)] == rows()


def test_an_error_after_the_commit_is_logged_and_the_result_stands(open_account, key, rows, caplog):
    def enqueue():
        raise ConnectionError("the broker is down")

    first = open_account(Django).pay(key, lambda: transaction.on_commit(enqueue, "ledger"))
    assert [first] == rows()
    assert "the broker is down" in caplog.text
