"""The commit watch leaves the application's SQL alone, and never believes more than it saw."""

import contextvars
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress

import psycopg
import pymysql
import pytest
import sqlalchemy
from django.db import transaction
from sqlalchemy import orm

import semel
from semel import State
from semel._attempt.commits import django as django_watcher
from semel._attempt.commits import psycopg as psycopg_watcher
from semel._attempt.commits import sqlalchemy as sqlalchemy_watcher
from tests.client.ledgers import AlchemySession, Django, Psycopg, insert
from tests.client.shops import settled


@pytest.fixture
def twice(postgres, books, key):
    """A statement that succeeds, and makes the commit fail."""
    postgres.sql(f"CREATE TABLE t{key} (id int UNIQUE INITIALLY DEFERRED)", url=books)
    return f"INSERT INTO t{key} VALUES (1), (1) RETURNING id"


def run(program, *arguments):
    """In a process of its own, where nothing is watched yet."""
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def test_the_next_request_on_a_pools_thread_gets_no_uncommitted_result(open_shop, key):
    shop = open_shop(Psycopg)
    with shop.block(), ThreadPoolExecutor(1) as pool:
        requests = [pool.submit(contextvars.copy_context().run, shop.pay, key) for _ in range(2)]
    assert requests[0].exception() is None
    assert isinstance(requests[1].exception(), semel.InProgressError)


def test_nor_does_a_thread_that_shares_an_object_which_holds_a_handle(open_shop, key, threads):
    shop, service = open_shop(Django), open_shop(Psycopg)

    @shop.client.idempotent(
        "pay", key=lambda: key, scope="", on_unknown="hold", ignore="service", wait=0
    )
    def pay(service) -> int:
        return shop.execute(insert(key))

    with shop.block():
        assert pay(service) == pay(service)
        assert isinstance(threads.submit(pay, service).exception(), semel.InProgressError)


def test_work_that_only_leaves_a_django_commit_hook_waits_for_the_commit(open_shop, key):
    shop, sent = open_shop(Django, "sqlite_books"), []
    for block, state in [(shop.aborted_block, State.UNKNOWN), (shop.block, State.COMPLETED)]:
        with block():
            shop.pay(key, work=lambda: transaction.on_commit(lambda: sent.append(1), "ledger"))
        assert settled(shop, key) is state
    assert sent == [1]


@pytest.mark.parametrize("kind", [Django, AlchemySession, Psycopg])
def test_a_statement_that_was_never_sent_does_not_spoil_the_commit(open_shop, key, kind):
    shop = open_shop(kind)
    with shop.block():
        row = shop.pay(key)
        with pytest.raises(Exception, match="adapt"):
            if kind is AlchemySession:
                shop.handle.execute(sqlalchemy.text("SELECT :a"), {"a": object()})
            else:
                shop.handle.cursor().execute("SELECT %s", [object()])
    assert (settled(shop, key), shop.rows(key)) == (State.COMPLETED, [row])


@pytest.mark.parametrize("kind", [Django, AlchemySession])
def test_an_error_that_rolls_sqlite_back_is_a_rollback(open_shop, key, kind):
    shop = open_shop(kind, "sqlite_books")
    with shop.block():
        row = shop.pay(key)
        with suppress(Exception):
            shop.execute(f"INSERT OR ROLLBACK INTO ledger VALUES ({row}, '')")
    assert (settled(shop, key), shop.rows(key)) == (State.UNKNOWN, [])


@pytest.mark.parametrize("kind", [Django, AlchemySession, Psycopg])
def test_work_whose_own_commit_was_a_rollback_is_no_success(open_shop, key, kind):
    shop = open_shop(kind)

    def work(_=None):
        with shop.block():
            shop.execute(insert(key))
            with suppress(Exception):
                shop.execute("SELECT 1/0")

    with pytest.raises(semel.SemelError, match="rolled back"):
        shop.pay(key, work=work)
    assert (settled(shop, key), shop.rows(key)) == (State.UNKNOWN, [])
    (delivery,) = shop.client.consume("take", [key], work, key=str, scope="", on_unknown="hold")
    assert delivery.action == "redeliver"


