"""Work without a receipt is not done until the transaction that it wrote through commits."""

import asyncio
import gc
from contextlib import contextmanager, suppress

import psycopg
import pytest
import sqlalchemy
from django.db import transaction
from sqlalchemy import text

import semel
from semel import State
from tests.client.ledgers import (
    AlchemyConnection,
    AlchemySession,
    AsyncAlchemyConnection,
    AsyncAlchemySession,
    AsyncPsycopg,
    Django,
    Psycopg,
    committed,
    insert,
)
from tests.support.waiting import eventually


class Abort(Exception):
    pass


class Shop:
    """An open handle, and a protected function that reaches it without being given it."""

    def __init__(self, ledger, handle, client):
        self.ledger, self.handle, self.client, self.runs = ledger, handle, client, 0

        @client.idempotent("pay", key=lambda key: key, on_unknown="retry", ignore="work", wait=0)
        def pay(key: str, amount: int = 1, work=None) -> int:
            self.runs += 1
            return work() if work else self.execute(insert(key))

        self.pay = pay

    def execute(self, statement):
        return self.ledger.execute(self.handle, statement)

    def block(self):
        """A transaction, or a savepoint inside one."""
        if isinstance(self.ledger, Django):
            return transaction.atomic(self.handle.alias)
        if isinstance(self.ledger, Psycopg):
            return self.handle.transaction()
        if not self.handle.in_transaction():
            return self.handle.begin()
        if self.ledger.url.startswith("sqlite"):  # Its driver begins only at a write.
            with suppress(sqlalchemy.exc.OperationalError):
                self.handle.execute(text("BEGIN"))
        return self.handle.begin_nested()

    @contextmanager
    def aborted_block(self):
        with suppress(Abort), self.block():
            yield
            raise Abort

    def state(self, key, operation="pay"):
        return self.client.lookup(key, operation=operation).state

    def rows(self, key):
        query = f"SELECT id FROM ledger WHERE payment = '{key}'"
        return [row[0] for row in committed(self.ledger.url, query)]


@pytest.fixture
def open_shop(request, client, closing):
    def make(kind, books="books"):
        ledger = kind(request.getfixturevalue(books), None)
        return Shop(ledger, closing(ledger.connect()), client)

    return make


ON_POSTGRES = [Django, AlchemySession, AlchemyConnection, Psycopg]
# On Postgres psycopg is watched too, so these show that the two libraries' own watchers work.
ON_SQLITE = [(kind, "sqlite_books") for kind in (Django, AlchemySession, AlchemyConnection)]


