"""The options that the decorator, the context manager and the consumer share."""

import asyncio
import json
from datetime import timedelta

import psycopg
import pytest

import semel
from semel import State
from semel._attempt.current import running
from tests.client.ledgers import Psycopg
from tests.support.server import SemelServer


class Declined(Exception):
    def __init__(self):
        super().__init__("declined")
        self.code, self.api_key = 51, "sk_live_secret"


def decline(*_):
    raise Declined


def decorator(client, key, work, operation="pay", **options):
    return client.idempotent(operation, key=str, **{"scope": "", **options})(lambda key: work())(
        key
    )


def block(client, key, work, operation="pay", **options):
    with client.once(operation, key, payload=1, **{"scope": "", **options}) as attempt:
        if attempt.replay is None:
            work()


def consumer(client, key, work, operation="pay", **options):
    [delivery] = client.consume(
        operation, [key], lambda _: work(), key=str, **{"scope": "", **options}
    )
    if delivery.error:
        raise delivery.error


helpers = pytest.mark.parametrize("helper", [decorator, block, consumer])


@helpers
@pytest.mark.parametrize(
    "bad",
    [
        {"lease": 0},
        {"lease": timedelta(days=2)},
        {"lease": "30s"},
        {"retention": 0},
        {"enforce": "false"},
        {"operation": "x" * 513},
        {"operation": "pay\n"},
        {"error_data": 1},
        {"adopt": "old"},
        {"adopt": asyncio.sleep},
        {"leese": 1},
    ],
    ids=lambda bad: repr(bad)[:30],
)
def test_a_wrong_option_is_named_before_anything_is_sent(helper, bad):
    client = semel.Client("127.0.0.1:1", timeout=0.1)
    with pytest.raises((TypeError, semel.InvalidArgumentError), match=next(iter(bad))):
        if helper is decorator:
            options = {"scope": "", "operation": "pay", "on_unknown": "retry", **bad}
            client.idempotent(key=str, **options)(lambda key: None)
        else:
            helper(client, "key", pytest.fail, on_unknown="retry", **bad)


def test_a_receipt_cannot_only_observe(client):
    with pytest.raises(TypeError, match="enforce=False"):
        client.idempotent("pay", key=lambda: 1, scope="", receipt="db", enforce=False)(
            lambda db: None
        )


@helpers
@pytest.mark.parametrize(("error_data", "data"), [((), {}), (["code"], {"code": 51})])
def test_a_final_error_stores_only_what_was_asked_for(client, key, helper, error_data, data):
    with pytest.raises(Declined):
        helper(client, key, decline, on_unknown="hold", final_on=Declined, error_data=error_data)
    stored = client.lookup(key, operation="pay").result.body
    assert json.loads(stored) == {"type": "Declined", "message": "declined", "data": data}


def test_a_receipt_stores_no_attribute_unasked(books, postgres, service, key):
    with pytest.raises(Declined):
        Psycopg(books, service.address, final_on=Declined).pay(key, decline)
    [(stored,)] = postgres.sql("SELECT result FROM semel_receipts WHERE key = %s", [key], url=books)
    assert b"declined" in stored
    assert b"sk_live" not in stored


def test_a_helper_may_ask_for_a_longer_retention(key):
    config = '[namespaces.default]\nretention = "1h"\nmax_retention = "30d"'
    with SemelServer(config=config) as server, semel.Client(server.address) as client:
        for helper in (decorator, block, consumer):
            options = {"operation": helper.__name__, "on_unknown": "hold"}
            helper(client, key, lambda: None, retention=timedelta(days=9), **options)
            record = client.lookup(key, operation=helper.__name__)
            assert record.expires_at - record.updated_at == timedelta(days=9)
            with pytest.raises(semel.InvalidArgumentError, match="retention"):
                helper(client, key + "2", pytest.fail, retention=timedelta(days=31), **options)


