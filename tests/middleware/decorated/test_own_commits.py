"""A FastAPI route with `receipt=` that commits for itself, on every handle."""

import asyncio
from contextvars import Context
from datetime import timedelta
from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import Depends, HTTPException
from fastapi.responses import RedirectResponse, Response
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import semel
from semel import State
from semel.fastapi import idempotent
from tests.client.ledgers import alchemy_url, committed, open_books
from tests.middleware.apps import PATIENT, problem, replayed
from tests.middleware.decorated.handles import ALCHEMY, PSYCOPG, Db, dependency
from tests.middleware.decorated.routes import current_user
from tests.middleware.workers import Worker, settled
from tests.support.mariadb import MariaDB
from tests.support.server import SemelServer
from tests.support.waiting import eventually

HANDLES = [
    *[(kind, "postgres") for kind in ALCHEMY + PSYCOPG],
    ("session", "sqlite"),
    *[
        pytest.param((kind, database), marks=pytest.mark.extended)
        for database, kinds in [("sqlite", ALCHEMY[1:]), ("mysql", ALCHEMY)]
        for kind in kinds
    ],
]
every_handle = pytest.mark.parametrize("handle", HANDLES, ids=str, indirect=True)


@pytest.fixture(scope="module")
def postgres_url(postgres):
    return open_books(postgres.create_database())


@pytest.fixture(scope="module")
def sqlite_url(tmp_path_factory):
    return open_books(f"sqlite:///{tmp_path_factory.mktemp('books')}/books.db")


@pytest.fixture(scope="module")
def mysql_url():
    with MariaDB() as server:
        yield open_books(server.create_database())


@pytest.fixture
def handle(request):
    kind, database = getattr(request, "param", ("session", "postgres"))
    url = request.getfixturevalue(f"{database}_url")
    committed(url, "DELETE FROM ledger")
    return kind, url


@pytest.fixture
def rows(handle):
    return lambda: [
        row[0] for row in committed(handle[1], "SELECT payment FROM ledger ORDER BY id")
    ]


@pytest.fixture
def protect(semel_sandbox):
    def protect(**options):
        options = {"caller": current_user, "receipt": "db", "timings": PATIENT} | options
        return idempotent(semel.AsyncClient(), "pay", **options)

    return protect


@pytest.fixture
def route(app, protect, handle):
    def route(work, **session):
        @app.post("/pay")
        @protect()
        async def pay(db: Annotated[object, Depends(dependency(*handle, **session))]):
            return await work(Db(db))

    return route


@pytest.fixture
def answers(post, semel_sandbox):
    async def answers():
        """The first status, once both Semel and then the receipt alone have replayed it."""
        first, again = await post(), await post()
        semel_sandbox.advance(timedelta(days=9))
        for each in [again, await post()]:
            assert (each.status_code, each.content) == (first.status_code, first.content)
            assert (replayed(first), replayed(each)) == (False, True)
        return first.status_code

    return answers


@every_handle
async def test_a_failed_pin_stays_and_its_402_replays(route, answers, post, rows):
    async def work(db):
        await db.write("failed PIN")
        await db.commit()
        raise HTTPException(402, "wrong PIN")

    route(work)
    assert (await answers(), rows()) == (402, ["failed PIN"])
    assert ((await post(key=None)).status_code, len(rows())) == (402, 2)


@every_handle
async def test_a_commit_sent_as_sql_is_refused_until_a_commit_has_carried_the_receipt(
    route, answers, rows
):
    async def work(db):
        await db.write("paid")
        with pytest.raises(semel.ReceiptError, match="COMMIT that is sent as SQL"):
            await db.execute("COMMIT")
        assert rows() == []
        await db.commit()
        await db.write("noted")
        await db.execute("COMMIT")

    route(work)
    assert (await answers(), rows()) == (200, ["paid", "noted"])


