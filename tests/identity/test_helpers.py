"""Every helper compares what its caller passed: functions, blocks, consumers and the journal."""

import uuid
from dataclasses import dataclass
from datetime import datetime
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, Field

import semel
from semel.journal import KeyJournal


class Order(BaseModel):
    city: str | None = None
    phone: str | None = None
    items: list[str] = []
    at: datetime = Field(default_factory=datetime.now)


def order_with_tags(**fields):
    class Order(globals()["Order"]):
        tags: list[str] = []  # noqa: RUF012

    return Order(**fields)


def filled(item):
    order = Order()
    order.items.append(item)
    return order


@dataclass
class Capture:
    id: int


@dataclass
class Refund:
    id: int


def protect(side, function):
    return side.idempotent("pay", key=lambda key: key, scope="", on_unknown="hold")(function)


def by_function(side, key, value, directory):
    runs = []
    protect(side, lambda key, value: runs.append(1))(key, value)
    return bool(runs)


def by_payload_option(side, key, value, directory):
    runs = []
    options = {
        "scope": "",
        "key": lambda: key,
        "payload": lambda event: event.body,
        "on_unknown": "hold",
    }
    side.idempotent("pay", **options)(lambda event: runs.append(1))(SimpleNamespace(body=value))
    return bool(runs)


def by_block(side, key, value, directory):
    with side.once("pay", key, scope="", payload=value, on_unknown="hold") as attempt:
        return attempt.replay is None


def by_consumer(side, key, value, directory):
    (delivery,) = side.consume(
        "pay", [value], lambda m: None, key=lambda m: key, scope="", on_unknown="hold"
    )
    if delivery.error:
        raise delivery.error
    return delivery.status == "done"


def by_journal(side, key, value, directory):
    return not KeyJournal(directory / "journal").begin(key, value).resumed


@pytest.mark.parametrize(
    "runs", [by_function, by_payload_option, by_block, by_consumer, by_journal]
)
def test_what_a_retry_must_repeat(side, runs, tmp_path):
    def second(one, other):
        key = uuid.uuid4().hex
        assert runs(side, key, one, tmp_path)
        try:
            return "ran" if runs(side, key, other, tmp_path) else "replay"
        except semel.MismatchError:
            return "mismatch"

    parse = Order.model_validate_json
    assert second(parse('{"city": "Rome"}'), parse('{"city": "Rome"}')) == "replay"
    assert second(Order(city="Rome"), order_with_tags(city="Rome")) == "replay"
    assert second(filled("tea"), filled("tea")) == "replay"
    assert second(filled("tea"), filled("jam")) == "mismatch"
    now = {"at": datetime(2030, 1, 2)}
    assert second(Order(city=None, **now), Order(phone=None, **now)) == "mismatch"
    assert second(Capture(1), Refund(1)) == "mismatch"
    assert second({"all": [Capture(1)]}, {"all": [Refund(1)]}) == "mismatch"


def test_a_new_default_changes_no_call(side, key):
    before = protect(side, lambda key, currency="USD": currency)
    after = protect(side, lambda key, currency="EUR", note="": currency)
    assert before(key, "USD") == after(key, "USD") == after(key, currency="USD") == "USD"
    for other in [("EUR",), ()]:
        with pytest.raises(semel.MismatchError):
            after(key, *other)
    assert before(f"{key}-omitted") == after(f"{key}-omitted") == "USD"


def test_a_capture_is_never_a_refund(side, key):
    def settle(key, command: Capture | Refund):
        return type(command).__name__

    assert protect(side, settle)(key, Capture(1)) == "Capture"
    with pytest.raises(semel.MismatchError):
        protect(side, settle)(key, Refund(1))


def test_a_consumers_annotated_message_can_be_renamed(side, key):
    def statuses(kind, *messages):
        def handle(message: kind): ...

        deliveries = side.consume(
            "pay", messages, handle, key=lambda m: key, scope="", on_unknown="hold"
        )
        return [delivery.status for delivery in deliveries]

    assert statuses(Capture, Capture(1), Refund(1), Capture(1)) == ["done", "mismatch", "duplicate"]
    assert statuses(Refund, Refund(1)) == ["duplicate"]


@pytest.mark.parametrize("python_first", [True, False])
def test_a_caller_that_sends_only_json_shares_keys_with_a_function(client, key, python_first):
    pay = protect(client, lambda key, command, currency="USD": "python")

    def as_json(id_):
        payload = f'{{"key": "{key}", "command": {{"id": {id_}}}}}'
        claim = client.claim(key, scope="", operation="pay", json_payload=payload)
        if claim.outcome is semel.Outcome.ACQUIRED:
            client.complete(key, claim.token, semel.Result.from_json("json"), operation="pay")
            return "json"
        return claim.result.json() if claim.result else claim.outcome

    callers = [lambda: as_json(1), lambda: pay(key, Capture(1), "USD")]
    first = "python" if python_first else "json"
    assert [call() for call in callers[:: -1 if python_first else 1]] == [first, first]
    assert as_json(2) is semel.Outcome.MISMATCH
