"""What replays give back, and which arguments count as the same."""

from __future__ import annotations

import decimal
import enum
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple, TypedDict
from urllib.parse import parse_qsl
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import httpx
import msgspec
import pydantic
import pytest
from starlette.datastructures import QueryParams
from werkzeug.datastructures import MultiDict

import semel
from semel import Result, keys
from semel.arguments import Arguments
from semel.fingerprint import json_fingerprint
from semel.payload import fingerprint_value
from semel.results import Codec, from_exception
from tests.support.programs import ROOT

ID = UUID(int=7)
NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Charge:
    id: UUID
    amount: Decimal
    tags: frozenset[str] = frozenset()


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


class Model(pydantic.BaseModel):
    order_id: UUID = pydantic.Field(alias="orderId")
    at: datetime = NOON
    tags: set[str] = set()


class Renamed(pydantic.BaseModel):
    order_id: int = pydantic.Field(serialization_alias="orderId")


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr
    hidden: int = pydantic.Field(default=0, exclude=True)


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
    return side.idempotent("value", key=lambda: key, on_unknown="hold")(function), runs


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

        @client.idempotent("local", key=lambda: key, on_unknown="hold")
        def local(unused: Undefined = None) -> Local:  # noqa: F821
            return Local(1)

        @client.idempotent("undefined", key=lambda: key, on_unknown="hold")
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


def test_downstream_keys_match_the_documented_vectors():
    page = (ROOT / "docs/reference/client-formats.md").read_text()
    table = page.split("| Downstream key |")[1].split("\n\n")[0].splitlines()[2:]
    vectors = [[cell.strip(" `") for cell in row.split("|")[1:-1]] for row in table]
    assert len(vectors) == 4
    for *names, expected in vectors:
        assert keys.downstream_key(*names) == expected


RICH = {
    "id": ID,
    "on": date(2030, 1, 2),
    "at": NOON,
    "span": timedelta(seconds=1.5),
    "raw": b"",
    "charge": Charge(ID, Decimal("1.10"), frozenset("abcdef")),
    "model": Model(orderId=ID, tags=set("abcdef")),
    "by_number": {1: Colour.RED},
}
RICH_JSON = """{
    "id": "ID", "on": "2030-01-02", "at": "2030-01-02T12:00:00+00:00", "span": 1.5,
    "raw": {"sha256": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"},
    "charge": {"id": "ID", "amount": 1.1, "tags": ["a", "b", "c", "d", "e", "f"]},
    "model": {"order_id": "ID", "at": "2030-01-02T12:00:00+00:00",
              "tags": ["a", "b", "c", "d", "e", "f"]},
    "by_number": {"1": "red"}
}""".replace("ID", str(ID))


@pytest.mark.parametrize("seed", ["1", "2"])
def test_fingerprints_are_pinned_and_the_same_in_every_process(seed):
    code = "from tests.client.test_values import *; print(fingerprint_value('payload', RICH))"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed}, text=True
    )
    assert printed.strip() == json_fingerprint(RICH_JSON)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (Decimal("1.0"), Decimal("1.00"), True),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2))), True),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, True),
        (2**53, 2**53 + 1, False),
        (1, True, False),
        (1, "1", False),
        (Login(password="a"), Login(password="b"), False),
        (Login(password="a"), Login(password="a", hidden=1), False),
        (pydantic.HttpUrl("http://a.test"), pydantic.HttpUrl("http://b.test"), False),
    ],
)
def test_which_values_are_the_same(one, other, same):
    assert (fingerprint_value("x", one) == fingerprint_value("x", other)) is same


def test_the_payload_is_the_arguments_that_are_not_defaults():
    def charge(order, amount=1, *rest, trace=None, **extra): ...

    arguments = Arguments(charge)
    fingerprinter = arguments.fingerprinter(["trace", "order.sent_at", "span"])

    def of(*args, **kwargs):
        return fingerprinter(arguments.bind(args, kwargs))

    assert {
        of({"id": 1}),
        of(order={"id": 1, "sent_at": 5}),
        of({"id": 1}, 1.0),
        of({"id": 1}, amount=1, trace=object(), span=object()),
    } == {json_fingerprint('{"order": {"id": 1}}')}
    assert len({of(0), of(0, True), of(0, 2), of(0, 1, 2), of(0, rest=[2]), of(0, x=2)}) == 6