@every_handle
async def test_it_rolls_back_commits_for_a_worker_and_leaves_the_rest(
    route, answers, post, rows, handle, caplog
):
    async def work(db):
        await db.write("dropped")
        with pytest.raises(Exception, match=r"(?i)null"):
            await db.execute("INSERT INTO ledger (payment) VALUES (NULL)")
        await db.rollback()
        await db.write("paid")
        await db.commit()
        seen_by_a_worker = rows()
        await db.write("left")
        return seen_by_a_worker

    route(work)
    autocommits = handle[0] == "autocommit"
    once = ["paid", "left"] if autocommits else ["paid"]
    assert (await answers(), (await post()).json(), rows()) == (200, ["paid"], once)
    assert ((await post(key=None)).status_code, rows()) == (200, once * 2)
    assert caplog.text.count("after its last commit") == (0 if autocommits else 2)


@pytest.mark.parametrize(
    "handle", [each for each in HANDLES if "has read" not in str(each)], ids=str, indirect=True
)
async def test_it_commits_by_leaving_a_block(route, answers, rows, caplog):
    async def work(db):
        async with db.block():
            await db.write("paid")
        seen = rows()
        await db.execute("SELECT 1")
        assert seen == ["paid"]

    route(work)
    assert (await answers(), rows(), caplog.text) == (200, ["paid"], "")


@every_handle
async def test_a_route_that_never_commits_has_one_transaction(route, answers, post, rows):
    statuses = [503, 503, 200]

    async def work(db):
        await db.write("paid")
        return Response(status_code=statuses.pop(0))

    route(work, commits=True)
    assert [(await post(key=None)).status_code, (await post()).status_code] == [503, 503]
    assert (rows(), await answers(), rows()) == ([], 200, ["paid"])


@pytest.mark.parametrize("ending", ["raises", 429, 503])
async def test_a_commit_with_no_response_to_keep_holds_the_key(
    route, post, rows, key, semel_sandbox, ending
):
    async def work(db):
        await db.write("paid")
        await db.commit()
        return 1 / 0 if ending == "raises" else Response(status_code=ending)

    route(work)
    assert (await post()).status_code == (500 if ending == "raises" else ending)
    assert semel.Client().lookup(key, operation="pay", scope="ann").held
    semel_sandbox.advance(timedelta(days=100))
    assert problem(await post(json={"cents": 6})) == (422, "mismatch")
    assert (problem(await post()), rows()) == ((409, "held"), ["paid"])


@pytest.mark.parametrize("commits", [True, False])
async def test_a_403_stands_only_after_a_commit(route, post, rows, commits):
    async def work(db):
        await db.write("denied")
        if commits:
            await db.commit()
        raise HTTPException(403)

    route(work)
    await post()
    again = await post()
    assert (again.status_code, replayed(again), len(rows())) == (403, commits, commits)


async def test_a_route_that_writes_and_redirects_is_committed(route, answers, post, rows):
    async def work(db):
        await db.write("paid")
        return RedirectResponse("/thanks")

    route(work)
    assert (await answers(), (await post(key=None)).status_code) == (307, 307)
    assert rows() == ["paid"] * 2


@pytest.mark.parametrize(
    "handle", [("psycopg", "postgres"), ("connection", "postgres")], ids=str, indirect=True
)
async def test_a_route_that_closes_its_handle(route, answers, rows):
    async def work(db):
        await db.write("paid")
        await db.commit()
        db.handle.close()

    route(work)
    assert (await answers(), rows()) == (200, ["paid"])


async def test_what_it_leaves_is_its_sessions_to_commit(route, answers, rows):
    async def work(db):
        await db.write("paid")
        await db.commit()
        await db.write("left")

    route(work, commits=True)
    assert (await answers(), rows()) == (200, ["paid", "left"])


@pytest.mark.parametrize(
    "handle", [(kind, "postgres") for kind in ALCHEMY + PSYCOPG], ids=str, indirect=True
)
async def test_a_paused_owner_cannot_commit_after_its_successor(route, post, rows, semel_sandbox):
    names, successors = ["owner", "successor"], []

    async def work(db):
        await db.write(name := names.pop(0))
        if name == "owner":
            semel_sandbox.advance(timedelta(hours=1))
            successors.append(await asyncio.create_task(post(), context=Context()))
        await db.commit()
        return name

    route(work)
    assert [(await post()).json(), successors[0].json()] == ["successor"] * 2
    assert rows() == ["successor"]


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "ledger"
    id: Mapped[int] = mapped_column(primary_key=True)
    payment: Mapped[str]