def test_lookup_says_whether_a_payload_matches_and_gives_no_hash(client, key):
    charge = client.idempotent("pay", key=lambda: key, scope="", on_unknown="hold")(
        lambda card: None
    )
    charge("4242424242424242")

    def matches(**payload):
        return client.lookup(key, operation="pay", **payload).matches

    assert "v1:" not in repr(client.lookup(key, operation="pay"))
    assert matches() is None
    assert matches(payload={"card": "4242424242424242"}) is True
    assert matches(json_payload='{"card": "4242424242424242"}') is True
    assert matches(payload={"card": "4000"}) is False


def test_a_crash_with_a_receipt_is_in_doubt_and_not_held(books, service, client, key):
    for suffix, options in (("", {}), ("-asks", {"reconcile": lambda: semel.NOTHING_HAPPENED})):
        with pytest.raises(Declined):
            Psycopg(books, service.address, **options).pay(key + suffix, decline)
    record = client.lookup(key, operation="pay")
    assert (record.state, record.held) == (State.UNKNOWN, False)
    # Work that needs reconciling has effects beyond its transaction.
    assert client.lookup(key + "-asks", operation="pay").held


def test_a_receipt_tells_apart_what_only_the_strict_fingerprint_can(
    books, client, make_server, key
):
    def before(db, currency="USD"):
        return currency

    def after(db, currency="EUR"):
        return currency

    with psycopg.connect(books) as db, semel.Client(make_server().address) as forgetful:
        options = {"scope": "", "key": lambda: key, "receipt": "db"}
        client.idempotent("pay", **options)(before)(db, "USD")
        pay = forgetful.idempotent("pay", **options)(after)
        with pytest.raises(semel.MismatchError):
            pay(db, "EUR")
        with semel.track() as call:
            assert pay(db, "USD") == "USD"
        assert call.replayed


def test_a_caller_can_learn_that_a_call_was_a_replay(client, key):
    inner = client.idempotent("inner", key=str, scope="", on_unknown="hold")(lambda key: 1)
    outer = client.idempotent("outer", key=str, scope="", on_unknown="hold")(lambda key: inner(key))
    seen = []
    for function in (inner, outer, outer):
        with semel.track() as call:
            function(key)
        seen.append(call.replayed)
    assert seen == [False, False, True]


async def test_a_replay_is_seen_through_a_task(service, key):
    async with semel.AsyncClient(service.address) as client:

        @client.idempotent("pay", key=str, scope="", on_unknown="hold", final_on=Declined)
        async def pay(key):
            raise Declined

        for expected, replayed in ((Declined, False), (semel.StoredError, True)):
            with semel.track() as call, pytest.raises(expected):
                await asyncio.create_task(pay(key))
            assert call.replayed is replayed


def test_work_is_known_to_have_acted_only_by_its_signs(client, key):
    def nested(work):
        with pytest.raises(Declined):
            decorator(client, key, work, "inner", on_unknown="retry", retry_on=Declined)

    signs = {
        "nothing": (lambda: None, False),
        "a nested call that did nothing": (lambda: nested(decline), False),
        "a key": (lambda: semel.current().downstream_key("charge"), True),
        "a checkpoint": (lambda: semel.current().save_checkpoint(1), True),
        "a nested call": (lambda: block(client, key, int, "block", on_unknown="hold"), True),
    }
    for name, (work, expected) in signs.items():
        with client.once(name, key, scope="", payload=1, on_unknown="hold") as attempt:
            assert attempt.replay is None
            work()
            assert running().may_have_acted is expected, name


def test_an_attempt_shows_only_what_the_reference_lists(client, key):
    def public(value):
        return {name for name in dir(value) if not name.startswith("_")}

    work = {"namespace", "scope", "key", "attempt", "previous_unknown", "lease_lost", "protected"}
    work |= {"downstream_key", "checkpoint", "load_checkpoint"}
    work |= {"save_checkpoint", "asave_checkpoint"}
    assert decorator(client, key, lambda: public(semel.current()), on_unknown="hold") == work
    attempt = client.once("pay", key, scope="", payload=1, on_unknown="hold")
    assert public(attempt) == work | {"replay", "ended", "complete", "fail"}
