"""What is stored of a result or a final error is what `results=` and `error_data=` choose."""

import json
import pickle
from types import SimpleNamespace

import pytest

import semel

SECRET = "4242424242424242"


class Declined(Exception):
    def __init__(self):
        super().__init__("no funds")
        self.api_key = SECRET
        self.code = 51
        self.connection = object()
        self.page = "x" * 70_000

    @property
    def reason(self):
        return "funds"


def protect(side, key, function, **options):
    return side.idempotent("pay", key=lambda: key, scope="", on_unknown="hold", **options)(function)


def decline():
    raise Declined


@pytest.mark.parametrize(
    ("options", "data"),
    [
        ({}, {}),
        ({"error_data": "code"}, {"code": 51}),
        ({"error_data": ["reason", "connection", "page", "absent"]}, {"reason": "funds"}),
        ({"error_data": lambda error: {"n": error.code, 1: 2, "\ud800": 3}}, {"n": 51}),
        ({"error_data": lambda error: error.absent}, {}),
        ({"error_data": lambda error: None}, {}),
    ],
)
def test_a_final_error_keeps_only_what_was_chosen(side, key, options, data, caplog):
    pay = protect(side, key, decline, final_on=Declined, **options)
    with pytest.raises(Declined):
        pay()
    with pytest.raises(semel.StoredError, match="Declined: no funds") as stored:
        pay()
    assert stored.value.data == data
    assert SECRET not in repr(side.lookup(key, operation="pay")) + caplog.text


def test_a_consumer_and_a_block_store_no_attributes(side, key):
    options = {"scope": "", "on_unknown": "hold", "final_on": Declined}
    side.consume("consumer", [key], lambda message: decline(), key=str, **options)
    with pytest.raises(Declined), side.once("block", key, payload=1, **options):
        decline()
    for operation in ("consumer", "block"):
        assert side.lookup(key, operation=operation).result.json()["data"] == {}


BINARY = SimpleNamespace(dumps=pickle.dumps, loads=lambda data: pickle.loads(data))


@pytest.mark.parametrize(
    ("serialiser", "value"), [(json, {"é": [1]}), (json, None), (BINARY, SimpleNamespace(a=1j))]
)
def test_a_result_goes_through_the_users_serialiser(side, key, serialiser, value):
    values = [value]
    pay = protect(side, key, lambda: values.pop(), results=serialiser)
    assert pay() == pay() == value
    assert serialiser.loads(side.lookup(key, operation="pay").result.body) == value
    with pytest.raises(semel.ResultOmittedError, match="needs the results="):
        protect(side, key, lambda: None)()


@pytest.mark.parametrize("dumps", [lambda value: int(value + "x"), len], ids=["raises", "no bytes"])
def test_a_serialiser_that_fails_stores_nothing_in_the_clear(side, key, dumps, caplog):
    pay = protect(side, key, lambda: SECRET, results=SimpleNamespace(dumps=dumps, loads=str))
    assert pay() == SECRET
    with pytest.raises(semel.ResultOmittedError):
        pay()
    assert "results=" in caplog.text
    assert SECRET not in repr(side.lookup(key, operation="pay")) + caplog.text


def test_a_result_from_before_the_serialiser_replays(side, key):
    assert protect(side, key, lambda: 1)() == protect(side, key, lambda: 2, results=BINARY)()


async def _async_dumps(value): ...


@pytest.mark.parametrize(
    "option",
    [
        {"results": json.dumps},
        {"results": SimpleNamespace(dumps=_async_dumps, loads=str)},
        {"results": type("NotAnInstance", (), {"dumps": lambda s, v: 0, "loads": lambda s, v: 0})},
        {"error_data": True},
        {"error_data": [1]},
        {"error_data": lambda error, extra: {}},
        {"ignore": [1]},
    ],
)
def test_a_wrong_option_is_named_at_start(client, option):
    with pytest.raises(TypeError, match=f"{next(iter(option))}="):
        protect(client, "key", lambda: None, **option)