@pytest.fixture(
    params=[(kind, "books") for kind in ON_POSTGRES] + ON_SQLITE,
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def shop(request, open_shop):
    return open_shop(*request.param)


@pytest.fixture(params=ON_POSTGRES)
def postgres_shop(request, open_shop):
    return open_shop(request.param)


def settled(shop, key, operation="pay"):
    return shop.client.lookup(key, operation=operation, wait=30).state


def test_complete_waits_for_the_commit_and_a_repeat_gets_the_pending_result(shop, key, threads):
    with shop.block():
        first = shop.pay(key)
        assert shop.pay(key) == first
        with pytest.raises(semel.MismatchError):
            shop.pay(key, 2)
        assert isinstance(threads.submit(shop.pay, key).exception(), semel.InProgressError)
        assert shop.state(key) is State.STARTED
    assert (settled(shop, key), shop.rows(key)) == (State.COMPLETED, [first])
    assert (shop.pay(key), shop.runs) == (first, 1)


def test_a_later_step_raises_and_the_retry_leaves_one_row(shop, key):
    with shop.aborted_block():
        shop.pay(key)
    assert (settled(shop, key), shop.rows(key)) == (State.UNKNOWN, [])
    with shop.block():
        second = shop.pay(key)
    assert (settled(shop, key), shop.rows(key)) == (State.COMPLETED, [second])


def test_a_rollback_to_an_earlier_savepoint_is_a_rollback(shop, key):
    with shop.block():
        with shop.aborted_block():
            shop.pay(key)
        assert settled(shop, key) is State.UNKNOWN
        second = shop.pay(key)
    assert (settled(shop, key), shop.rows(key), shop.runs) == (State.COMPLETED, [second], 2)


def test_savepoints_that_do_not_undo_the_work_change_nothing(shop, key):
    def work():
        row = shop.execute(insert(key))
        with shop.aborted_block():
            shop.execute(insert(key))
        return row

    with shop.block():
        with shop.block():
            first = shop.pay(key, work=work)
        with shop.aborted_block():
            shop.execute(insert(key))
        assert shop.state(key) is State.STARTED
    assert (settled(shop, key), shop.rows(key)) == (State.COMPLETED, [first])


def test_work_that_leaves_no_write_completes_at_once(shop, key):
    def work():
        with shop.aborted_block():
            shop.execute(insert(key))
        return shop.execute(
            "/* insert */ SELECT abs(count(*)) AS id FROM ledger WHERE 'update' = ''"
        )

    with shop.aborted_block():
        shop.pay(key, work=work)
        assert shop.state(key) is State.COMPLETED


def test_the_callers_own_writes_do_not_hold_back_work_that_only_reads(shop, key):
    with shop.aborted_block():
        shop.execute(insert(key))
        shop.pay(key, work=lambda: shop.execute("SELECT count(*) AS id FROM ledger"))
        assert shop.state(key) is State.COMPLETED


def test_work_that_commits_for_itself_completes_at_once(shop, key):
    def work():
        with shop.block():
            return shop.execute(insert(key))

    assert [shop.pay(key, work=work)] == shop.rows(key)
    assert shop.state(key) is State.COMPLETED


def test_an_outer_call_stands_on_its_inner_calls_writes(shop, key):
    outer = shop.client.idempotent("outer", key=str, on_unknown="retry")(lambda _: shop.pay(key))
    with shop.aborted_block():
        outer(key)
        outer(key + "-repeat")  # Its inner call writes nothing, and gets the pending result.
    assert shop.runs == 1
    assert settled(shop, key, "outer") is settled(shop, key + "-repeat", "outer") is State.UNKNOWN


@pytest.mark.parametrize("kind", [Django, AlchemySession])
def test_an_outer_call_stands_on_a_receipt_that_is_uncommitted(open_shop, key, kind):
    shop = open_shop(kind)
    inner = shop.client.idempotent("inner", key=lambda: key, receipt="db")(lambda db: 1)
    outer = shop.client.idempotent("pay", key=str, on_unknown="retry")(lambda _: inner(shop.handle))
    with shop.aborted_block():
        outer(key)
        outer(key + "-repeat")
    assert settled(shop, key) is settled(shop, key + "-repeat") is State.UNKNOWN


def test_a_block_waits_for_the_commit(shop, key):
    def once(key):
        with shop.client.once("pay", key, payload=1, on_unknown="retry") as attempt:
            if attempt.replay is None:
                attempt.complete(semel.Result.from_json(shop.execute(insert(key))))
            return attempt.replay

    with shop.aborted_block():
        assert once(key) is None
        assert once(key).json() > 0
    assert settled(shop, key) is State.UNKNOWN
    with shop.block():
        assert once(key) is None
    assert settled(shop, key) is State.COMPLETED


@pytest.mark.parametrize("ordered", [False, True])
def test_a_message_is_not_acknowledged_before_its_commit(open_shop, key, ordered):
    shop = open_shop(Django)

    def consume(*messages):
        return shop.client.consume(
            "pay",
            messages,
            lambda message: message == key and shop.execute(insert(key)),
            key=str,
            on_unknown="retry",
            ordered=ordered,
        )

    def statuses(deliveries):
        return [delivery.status for delivery in deliveries]

    with shop.aborted_block():
        lost = consume(key, key)
    assert [delivery.action for delivery in lost] == ["redeliver"] * 2
    assert settled(shop, key) is State.UNKNOWN
    with shop.block():
        first, again = consume(key, key + "-reads"), consume(key)
        assert statuses(first) == ["uncommitted", "not_started" if ordered else "done"]
        assert statuses(again) == ["uncommitted"]
    assert statuses(first + again) == ["done", "done", "duplicate"]
    assert len(shop.rows(key)) == 1


def test_a_final_error_stands_though_it_rolls_the_transaction_back(shop, key):
    @shop.client.idempotent("pay", key=str, on_unknown="hold", final_on=Abort)
    def pay(key):
        shop.execute(insert(key))
        raise Abort

    with suppress(Abort), shop.block():
        pay(key)
    with pytest.raises(semel.StoredError):
        pay(key)


def test_observing_stores_no_result_that_was_rolled_back(shop, key):
    options = {"key": str, "on_unknown": "retry", "enforce": False}
    pay = shop.client.idempotent("pay", **options)(lambda key: shop.execute(insert(key)))
    with shop.aborted_block():
        pay(key)
    eventually(lambda: shop.state(key) is State.UNKNOWN)


def test_a_commit_that_postgres_turns_into_a_rollback_is_not_believed(postgres_shop, key):
    with postgres_shop.block():
        postgres_shop.pay(key)
        with suppress(Exception):
            postgres_shop.execute("SELECT 1/0")
    assert (settled(postgres_shop, key), postgres_shop.rows(key)) == (State.UNKNOWN, [])


def test_a_commit_that_fails_is_not_a_success(postgres_shop, postgres, books, key):
    table = f"t{key}"
    postgres.sql(f"CREATE TABLE {table} (id int UNIQUE INITIALLY DEFERRED)", url=books)
    twice = f"INSERT INTO {table} VALUES (1), (1) RETURNING id"
    with pytest.raises(Exception, match="duplicate key"), postgres_shop.block():
        postgres_shop.pay(key, work=lambda: postgres_shop.execute(twice))
    assert settled(postgres_shop, key) is State.UNKNOWN


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT f{key}() AS id",
        "WITH new AS (INSERT INTO ledger (payment) VALUES ('') RETURNING id) SELECT id FROM new",
    ],
)
def test_a_select_that_writes_is_a_write(postgres_shop, postgres, books, key, statement):
    postgres.sql(
        f"CREATE FUNCTION f{key}() RETURNS int AS $$ {insert(key)} $$ LANGUAGE sql", url=books
    )
    with postgres_shop.aborted_block():
        postgres_shop.pay(key, work=lambda: postgres_shop.execute(statement.format(key=key)))
    assert settled(postgres_shop, key) is State.UNKNOWN


