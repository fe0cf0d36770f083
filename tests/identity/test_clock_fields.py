"""A class that cannot tell a generated time from a given one is refused at start."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

import attrs
import msgspec
import pydantic
import pytest

import semel

pytestmark = pytest.mark.fast


@dataclass
class Order:
    at: datetime = field(default_factory=lambda: datetime.now(UTC))


@attrs.define
class Stamped:
    at: float = attrs.Factory(time.time)


class Event(msgspec.Struct):
    at: datetime | None = msgspec.field(default_factory=datetime.now)


@dataclass
class Batch:
    first: "Order | None"
    rest: "Batch | None" = None


class Model(pydantic.BaseModel):
    at: datetime = pydantic.Field(default_factory=datetime.now)


@dataclass
class Booking:
    at: datetime
    tags: list[str] = field(default_factory=list)


def protect(kind, **options):
    def pay(order: kind): ...

    return semel.Client().idempotent("pay", key=lambda: 1, on_unknown="hold", **options)(pay)


@pytest.mark.parametrize(
    ("kind", "path"),
    [(Order, "order.at"), (Stamped, "order.at"), (Event, "order.at"), (Batch, "order.first.at")],
)
def test_the_error_names_the_fixes_and_each_is_accepted(kind, path):
    with pytest.raises(TypeError, match=f'ignore="{path}".*payload='):
        protect(kind)
    protect(kind, ignore=path)
    protect(kind, ignore="order")
    protect(kind, payload=lambda order: order)


@pytest.mark.parametrize("kind", [Model, Booking, "DefinedLater", int])
def test_other_classes_are_not_refused(kind):
    assert callable(protect(kind))