@pytest.mark.parametrize(("asked", "earlier"), [(True, False), (False, True), (False, False)])
def test_a_django_block_that_rolls_back_in_silence(open_shop, key, asked, earlier):
    shop = open_shop(Django, "sqlite_books")

    def work():
        with shop.block():
            if earlier:
                shop.execute(insert(key))
            with shop.block():
                shop.execute(insert(key))
                if asked:
                    transaction.set_rollback(True, "ledger")
                else:  # As a model's save() does when it fails.
                    with suppress(KeyError), transaction.mark_for_rollback_on_error("ledger"):
                        raise KeyError

    with (
        nullcontext() if asked or earlier else pytest.raises(semel.SemelError, match="rolled back")
    ):
        shop.pay(key, work=work)
    assert settled(shop, key) is (State.COMPLETED if asked else State.UNKNOWN)


@pytest.mark.parametrize("kind", [Django, AlchemySession, Psycopg])
@pytest.mark.parametrize(("again", "state"), [(False, State.UNKNOWN), (True, State.COMPLETED)])
def test_a_failed_commit_is_unknown_until_the_work_commits_again(
    open_shop, key, twice, kind, again, state
):
    shop = open_shop(kind)

    def work():
        for statement in [twice, insert(key)][: 1 + again]:
            with suppress(Exception), shop.block():
                shop.execute(statement)
        return 7

    assert (shop.pay(key, work=work), settled(shop, key)) == (7, state)


@pytest.mark.parametrize("kind", [Django, AlchemySession])
@pytest.mark.parametrize("database", ["books", "sqlite_books"])
def test_a_statement_that_changes_no_rows_is_no_write(open_shop, key, kind, database):
    shop = open_shop(kind, database)
    nothing = "UPDATE ledger SET payment = lower(payment) WHERE id = -1"

    def work():
        if kind is Django:
            shop.handle.cursor().execute(nothing)
        else:
            shop.handle.execute(sqlalchemy.text(nothing))

    with shop.aborted_block():
        shop.pay(key, work=work)
        assert shop.state(key) is State.COMPLETED


@pytest.mark.parametrize("kind", [Django, AlchemySession])
def test_work_that_swallows_an_error_which_rolled_sqlite_back_is_no_success(open_shop, key, kind):
    shop = open_shop(kind, "sqlite_books")

    def work():
        with shop.block(), suppress(Exception):
            shop.execute(f"INSERT OR ROLLBACK INTO ledger VALUES ({shop.execute(insert(key))}, '')")

    with pytest.raises(semel.SemelError, match="rolled back"):
        shop.pay(key, work=work)
    assert (settled(shop, key), shop.rows(key)) == (State.UNKNOWN, [])


def test_a_commit_statement_that_fails_is_not_a_success(open_shop, key, twice):
    shop = open_shop(Psycopg)
    shop.handle.execute("BEGIN")
    shop.pay(key, work=lambda: shop.execute(twice))
    with pytest.raises(psycopg.IntegrityError):
        shop.handle.execute("COMMIT")
    shop.handle.commit()
    assert settled(shop, key) is State.UNKNOWN


def test_a_commit_in_a_pipeline_counts_once_postgres_has_answered(open_shop, key, twice):
    shop = open_shop(Psycopg)
    with pytest.raises(psycopg.IntegrityError), shop.handle.pipeline(), shop.block():
        shop.pay(key, work=lambda: shop.execute(twice))
    assert settled(shop, key) is State.UNKNOWN
    with shop.handle.pipeline(), shop.block(), shop.block():
        row = shop.pay(key)
    assert (settled(shop, key), shop.rows(key)) == (State.COMPLETED, [row])


