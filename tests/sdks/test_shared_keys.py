"""When Python, Node, Go and Java replay each other, as docs/how-to/other-languages.md has it."""

import json
import os
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import semel
from sdks.builds import SDKS
from sdks.conformance.driver import CLIENTS, Driver, command_for
from tests.support.daemon import run
from tests.support.programs import program
from tests.support.waiting import eventually

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]

PATIENCE = 90
SPELLINGS = {
    "python": '{"id": 9007199254740993, "payee": "Zoë", "tags": [1.5, null, 100]}',
    "typescript": '{"tags":[1.50,null,1e2],"payee":"Zo\\u00eb","id":9007199254740993}',
    "go": '{\n "payee" : "Zo\\u00EB", "id" : 9007199254740993,\t"tags" : [ 15e-1, null, 100.0 ]\n}',
    "java": '{"payee": "Zoë", "tags": [0.15E1, null, 1E+2], "id": 9007199254740993}',
}
VALUE = {"id": 2**64 + 1, "payee": "Zoë 🔑 <&>", "parts": [0.1, None, True, {}]}
AT = datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC)


@dataclass
class Caller:
    """One language's client, on the key of one test."""

    driver: Driver
    key: str
    payload: str

    def send(self, do, **fields):
        self.driver.send({"call": self.key, "do": do, **fields})

    def ask(self, do, **fields):
        self.send(do, **fields)
        return self.receive()

    def receive(self):
        return self.driver.receive(self.key, PATIENCE)

    def start(self, **fields):
        usual = {"operation": "a:charge", "scope": "acct:1", "key": self.key}
        self.send("once", **{**usual, "payload": self.payload, "on_unknown": "hold", **fields})

    def once(self, **fields):
        self.start(**fields)
        return self.receive()


@pytest.fixture(scope="module")
def drivers(server):
    settings = {"timeout_ms": 60_000, "record_timeout_ms": 60_000}
    with ExitStack() as stack:
        drivers = {name: Driver(command_for(name)) for name in CLIENTS}
        for driver in drivers.values():
            stack.callback(driver.stop)
            env = {"SEMEL_ADDRESS": server.address}
            driver.send({"call": "", "do": "open", "env": env, **settings})
        yield drivers


@pytest.fixture
def key():
    return uuid.uuid4().hex


@pytest.fixture
def callers(drivers, key):
    return {name: Caller(driver, key, SPELLINGS[name]) for name, driver in drivers.items()}


@pytest.fixture
def client(server, closing):
    return closing(semel.Client(server.address, timeout=60))


@pytest.fixture
def protect(client, key):
    return client.idempotent("a:charge", key=lambda: key, scope="acct:1", on_unknown="hold")


def replays(callers, payload):
    """What Node, Go and Java get: a value, or the name of an error."""
    events = [callers[name].once(payload=json.dumps(payload)) for name in CLIENTS[1:]]
    return [event.get("error") or json.loads(event["value"]) for event in events]


@pytest.mark.parametrize("first", CLIENTS)
def test_a_result_replays_in_every_language(callers, first):
    assert callers[first].once()["event"] == "work"
    callers[first].ask("return", value=json.dumps(VALUE))
    for caller in callers.values():
        assert json.loads(caller.once()["value"]) == VALUE
        other = caller.payload.replace("993", "992")
        assert caller.once(payload=other)["error"] == "MismatchError"


@pytest.mark.parametrize("first", CLIENTS)
def test_a_final_error_replays_in_every_language(callers, first):
    callers[first].once()
    callers[first].ask("raise", kind="final", message="Zoë has no funds", data=json.dumps(VALUE))
    for caller in callers.values():
        event = caller.once()
        assert (event["error"], event["type"]) == ("StoredError", "CardDeclined")
        assert (event["message"], json.loads(event["data"])) == ("Zoë has no funds", VALUE)


