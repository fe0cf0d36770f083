"""What each library and database does at a commit, as work with no receipt must see it."""

import asyncio
import gc
from contextlib import suppress

import psycopg
import pytest
import sqlalchemy
from django.db import transaction
from sqlalchemy import text
from sqlalchemy.orm import Session

import semel
from semel import State
from semel._attempt.commits import psycopg as psycopg_watcher
from semel_server.testing.sandbox import Sandbox
from tests.client.ledgers import (
    AlchemyConnection,
    AlchemySession,
    AsyncAlchemyConnection,
    AsyncAlchemySession,
    AsyncPsycopg,
    Django,
    Psycopg,
    insert,
)
from tests.client.shops import settled
from tests.client.sides import outlast
from tests.support.waiting import eventually


@pytest.fixture(params=[Django, AlchemySession, AlchemyConnection, Psycopg])
def postgres_shop(request, open_shop):
    return open_shop(request.param)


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
        "SELECT 1 AS id, pg_notify('paid', '{key}')",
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
    pay = shop.client.idempotent("pay", key=str, scope="", on_unknown="hold", lease=0.3)(
        lambda key: shop.execute(insert(key))
    )

    with shop.block():
        pay(key)
        gc.collect()
        outlast(shop.client, key, "pay", seconds=0.6)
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
    @client.idempotent("pay", key=lambda: key, scope="", on_unknown="hold", ignore="db")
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
    pay = client.idempotent("pay", key=str, scope="", on_unknown="hold")(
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

    @client.idempotent(
        "pay", key=lambda key: key, scope="", on_unknown="retry", ignore="db", wait=0
    )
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


@pytest.mark.parametrize("kind", [Django, AlchemySession])
def test_postgres_is_followed_through_a_driver_that_is_not_watched(
    open_shop, postgres, books, key, kind, monkeypatch
):
    monkeypatch.setattr(psycopg_watcher, "_watching", lambda connection: False)
    shop = open_shop(kind)
    test_a_select_that_writes_is_a_write(shop, postgres, books, key, "SELECT f{key}()")
    test_a_commit_that_postgres_turns_into_a_rollback_is_not_believed(shop, key + "2")
    with shop.aborted_block():
        shop.pay(key + "3", work=lambda: shop.execute("SELECT abs(1)"))
        assert shop.state(key + "3") is State.COMPLETED


@pytest.mark.extended
@pytest.mark.parametrize("kind", [Django, AlchemySession])
def test_a_mysql_deadlock_that_the_caller_swallows_is_a_rollback(open_shop, key, kind):
    shop = open_shop(kind, "mysql_books")
    with shop.block():
        shop.pay(key)
        assert shop.state(key) is State.STARTED
        with suppress(Exception):
            shop.execute("SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213")
    assert settled(shop, key) is State.UNKNOWN
    with shop.block():
        shop.pay(key)
    assert settled(shop, key) is State.COMPLETED


def test_in_the_sandbox_a_session_commits_inside_a_suites_own_transaction(books, key):
    pay = semel.Client().idempotent("pay", key=str, scope="", on_unknown="hold")(
        lambda key: session.scalar(text(insert(key)))
    )
    engine = AlchemySession(books, None).engine()
    with Sandbox(), semel.Client() as client, engine.connect() as connection, connection.begin():
        session = Session(connection, join_transaction_mode="create_savepoint")
        pay(key)
        assert client.lookup(key, operation="pay").state is State.STARTED
        session.commit()
        assert client.lookup(key, operation="pay", wait=10).state is State.COMPLETED