def test_only_a_built_in_function_is_taken_for_a_read(open_shop, postgres, books, key):
    shop = open_shop(Psycopg)
    postgres.sql(
        f"CREATE FUNCTION f{key}() RETURNS int AS $$ {insert(key)} $$ LANGUAGE sql", url=books
    )
    reads = ["SELECT abs(1) AS id", "SELECT abs(id) AS id FROM ledger LIMIT 1 FOR UPDATE"]
    shop.execute(insert(key))
    with shop.aborted_block():
        for number, read in enumerate(reads):
            shop.pay(f"{key}{number}", work=lambda read=read: shop.execute(read))
            assert shop.state(f"{key}{number}") is State.COMPLETED
        shop.pay(key, work=lambda: shop.execute(f"SELECT f{key}() AS id"))
    assert settled(shop, key) is State.UNKNOWN


def test_a_pipelines_error_reaches_the_application(open_shop, key):
    shop = open_shop(Psycopg)

    def work():
        with shop.handle.pipeline():
            shop.handle.execute("SELECT pg_sleep(0.1), 1 / floor(random())::int")

    with pytest.raises(psycopg.errors.DivisionByZero), shop.block():
        shop.pay(key, work=work)


def test_a_block_that_was_open_before_the_watch_began(service, books, key):
    program = """if True:
        import sys, semel, psycopg
        address, url, key, statement = sys.argv[1:]
        with semel.Client(address) as client, psycopg.connect(url, autocommit=True) as db:
            once = client.once("pay", key, scope="", payload=1, on_unknown="hold")
            with db.transaction(), once as attempt:
                assert attempt.replay is None
                db.execute(statement)
            print(client.lookup(key, operation="pay", wait=20).state.name)
    """
    assert run(program, service.address, books, key, insert(key)) == "COMPLETED"


def test_async_methods_that_tracing_has_wrapped_in_plain_functions(service, books, key, twice):
    program = """if True:
        import asyncio, contextlib, sys, semel, psycopg
        address, url, key, statement = sys.argv[1:]
        def traced(method):
            return lambda *args, **kwargs: method(*args, **kwargs)
        psycopg.AsyncCursor.execute = traced(psycopg.AsyncCursor.execute)
        psycopg.AsyncConnection.commit = traced(psycopg.AsyncConnection.commit)
        async def main():
            db = await psycopg.AsyncConnection.connect(url)
            async with semel.AsyncClient(address) as client, db:
                async with client.once("pay", key, scope="", payload=1, on_unknown="hold") as it:
                    assert it.replay is None
                    await db.execute(statement)
                with contextlib.suppress(psycopg.IntegrityError):
                    await db.commit()
                print((await client.lookup(key, operation="pay", wait=20)).state.name)
        asyncio.run(main())
    """
    assert run(program, service.address, books, key, twice) == "UNKNOWN"


class ObjectProxy:
    """Forwards as wrapt's does, which tracers put around connections."""

    def __init__(self, wrapped):
        self.__wrapped__ = wrapped

    __class__ = property(lambda self: type(self.__wrapped__))
    __dict__ = property(lambda self: self.__wrapped__.__dict__)

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)


def test_a_connection_is_the_same_behind_a_tracers_proxy(open_shop, key, threads):
    shop = open_shop(Psycopg)

    @shop.client.idempotent(
        "pay", key=lambda: key, scope="", on_unknown="hold", payload=lambda: 1, wait=0
    )
    def pay(db, cache) -> int:
        return psycopg.Cursor(db).execute(insert(key)).fetchone()["id"]

    cache = sqlite3.connect(":memory:", check_same_thread=False)
    with closing(cache), shop.block():
        row = pay(ObjectProxy(shop.handle), ObjectProxy(cache))
        assert threads.submit(pay, ObjectProxy(shop.handle), cache).result() == row
        assert shop.state(key) is State.STARTED
    assert (settled(shop, key), shop.rows(key)) == (State.COMPLETED, [row])


def test_a_library_that_has_changed_is_refused_at_start():
    program = """if True:
        import semel, psycopg
        del psycopg.transaction.BaseTransaction._exit_gen
        def run(key): ...
        for _ in range(2):
            try:
                semel.Client().idempotent("pay", key=str, scope="", on_unknown="hold")(run)
            except semel.SemelError as error:
                print(error)
    """
    first, second = run(program).splitlines()
    assert first == second
    assert first.startswith(f"Semel cannot tell when psycopg {psycopg.__version__} commits")


