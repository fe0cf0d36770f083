"""What docs/how-to/fastapi.md takes for granted, and then its code."""

import os
from types import SimpleNamespace
from typing import Annotated

import sqlalchemy as sa
from fastapi import Depends, FastAPI, Header
from pydantic import BaseModel
from sqlalchemy.orm import Session

import semel
from tests.middleware.workers import note_charge, reach
from tests.support.payments import Payment
from tests.support.snippets import blocks

app = FastAPI()
engine = sa.create_engine(os.environ["DATABASE_URL"].replace("://", "+psycopg://", 1))


class Order(BaseModel):
    cents: int


class PaymentOut(Order):
    id: int


def get_db():
    with Session(engine) as db:
        yield db


def current_user(user: Annotated[str, Header()]):
    return SimpleNamespace(id=user)


async def provider_charge(cents, key):
    note_charge()
    return {"id": key}


Payment.metadata.create_all(engine)
with Session(engine) as db:
    semel.receipts.create_table(db)
sa.event.listen(Session, "after_flush", lambda *_: reach("before the commit"))
sa.event.listen(
    Session, "after_commit", lambda db: db.in_nested_transaction() or reach("after the commit")
)
provider = SimpleNamespace(charge=provider_charge)
exec("\n".join(blocks("fastapi.md")), globals() | {"Depends": Depends})
