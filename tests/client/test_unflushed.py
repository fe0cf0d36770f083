"""Changes that an ORM session has not yet sent are uncommitted writes too."""

import pytest
from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from semel import State


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    status: Mapped[str] = mapped_column(default="new")


@pytest.fixture
def session(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/orders.db")
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add(Order(id=1))
        session.commit()
        yield session
    engine.dispose()


@pytest.fixture
def run(client, key):
    return client.idempotent(
        "pay", key=lambda: key, scope="", on_unknown="hold", payload=lambda: 1
    )(lambda work: work() and None)


@pytest.fixture
def state(client, key):
    return lambda wait=0: client.lookup(key, operation="pay", wait=wait).state


CHANGES = {
    "add": lambda session, order: session.add(Order(id=2)),
    "set": lambda session, order: setattr(order, "status", "paid"),
    "delete": lambda session, order: session.delete(order),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["commit"], State.COMPLETED),
        (["flush", "commit"], State.COMPLETED),
        (["rollback"], State.UNKNOWN),
        (["flush", "close"], State.UNKNOWN),
    ],
)
def test_the_ending_follows_the_session(session, run, state, change, steps, expected):
    order = session.get(Order, 1)
    run(lambda: change(session, order))
    for step in steps:
        assert state() is State.STARTED
        getattr(session, step)()
    assert state(30) is expected


def test_a_flush_that_fails_is_not_a_success(session, run, state):
    run(lambda: session.add(Order(id=1)))
    with pytest.raises(Exception, match="UNIQUE"):
        session.commit()
    session.rollback()
    assert state(30) is State.UNKNOWN


def test_the_callers_own_changes_are_not_the_works(session, run, state):
    order = session.get(Order, 1)
    order.status = "paying"
    run(lambda: order.status)
    assert state() is State.COMPLETED


def test_a_further_change_to_the_callers_object_is_the_works(session, run, state):
    order = session.get(Order, 1)
    order.status = "paying"
    run(lambda: setattr(order, "status", "paid"))
    assert state() is State.STARTED


def test_a_session_that_another_thread_began(session, run, state, threads):
    threads.submit(session.get, Order, 1).result()
    run(lambda: setattr(session.scalar(select(Order)), "status", "paid"))
    assert state() is State.STARTED


def test_a_session_inside_a_connections_transaction_commits_with_that(session, run, state):
    with session.bind.connect() as connection, connection.begin() as outer:
        inner = Session(connection)
        run(lambda: inner.add(Order(id=2)))
        inner.commit()
        assert state() is State.STARTED
        outer.rollback()
    assert state(30) is State.UNKNOWN
