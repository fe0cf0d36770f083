"""What replays give back."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest

import semel
from semel import Result
from semel._values.results import Codec, from_exception
from tests.client.values import ID, NOON, Charge, Colour, Login, Model, Paid


@dataclass
class Refund:
    id: UUID
    amount: Decimal


@dataclass
class Subclass(Charge):
    extra: int = 1


@dataclass(eq=False)
class Unequal:
    number: int


class Renamed(pydantic.BaseModel):
    order_id: int = pydantic.Field(serialization_alias="orderId")


@dataclass
class Holder:
    models: list[Model] = field(default_factory=list)


class Point(NamedTuple):
    x: int


class Shape(TypedDict):
    on: date


class Struct(msgspec.Struct):
    colour: Colour


REPLAYS = [
    *[(Any, value) for value in (0, False, "", [], None, {}, (), 0.0, b"\xff", 10**30)],
    *[(type(value), value) for value in (0, False, "", [], None, b"\xff", ID, NOON, Colour.RED)],
    (float, 1),
    (float, float("inf")),
    (Decimal, Decimal("1.10")),
    (Sequence[int], (1, 2)),
    (dict, {"amount": Decimal("1.10"), "at": NOON, 1: {ID}, "span": timedelta(1, 2, 3)}),
    (dict[str, Any], {"pair": (1, 2)}),
    (Charge, Charge(ID, Decimal("1.10"), frozenset("ab"))),
    (list[Charge], [Charge(ID, Decimal(1))]),
    (Charge | None, None),
    (Charge | Refund, Refund(ID, Decimal(1))),
    (Charge | Refund, Charge(ID, Decimal(1))),
    (Model, Model(orderId=ID)),
    (Model | None, Model(orderId=ID, tags={"a"})),
    (Holder, Holder([Model(orderId=ID)])),
    (Renamed, Renamed(order_id=1)),
    (Point, Point(1)),
    (Shape, {"on": date(2030, 1, 2)}),
    (Struct, Struct(Colour.RED)),
]


def returning(side, key, annotation, value):
    runs = []

    def function():
        runs.append(1)
        return value

    function.__annotations__["return"] = annotation
    return side.idempotent("value", key=lambda: key, scope="", on_unknown="hold")(function), runs


@pytest.mark.parametrize(("annotation", "value"), REPLAYS)
def test_a_replay_has_the_first_value_and_type(side, key, annotation, value):
    function, runs = returning(side, key, annotation, value)
    assert function() is value
    replayed = function()
    assert (replayed, type(replayed), runs) == (value, type(value), [1])
    assert isinstance(value, Charge | Model | Holder) or repr(replayed) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Any, object()),
        (Any, Charge(ID, Decimal(1))),
        (Charge, Subclass(ID, Decimal(1))),
        (Login, Login(password="secret")),
        (str, "\ud800"),
        pytest.param(str, "x" * 2_000_000, id="large"),
    ],
)
def test_what_cannot_be_rebuilt_is_omitted_and_never_wrong(side, key, annotation, value):
    function, runs = returning(side, key, annotation, value)
    assert function() is value
    with pytest.raises(semel.ResultOmittedError):
        function()
    assert runs == [1]


def test_annotations_may_be_strings_and_name_local_classes(service, key):
    @dataclass
    class Local:
        number: int

    with semel.Client(service.address) as client:

        @client.idempotent("local", key=lambda: key, scope="", on_unknown="hold")
        def local(unused: Undefined = None) -> Local:  # noqa: F821
            return Local(1)

        @client.idempotent("undefined", key=lambda: key, scope="", on_unknown="hold")
        def undefined() -> Undefined: ...  # noqa: F821

        assert local() == local() == Local(1)
        with pytest.raises(TypeError, match="Undefined"):
            undefined()
        assert client.lookup(key, operation="undefined").state is semel.State.ABSENT


def test_a_class_without_equality_replays():
    codec = Codec("test", Unequal)
    assert codec.decode(codec.encode(Unequal(3))).number == 3


def test_a_time_in_the_hour_that_repeats_replays():
    at = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    codec = Codec("test", Holder)
    replayed = codec.decode(codec.encode(Holder([Model(orderId=ID, at=at)])))
    assert replayed.models[0].at.timestamp() == at.timestamp()


def test_a_result_that_no_longer_fits_is_refused():
    with pytest.raises(semel.ResultOmittedError, match="amount"):
        Codec("test", Charge).decode(Result(body=b'{"id": "%s"}' % str(ID).encode()))


def test_stored_formats_are_pinned():
    tagged = b'["tuple",[["Decimal","1.10"],["dict",[[1,["bytes","/w=="]]]],["float","0.5"]]]'
    for annotation, value, stored in [
        (Point, Point(1), Result(body=b"[1]")),
        (int | str, "a", Result(0, (("semel-type", "str"),), b'"a"')),
        (
            Any,
            (Decimal("1.10"), {1: b"\xff"}, 0.5),
            Result(0, (("semel-format", "tagged/1"),), tagged),
        ),
    ]:
        codec = Codec("test", annotation)
        assert (codec.encode(value), codec.decode(stored)) == (stored, value)
    error = b'{"type":"ValueError","message":"no","data":{}}'
    assert from_exception(ValueError("no")) == Result(
        0, (("semel-format", "error/1"),), error, failed=True
    )


@dataclass
class Refunded:
    id: str
    reason: str


@pytest.mark.parametrize("value", [[Paid("p")], [Refunded("r", "duplicate")]])
def test_members_of_a_union_that_share_a_name_are_told_apart(value):
    codec = Codec("settle", list[Paid] | list[Refunded])
    assert codec.decode(codec.encode(value)) == value


@dataclass
class Noted:
    notes: dict = field(compare=False)


def test_a_field_that_equality_ignores_is_never_replayed_changed():
    for fee in ("1.5", Decimal("1.5")):
        assert replay(Noted, Noted({"fee": fee})).notes == {"fee": fee}


def replay(annotation, value, later=None):
    return Codec("test", later or annotation).decode(Codec("test", annotation).encode(value))


class Status(enum.StrEnum):
    PAID = "paid"


@dataclass(frozen=True, slots=True)
class Invoice:
    due: datetime = NOON
    fee: Decimal = Decimal(0)
    notes: dict = field(default_factory=dict)


@attrs.frozen
class Slip:
    notes: Any = attrs.field(eq=False)


class Frozen(msgspec.Struct, frozen=True):
    notes: Any


class Pair(NamedTuple):
    colour: Colour
    notes: Any


class Statement(pydantic.BaseModel, frozen=True, extra="allow"):
    notes: dict[str, Any] = {}
    models: list[Model] = []
    total: Decimal = Decimal(0)

    @pydantic.field_serializer("total")
    def as_number(self, total):
        return float(total)

    @cached_property
    def count(self):
        return len(self.models)


PARIS = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
NOTES = {"fee": Decimal("1.10"), "id": ID, "at": PARIS, "status": Status.PAID, "pair": (1, 2)}


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime, PARIS),
        (datetime, PARIS.replace(fold=0)),
        (datetime, PARIS.replace(month=3, day=31, fold=0)),  # In the hour that is skipped.
        (Any, Colour.RED),
        (dict, {"status": Status.PAID}),
        (dict, {Status.PAID: Colour.RED}),
        (set[str], {Status.PAID}),
        (Invoice, Invoice(due=PARIS, fee=0)),
        (list[Invoice], [Invoice(), Invoice(notes=NOTES), Invoice(notes={1: 2})]),
        (Slip, Slip(NOTES)),
        (Frozen | Slip, Frozen(NOTES)),
        (dict[UUID, Pair], {ID: Pair(Colour.RED, NOTES)}),
        (Statement, Statement(notes=NOTES, total=Decimal("1.10"), more=Decimal(1))),
    ],
)
def test_what_json_loses_is_put_back(annotation, value):
    assert repr(replay(annotation, value)) == repr(value)


def test_a_model_replays_with_its_unset_fields_and_without_its_caches():
    statement = Statement(models=[Model(orderId=ID), Model(orderId=ID, at=NOON)])
    assert statement.count == 2
    replayed = replay(Statement, statement)
    assert replayed.model_dump(exclude_unset=True) == statement.model_dump(exclude_unset=True)


class Card(pydantic.BaseModel):
    number: str
    code: str = pydantic.Field(default="", exclude=True)
    _token: str = ""

    @pydantic.field_serializer("number")
    def masked(self, number):
        return number[-4:]


def test_what_a_model_keeps_out_of_its_json_is_never_stored():
    private = Card(number="4242")
    private._token = "secret"
    for card in (Card(number="4000 4242"), Card(number="4242", code="123"), private):
        assert Codec("test", Card).encode(card) == Result(omitted=True)


def test_repairs_are_pinned_and_leave_the_body_plain():
    value = Holder([Model(orderId=ID, at=PARIS)])
    repairs = (
        '{"models":{"0":{"at":[["datetime","2030-10-27T02:30:00+01:00[Europe/Paris]"]],'
        '"-":["tags"]}}}'
    )
    stored = Codec("test", Holder).encode(value)
    assert stored.headers == (("semel-repairs-1", repairs),)
    assert stored.json()["models"][0]["at"] == "2030-10-27T02:30:00+01:00"
    body = b'["enum",["%s","Status","paid",true]]' % __name__.encode()
    assert Codec("test", Any).encode(Status.PAID).body == body


def test_an_enum_that_has_moved_is_its_value_only_if_it_equalled_it():
    def moved(member):
        stored = Codec("test", Any).encode(member)
        body = stored.body.replace(type(member).__module__.encode(), b"gone")
        return Codec("test", Any).decode(Result(0, stored.headers, body))

    assert moved(Status.PAID) == "paid"
    with pytest.raises(semel.ResultOmittedError, match="Colour"):
        moved(Colour.RED)


@dataclass
class Declined:
    id: str
    reason: str = ""


def test_an_annotation_that_becomes_a_union_never_replays_another_member():
    assert replay(Paid, Paid("p"), later=Refunded | Paid) == Paid("p")
    with pytest.raises(semel.ResultOmittedError, match="several"):
        replay(Paid, Paid("p"), later=Declined | Paid)


def test_a_field_whose_type_is_defined_later_or_never(client, key, monkeypatch):
    @dataclass
    class Order:
        line: Later  # noqa: F821

    @client.idempotent("order", key=lambda: key, scope="", on_unknown="hold")
    def order() -> Order:
        return Order(Paid("p"))

    with pytest.raises(TypeError, match="Later"):
        order()
    monkeypatch.setitem(globals(), "Later", Paid)
    assert order() == order()
