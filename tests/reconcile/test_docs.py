"""The Python of docs/how-to/reconcile.md, run as printed."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import sqlalchemy
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

import semel
from semel import Findings
from tests.support.snippets import run_snippet


@dataclass
class Charge:
    cents: int


class Base(DeclarativeBase): ...


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    cart: Mapped[str]


ALCHEMY = {"Order": Order, "Session": Session, "sessionmaker": sessionmaker}


def test_a_charge_that_timed_out_is_found_after_five_minutes(semel_sandbox):
    charges = {}

    def time_out(cents, idempotency_key):
        charges[idempotency_key] = Charge(cents)
        raise TimeoutError

    provider = SimpleNamespace(charge=time_out, find=charges.get)
    names = {"semel": semel, "client": semel.Client(), "provider": provider, "Charge": Charge}
    charge = run_snippet("reconcile", 0, **names)["charge"]
    reconciler = run_snippet("reconcile", 1, **names)["reconciler"]
    with pytest.raises(TimeoutError):
        charge("alice", "order-7", 500)
    assert reconciler.run_once() == Findings()
    semel_sandbox.advance(300)
    assert reconciler.run_once() == Findings(happened=1)
    assert (charge("alice", "order-7", 500), len(charges)) == (Charge(500), 1)


def test_an_order_whose_enqueue_was_lost_is_shipped(semel_sandbox, tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/shop.db")
    Base.metadata.create_all(engine)
    shipped, ship = [], SimpleNamespace(delay=lambda _: 1 / 0)
    names = run_snippet(
        "reconcile", 2, semel=semel, client=semel.Client(), engine=engine, ship=ship, **ALCHEMY
    )
    with Session(engine) as db:
        semel.receipts.create_table(db)
        with pytest.raises(ZeroDivisionError):
            names["place_order"](db, "cart-1")
    ship.delay = shipped.append
    semel_sandbox.advance(300)
    assert (names["reconciler"].run_once(), shipped) == (Findings(happened=1), [1])
