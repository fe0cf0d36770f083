import signal
import subprocess
import sys

import pytest

import semel
from semel import State
from semel._transport.endpoint import Endpoint
from tests.client.relay import Relay
from tests.client.sides import outlast
from tests.ops.helpers import Api


class Rejected(Exception):
    pass


def consume(side, scope, messages, handler, **options):
    options = {"on_unknown": "hold", "retry_on": ConnectionError, "final_on": Rejected, **options}
    deliveries = side.consume(
        "ship", messages, handler, key=lambda message: message["id"], scope=scope, **options
    )
    assert [delivery.message for delivery in deliveries] == messages
    return [(delivery.status, delivery.action) for delivery in deliveries]


def test_each_outcome_says_what_to_tell_the_broker(side, key):
    handled = []
    errors = {"retry": ConnectionError, "reject": Rejected, "crash": KeyError}

    def handle(message):
        handled.append(semel.current().key)
        if message["id"] in errors:
            raise errors[message["id"]]

    side.claim("busy", operation="ship", scope=key, json_payload='{"id": "busy"}')
    messages = [{"id": name} for name in ("ok", "ok", "retry", "reject", "crash", "busy", "a\n")]
    messages += [{"id": "ok", "changed": True}, {"no id": 1}]
    rest = [
        ("in_progress", "redeliver"),
        ("invalid", "dead_letter"),
        ("mismatch", "dead_letter"),
        ("invalid", "dead_letter"),
    ]
    middle = [("duplicate", "ack"), ("failed", "redeliver"), ("rejected", "dead_letter")]
    first = [("done", "ack"), *middle, ("failed", "redeliver"), *rest]
    assert consume(side, key, messages, handle) == first
    again = [("duplicate", "ack"), *middle, ("held", "dead_letter"), *rest]
    assert consume(side, key, messages, handle) == again
    assert handled == ["ok", "retry", "reject", "crash", "retry"]


def test_waiting_messages_keep_their_leases(side, key):
    def handle(message):
        if message["id"] == 0:
            outlast(side, 49, "ship", scope=key, seconds=1)

    messages = [{"id": number} for number in range(50)]
    assert (
        consume(side, key, messages, handle, lease=9, on_unknown="retry") == [("done", "ack")] * 50
    )


def test_a_kill_holds_only_the_message_that_was_running(service, client, key):
    program = """if True:
        import os, signal, sys, semel
        def handle(message):
            if message["id"] == 5:
                os.kill(os.getpid(), signal.SIGKILL)
        semel.Client(sys.argv[1]).consume(
            "ship", [{"id": number} for number in range(50)], handle,
            key=lambda message: message["id"], scope=sys.argv[2], on_unknown="hold", lease=1,
        )
    """
    worker = subprocess.run([sys.executable, "-c", program, service.address, key])
    assert worker.returncode == -signal.SIGKILL
    assert client.lookup(5, operation="ship", scope=key, wait=30).held
    outcomes = consume(client, key, [{"id": number} for number in range(50)], lambda _: None)
    assert [status for status, _ in outcomes] == ["duplicate"] * 5 + ["held"] + ["done"] * 44


def test_under_hold_a_claim_leaves_with_the_previous_ending(make_side, service, key, monkeypatch):
    monkeypatch.setattr("semel._transport.call.Call.try_seconds", 60)  # Nothing is sent twice.
    with Relay(service.address) as relay:
        side = make_side(relay.address, timeout=60)
        consume(side, key, [{"id": 1}, {"id": 1}, {"id": 0}, {"id": 2}], lambda m: 1 / m["id"])
        assert [
            {entry.operation.WhichOneof("operation") for entry in request.operations}
            for request in relay.requests
        ] == [{"claim"}, {"complete", "claim"}, {"fail", "claim"}, {"complete"}]


def test_under_hold_an_outage_is_waited_out_once(make_proxy, service, key):
    proxy = make_proxy(service.address)
    proxy.cut()
    with semel.Client(proxy.address, timeout=0.3, record_timeout=0.3) as client:
        batch = client.consume(
            "ship", [*range(50), "long" * 100], pytest.fail, key=str, scope=key, on_unknown="hold"
        )
    assert {(each.status, each.error) for each in batch} == {("unavailable", batch[0].error)}


def test_an_outage_stops_new_work_and_acknowledges_finished_work(
    make_side, make_proxy, service, key
):
    proxy = make_proxy(service.address)
    side = make_side(proxy.address, record_timeout=0.3)
    assert consume(side, key, [{"id": 1}], lambda _: proxy.cut()) == [("unrecorded", "ack")]
    side = make_side(proxy.address, timeout=0.3)
    assert consume(side, key, [{"id": 2}], pytest.fail) == [("unavailable", "redeliver")]


async def test_a_generator_is_refused_and_never_acknowledged(service, key):
    async def handle(message):
        yield message

    async with semel.AsyncClient(service.address) as client:
        with pytest.raises(TypeError, match="generator"):
            await client.consume("ship", [key], handle, key=str, scope="", on_unknown="hold")
        assert (await client.lookup(key, operation="ship")).state is State.ABSENT


def test_a_message_that_failed_long_ago_is_held_and_runs_once_resolved(semel_sandbox):
    client, messages = semel.Client(), [{"id": 1}]
    first = consume(client, "", messages, lambda message: 1 / 0, on_unknown="retry")
    assert first == [("failed", "redeliver")]
    semel_sandbox.advance(2 * 86400)
    later = consume(client, "", messages, pytest.fail, on_unknown="retry")
    assert later == [("held", "dead_letter")]
    with Endpoint(semel_sandbox.address).open() as channel:
        Api(channel).resolve(scope="ship", key="1", attempt=1, not_run=True, reason="never shipped")
    assert consume(client, "", messages, lambda _: None, on_unknown="retry") == [("done", "ack")]


@pytest.mark.parametrize(
    "bad", [{"key": "id"}, {"payload": "body"}, {"scope": None}, {"scope": "s" * 600}]
)
def test_a_bad_option_is_raised_and_not_blamed_on_the_messages(client, bad):
    options = {"scope": "", "key": str, "on_unknown": "retry", **bad}
    with pytest.raises((TypeError, semel.InvalidArgumentError), match=next(iter(bad))):
        client.consume("ship", [1], pytest.fail, **options)