@pytest.mark.parametrize("handle", [("", "postgres"), ("", "sqlite")], ids=str, indirect=True)
@pytest.mark.parametrize("masks", [True, False])
async def test_a_mask_is_not_written_and_one_connection_is_enough(
    app, protect, answers, post, handle, rows, masks
):
    engine = sa.create_engine(alchemy_url(handle[1]), pool_size=1, max_overflow=0, pool_timeout=1)

    def get_db():
        with Session(engine) as db:
            yield db

    @app.post("/pay")
    @protect()
    def pay(db: Annotated[Session, Depends(get_db)]):
        db.add(row := Entry(payment="4242424242424242"))
        db.commit()
        if masks:
            row.payment = "****4242"
        return {"id": row.id, "card": row.payment}

    assert (await answers(), rows()) == (200, ["4242424242424242"])
    assert (await post()).json()["card"].startswith("****") == masks
    engine.dispose()


async def test_a_suite_that_rolls_its_session_back_sees_the_routes_commits(
    app, protect, answers, handle, rows
):
    engine = sa.create_engine(alchemy_url(handle[1]), poolclass=sa.NullPool)

    def get_db():
        with Session(connection, join_transaction_mode="create_savepoint") as db:
            yield db

    @app.post("/pay")
    @protect()
    def pay(db: Annotated[Session, Depends(get_db)]):
        db.add(Entry(payment="failed PIN"))
        db.commit()
        raise HTTPException(402)

    with engine.connect() as connection:
        connection.begin()
        assert await answers() == 402
        assert connection.scalars(sa.select(Entry.payment)).all() == ["failed PIN"]
    assert rows() == []


async def test_a_function_with_a_receipt_joins_its_routes_transaction(route, post, rows, key):
    @semel.Client().idempotent("debit", key=lambda: key, scope="", receipt="db")
    def debit(db) -> None:
        db.add(Entry(payment="debit"))

    async def work(db):
        debit(db.handle)
        seen = rows()
        await db.write("paid")
        return seen

    route(work)
    assert ((await post()).json(), rows()) == ([], ["debit", "paid"])
    eventually(lambda: semel.Client().lookup(key, operation="debit").state is State.COMPLETED)


async def test_a_success_whose_transaction_is_broken_has_no_receipt(route, post, rows, key):
    async def work(db):
        await db.write("paid")
        with pytest.raises(sa.exc.IntegrityError):
            await db.execute("INSERT INTO ledger (payment) VALUES (NULL)")

    route(work)
    assert [(await post()).status_code, replayed(await post()), rows()] == [200, False, []]
    assert semel.Client().lookup(key, operation="pay", scope="ann").state is State.UNKNOWN


@pytest.mark.extended
def test_a_worker_killed_between_its_commit_and_its_response(postgres):
    url = open_books(postgres.create_database())
    kinds = ["session", "async session", "connection", "psycopg", "async psycopg"]
    with (
        SemelServer(config='[namespaces.hasty]\nlease = "1s"') as server,
        semel.Client(server.address, namespace="hasty") as client,
        Worker(
            "tests.middleware.decorated.committing_app:app",
            "uvicorn",
            SEMEL_ADDRESS=server.address,
            SEMEL_NAMESPACE="hasty",
            DATABASE_URL=url,
        ) as worker,
    ):
        for key in [kind.replace(" ", "-") for kind in kinds]:

            def pay(key=key):
                return worker.post(f"/{key}", {"User": "ann", "Idempotency-Key": key})

            worker.die_at("after the commit", pay)
            assert problem(settled(pay)) == problem(pay()) == (409, "held")
            assert client.lookup(key, operation="pay", scope="ann").held
    assert committed(url, "SELECT payment FROM ledger ORDER BY id") == [(each,) for each in kinds]