def test_an_argument_that_is_not_data_is_refused_before_the_claim(side, key):
    loop = []
    loop.append(loop)
    options = {"key": lambda key: key, "on_unknown": "hold"}
    charge = side.idempotent("charge", **options)(lambda key, gateway: 1)
    for value in (object(), float("nan"), loop, {1: 0, "1": 0}, iter([1])):
        with pytest.raises(semel.InvalidArgumentError, match="argument 'gateway'"):
            charge(key, value)
    assert side.lookup(key, operation="charge").state is semel.State.ABSENT
    charge = side.idempotent("charge", payload=lambda key: key, **options)(lambda key, gateway: 1)
    assert charge(key, object()) == charge(key, object()) == 1


@dataclass
class Paid:
    id: str


@dataclass
class Refunded:
    id: str
    reason: str


@pytest.mark.parametrize("value", [[Paid("p")], [Refunded("r", "duplicate")]])
def test_members_of_a_union_that_share_a_name_are_told_apart(value):
    codec = Codec("settle", list[Paid] | list[Refunded])
    assert codec.decode(codec.encode(value)) == value


@pytest.mark.parametrize(
    "form", [httpx.QueryParams, QueryParams, lambda q: MultiDict(parse_qsl(q))]
)
def test_every_value_of_a_repeated_name_is_compared(form):
    one, other = (fingerprint_value("form", form(f"a=1&a={last}&a=9")) for last in (2, 3))
    assert one != other


def test_a_selector_whose_names_are_out_of_place_is_refused():
    arguments = Arguments(lambda order_id, account, cents: None)
    values = arguments.bind(("o-1", "ann", 5), {})
    assert arguments.selector("scope", lambda order_id, account, *_: account)(values) == "ann"
    for selector in (lambda account, *_: account, lambda account, other, cents: account):
        with pytest.raises(TypeError, match="'account' is out of place"):
            arguments.selector("scope", selector)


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
        body = stored.body.replace(__name__.encode(), b"gone")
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

    @client.idempotent("order", key=lambda: key, on_unknown="hold")
    def order() -> Order:
        return Order(Paid("p"))

    with pytest.raises(TypeError, match="Later"):
        order()
    monkeypatch.setitem(globals(), "Later", Paid)
    assert order() == order()


def test_a_new_optional_field_leaves_fingerprints_as_they_were():
    class Before(pydantic.BaseModel):
        id: str

    class After(Before):
        coupon: str | None = None

    @dataclass
    class Extended(Paid):
        coupon: str | None = None

    same = [Before(id="p"), After(id="p"), Paid("p"), Extended("p")]
    assert len({fingerprint_value("x", value) for value in same}) == 1
    assert fingerprint_value("x", After(id="p", coupon="")) != fingerprint_value("x", same[0])


def test_a_structs_tag_is_compared():
    capture, refund = (msgspec.defstruct(name, ["id"], tag=True) for name in ("Capture", "Refund"))
    assert fingerprint_value("x", capture(1)) != fingerprint_value("x", refund(1))


def test_the_decimal_context_and_a_numbers_spelling_do_not_count():
    def of(span, rate):
        return fingerprint_value("x", [timedelta(seconds=span), {rate: 1}, {rate, Decimal(15)}])

    usual = of(86401, Decimal("10.0"))
    assert usual == of(86401, Decimal("1E+1")) == of(86401, 10)
    with decimal.localcontext(prec=4):
        assert of(86402, 10) != of(86401, 10) == usual


def test_a_dict_that_answers_every_attribute_is_a_dict():
    for lookup in (dict.get, dict.__getitem__):
        event = type("Event", (dict,), {"__getattr__": lookup})(id=1)
        assert fingerprint_value("x", event) == json_fingerprint('{"id": 1}')