def test_copy_is_a_write(open_shop, key):
    shop = open_shop(Django)

    def work():
        with (
            shop.handle.cursor() as cursor,
            cursor.copy("COPY ledger (payment) FROM STDIN") as copy,
        ):
            copy.write_row([key])

    with shop.aborted_block():
        shop.pay(key, work=work)
    assert settled(shop, key) is State.UNKNOWN


def test_django_savepoints_by_hand_and_autocommit_off(open_shop, key):
    shop = open_shop(Django, "sqlite_books")
    with shop.block():
        savepoint = transaction.savepoint("ledger")
        shop.pay(key)
        transaction.savepoint_rollback(savepoint, "ledger")
    assert settled(shop, key) is State.UNKNOWN
    shop.handle.set_autocommit(False)
    second = shop.pay(key)
    assert shop.state(key) is State.STARTED
    shop.handle.commit()
    assert (settled(shop, key), shop.rows(key)) == (State.COMPLETED, [second])


def test_a_django_hook_that_raises_does_not_hide_the_commit(open_shop, key):
    shop = open_shop(Django, "sqlite_books")
    with pytest.raises(ZeroDivisionError), shop.block():
        transaction.on_commit(lambda: 1 / 0, "ledger")
        shop.pay(key)
    assert settled(shop, key) is State.COMPLETED


def test_the_lease_is_kept_until_the_commit(open_shop, key):
    shop = open_shop(Django)
    pay = shop.client.idempotent("pay", key=str, on_unknown="hold", lease=0.3)(
        lambda key: shop.execute(insert(key))
    )

    def lease_ends():
        gc.collect()
        return shop.client.lookup(key, operation="pay").lease_expires_at

    with shop.block():
        pay(key)
        first = lease_ends()
        eventually(lambda: (lease_ends() - first).total_seconds() > 0.6)
    assert settled(shop, key) is State.COMPLETED


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("how", ["closed", "dropped"])
@pytest.mark.parametrize(
    "connect",
    [
        psycopg.connect,
        lambda url: AlchemySession(url, None).connect(),
    ],
    ids=["psycopg", "session"],
)
def test_a_handle_that_goes_without_a_commit_ends_the_attempt(books, client, key, connect, how):
    @client.idempotent("pay", key=lambda: key, on_unknown="hold", ignore="db")
    def pay(db) -> None:
        db.execute(insert(key) if isinstance(db, psycopg.Connection) else text(insert(key)))

    db = connect(books)
    pay(db)
    assert client.lookup(key, operation="pay").state is State.STARTED
    if how == "closed":
        db.close()
    del db
    eventually(lambda: (gc.collect(), client.lookup(key, operation="pay").held)[1])


def test_an_autocommit_engine_needs_no_commit(books, client, key):
    engine = AlchemySession(books, None).engine()
    pay = client.idempotent("pay", key=str, on_unknown="hold")(
        lambda key: db.scalar(sqlalchemy.text(insert(key)))
    )
    with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as db:
        pay(key)
        assert client.lookup(key, operation="pay").state is State.COMPLETED


@pytest.mark.parametrize(
    ("kind", "database"),
    [
        (AsyncPsycopg, "books"),
        (AsyncAlchemySession, "books"),
        (AsyncAlchemyConnection, "books"),
        (AsyncAlchemySession, "sqlite_books"),
    ],
)
def test_async_work_waits_for_the_commit(request, service, key, kind, database):
    ledger = kind(request.getfixturevalue(database), None)
    client = semel.AsyncClient(service.address)

    @client.idempotent("pay", key=lambda key: key, on_unknown="retry", ignore="db", wait=0)
    async def pay(db, key: str) -> int:
        await ledger.execute(db, "SELECT abs(1)")
        return await ledger.execute(db, insert(key))

    async def state(wait=0):
        return (await client.lookup(key, operation="pay", wait=wait)).state

    async def run():
        async with client, await ledger.connect() as db, await ledger.connect() as other:
            first = await pay(db, key)
            assert await asyncio.create_task(pay(db, key)) == first
            with pytest.raises(semel.InProgressError):
                await pay(other, key)
            await db.rollback()
            assert await state(30) is State.UNKNOWN
            await pay(db, key)
            assert await state() is State.STARTED
            await db.commit()
            assert await state(30) is State.COMPLETED

    asyncio.run(run())
