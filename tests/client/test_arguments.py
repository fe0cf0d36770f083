"""What a call is known by: which arguments count as the same, and its downstream keys."""

from __future__ import annotations

import decimal
import os
import subprocess
import sys
from dataclasses import dataclass
from datetime import date, timedelta, timezone
from decimal import Decimal
from urllib.parse import parse_qsl

import httpx
import msgspec
import pydantic
import pytest
from starlette.datastructures import QueryParams
from werkzeug.datastructures import MultiDict

import semel
from semel._api.arguments import Arguments
from semel._values import keys
from semel._values.payload import identify
from semel.fingerprint import json_fingerprint
from tests.client.values import ID, NOON, Charge, Colour, Login, Model, Paid
from tests.support.programs import ROOT


def basic(value):
    return identify("payload", value).basic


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
    code = "from tests.client.test_arguments import *; print(basic(RICH))"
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
    assert (basic(one) == basic(other)) is same
    assert identify("one", one).matches(identify("other", other)) is same


def test_the_basic_payload_is_the_arguments_that_are_not_defaults():
    def charge(order, amount=1, *rest, trace=None, **extra): ...

    arguments = Arguments(charge)
    identifier = arguments.identifier(["trace", "order.sent_at", "span"])

    def of(*args, **kwargs):
        return identifier(arguments.bind(args, kwargs)).basic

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
    options = {"scope": "", "key": lambda key: key, "on_unknown": "hold"}
    charge = side.idempotent("charge", **options)(lambda key, gateway: 1)
    for value in (object(), float("nan"), loop, {1: 0, "1": 0}, iter([1])):
        with pytest.raises(semel.InvalidArgumentError, match="argument 'gateway'"):
            charge(key, value)
    assert side.lookup(key, operation="charge").state is semel.State.ABSENT
    charge = side.idempotent("charge", payload=lambda key: key, **options)(lambda key, gateway: 1)
    assert charge(key, object()) == charge(key, object()) == 1


@pytest.mark.parametrize(
    "form", [httpx.QueryParams, QueryParams, lambda q: MultiDict(parse_qsl(q))]
)
def test_every_value_of_a_repeated_name_is_compared(form):
    one, other = (basic(form(f"a=1&a={last}&a=9")) for last in (2, 3))
    assert one != other


def test_a_selector_whose_names_are_out_of_place_is_refused():
    arguments = Arguments(lambda order_id, account, cents: None)
    values = arguments.bind(("o-1", "ann", 5), {})
    assert arguments.selector("scope", lambda order_id, account, *_: account)(values) == "ann"
    for selector in (lambda account, *_: account, lambda account, other, cents: account):
        with pytest.raises(TypeError, match="'account' is out of place"):
            arguments.selector("scope", selector)


def test_a_new_optional_field_leaves_fingerprints_as_they_were():
    class Before(pydantic.BaseModel):
        id: str

    class After(Before):
        coupon: str | None = None

    @dataclass
    class Extended(Paid):
        coupon: str | None = None

    same = [Before(id="p"), After(id="p"), Paid("p"), Extended("p")]
    assert len({basic(value) for value in same}) == 1
    assert basic(After(id="p", coupon="")) != basic(same[0])


def test_a_structs_tag_is_compared():
    capture, refund = (msgspec.defstruct(name, ["id"], tag=True) for name in ("Capture", "Refund"))
    assert basic(capture(1)) != basic(refund(1))


def test_the_decimal_context_and_a_numbers_spelling_do_not_count():
    def of(span, rate):
        return basic([timedelta(seconds=span), {rate: 1}, {rate, Decimal(15)}])

    usual = of(86401, Decimal("10.0"))
    assert usual == of(86401, Decimal("1E+1")) == of(86401, 10)
    with decimal.localcontext(prec=4):
        assert of(86402, 10) != of(86401, 10) == usual


def test_a_dict_that_answers_every_attribute_is_a_dict():
    for lookup in (dict.get, dict.__getitem__):
        event = type("Event", (dict,), {"__getattr__": lookup})(id=1)
        assert basic(event) == json_fingerprint('{"id": 1}')