@pytest.mark.parametrize(
    ("kind", "watcher"),
    [(Django, django_watcher), (AlchemySession, sqlalchemy_watcher), (Psycopg, psycopg_watcher)],
)
def test_a_watchers_own_error_stops_no_statement_and_records_no_success(
    open_shop, key, kind, watcher, monkeypatch
):
    shop = open_shop(kind)
    monkeypatch.setattr(watcher, "steps_of", None)
    with shop.block():
        with pytest.raises(semel.SemelError, match="could not follow"):
            shop.pay(key)
        with (
            pytest.raises(semel.SemelError, match="could not follow"),
            shop.client.once("block", key, scope="", payload=1, on_unknown="hold"),
        ):
            shop.execute(insert(key))
    assert len(shop.rows(key)) == 2
    assert settled(shop, key) is settled(shop, key, "block") is State.UNKNOWN


def test_yield_per_still_works_with_selectinload(client):
    class Base(orm.DeclarativeBase): ...

    class Line(Base):
        __tablename__ = "lines"
        id = orm.mapped_column(sqlalchemy.ForeignKey("carts.id"), primary_key=True)

    class Cart(Base):
        __tablename__ = "carts"
        id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
        lines = orm.relationship(Line, lazy="selectin")

    client.idempotent("pay", key=str, scope="", on_unknown="hold")(lambda key: None)
    engine = sqlalchemy.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        assert not session.dispatch.do_orm_execute
        session.add(Cart(id=1, lines=[Line()]))
        session.commit()
        carts = session.scalars(sqlalchemy.select(Cart).execution_options(yield_per=1))
        assert [len(cart.lines) for cart in carts] == [1]
    engine.dispose()


@pytest.fixture(params=["sqlite3", pytest.param("pymysql", marks=pytest.mark.extended)])
def unwatched(request):
    """A connection whose driver gives no signal when it commits."""
    if request.param == "sqlite3":
        url = sqlalchemy.make_url(request.getfixturevalue("sqlite_books"))
        db = sqlite3.connect(url.database)
    else:
        url = sqlalchemy.make_url(request.getfixturevalue("mysql_books"))
        db = pymysql.connect(**url.translate_connect_args(username="user"))
    yield db
    db.close()


@pytest.mark.parametrize("given", ["connection", "cursor"])
def test_writes_left_open_on_a_driver_that_is_not_watched(client, unwatched, key, given):
    @client.idempotent("pay", key=lambda key: key, scope="", on_unknown="hold", payload=lambda: 1)
    def pay(db, key, *statements):
        for statement in statements:
            unwatched.cursor().execute(statement)

    db = unwatched if given == "connection" else unwatched.cursor()
    write = "INSERT INTO ledger (payment) VALUES ('')"
    with pytest.raises(semel.SemelError, match="commit inside the work"):
        pay(db, key, write)
    assert client.lookup(key, operation="pay").held
    unwatched.rollback()
    pay(db, key + "2", write, "COMMIT", "SELECT count(*) FROM ledger")
    assert client.lookup(key + "2", operation="pay").state is State.COMPLETED


def test_writes_in_the_callers_transaction_on_such_a_driver(client, unwatched, key):
    write = "INSERT INTO ledger (payment) VALUES ('')"

    @client.idempotent("pay", key=lambda key: key, scope="", on_unknown="hold", ignore="db")
    def pay(db, key, commits):
        db.cursor().execute(write)
        if commits:
            db.commit()

    unwatched.cursor().execute(write)
    with pytest.raises(semel.SemelError, match="commit inside the work"):
        pay(unwatched, key, commits=False)
    assert client.lookup(key, operation="pay").held
    pay(unwatched, key + "2", commits=True)
    assert client.lookup(key + "2", operation="pay").state is State.COMPLETED