def test_each_language_takes_up_the_last_ones_checkpoint_and_downstream_key(callers):
    saved, downstream = None, set()
    for number, caller in enumerate([*callers.values(), callers["python"]]):
        event = caller.once(on_unknown="retry")
        assert json.loads(event.get("checkpoint") or "null") == saved
        downstream.add(caller.ask("downstream_key", step="capture")["key"])
        saved = [number, VALUE]
        assert caller.ask("checkpoint", value=json.dumps(saved))["event"] == "saved"
        caller.ask("raise", kind="other")
    assert len(downstream) == 1


def test_four_languages_race_for_one_key(callers):
    for caller in callers.values():
        caller.start()
    winner = eventually(lambda: next((c for c in callers.values() if c.driver.unread()), None))
    assert winner.receive()["event"] == "work"
    winner.send("return", value='"won"')
    assert [caller.receive().get("value") for caller in callers.values()] == ['"won"'] * 4


@dataclass
class Address:
    city: str
    street: str | None = None


def test_a_python_call_is_its_arguments_without_defaults_and_empty_fields(protect, callers):
    @protect
    def charge(amount: Decimal, to: Address, currency: str = "EUR") -> str:
        return "paid"

    charge(Decimal("19.90"), Address("Oslo"), "EUR")
    shared = {"amount": 19.9, "to": {"city": "Oslo"}}
    assert replays(callers, shared) == ["paid"] * 3
    for more in ({"currency": "EUR"}, {"to": {"city": "Oslo", "street": None}}):
        assert replays(callers, shared | more) == ["MismatchError"] * 3


@pytest.mark.parametrize(
    ("value", "in_node"), [(AT, "2030-01-02T03:04:05.000Z"), (b"a", "YQ==")], ids=["time", "bytes"]
)
def test_a_type_that_json_lacks_is_another_payload(protect, callers, value, in_node):
    protect(lambda value: None)(value)
    assert replays(callers, {"value": in_node}) == ["MismatchError"] * 3


@dataclass
class Charge:
    id: int
    fee: Decimal
    at: datetime
    pdf: bytes


def test_a_typed_python_result_is_plain_json_elsewhere(protect, callers):
    @protect
    def charge() -> Charge:
        return Charge(2**63, Decimal("1.10"), AT, b"a")

    charge()
    plain = {"id": 2**63, "fee": "1.10", "at": "2030-01-02T03:04:05Z", "pdf": "YQ=="}
    assert replays(callers, {}) == [plain] * 3


def test_a_tagged_python_result_is_omitted_elsewhere(protect, callers, client, key):
    value = (1, {2: 3})
    protect(lambda: value)()
    stored = client.lookup(key, operation="a:charge", scope="acct:1").result
    assert dict(stored.headers) == {"semel-format": "tagged/1"}
    assert replays(callers, {}) == ["ResultOmittedError"] * 3


def test_a_typed_node_result_is_rebuilt_by_python(protect, callers, server, key):
    code = f"""
    new (require("./build/src").Client)().once(
      {{ operation: "a:charge", scope: "acct:1", key: "{key}", payload: {{}}, onUnknown: "hold" }},
      () => ({{ id: 5n, fee: "1.10", at: new Date("{AT.isoformat()}"), pdf: Buffer.from("a") }}),
    );
    """
    env = os.environ | {"SEMEL_ADDRESS": server.address}
    run(program("node"), "-e", code, cwd=SDKS / "typescript", env=env)

    @protect
    def charge() -> Charge:
        raise AssertionError("it ran again")

    assert charge() == Charge(5, Decimal("1.10"), AT, b"a")


def test_a_message_that_python_consumed_is_a_duplicate_elsewhere(client, callers, key):
    handled = []
    options = {"key": lambda _: key, "scope": "acct:1", "on_unknown": "hold"}
    client.consume("a:charge", [{"amount": 1}], handled.append, **options)
    assert handled
    assert replays(callers, {"amount": 1}) == [None] * 3
