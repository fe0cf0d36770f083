"""What a live process knows reaches Semel, however long Semel is away."""

import gc
import logging
import weakref
from contextlib import suppress

import pytest

import semel
from semel._transport import recorder
from semel._values.keys import key_hash
from tests.client.relay import Relay
from tests.support.waiting import eventually


class Declined(Exception):
    pass


@pytest.fixture
def proxy(service, make_proxy):
    return make_proxy(service.address)


def protect(side, work, **options):
    options = {"on_unknown": "hold", "lease": 600, **options}
    return side.idempotent("pay", key=str, scope="", **options)(work)


def look(client, key):
    return client.lookup(key, operation="pay")


def settle(side):
    eventually(lambda: side.unrecorded().size == 0)


def errors(caplog):
    return [line.getMessage() for line in caplog.records if line.levelno == logging.ERROR]


def test_a_result_outlasts_its_callers_wait_and_its_lease(make_side, proxy, client, key):
    side = make_side(proxy.address, record_timeout=0.1)
    with pytest.raises(semel.UnavailableError) as caught:
        protect(side, lambda key: proxy.cut() or "paid", lease=0.2)(key)
    assert (caught.value.value, side.unrecorded().results) == ("paid", 1)
    eventually(lambda: look(client, key).held)
    proxy.heal()
    settle(side)
    assert protect(client, lambda key: "again")(key) == "paid"


def test_nothing_happened_is_not_given_up_either(make_side, proxy, client, key):
    def work(key):
        proxy.cut()
        side._session().timeout = 0.1
        raise Declined

    side = make_side(proxy.address)
    with pytest.raises(Declined):
        protect(side, work, retry_on=Declined)(key)
    proxy.heal()
    settle(side)
    assert protect(client, lambda key: "paid")(key) == "paid"


def test_more_results_than_are_resent_at_once_all_land(proxy, client, key, monkeypatch):
    monkeypatch.setattr(recorder, "_RESENT_IN_AN_OUTAGE", 2)
    monkeypatch.setattr(recorder, "_RESENT_WHILE_ANSWERED", 2)
    keys = [f"{key}-{number}" for number in range(7)]
    with semel.Client(proxy.address, record_timeout=0.1) as cut_off:
        finish_in_an_outage(cut_off, proxy, keys, b"paid")
        assert cut_off.unrecorded().results == len(keys)
        proxy.heal()
        settle(cut_off)
    assert [look(client, key).result.body for key in keys] == [b"paid"] * 7


def finish_in_an_outage(client, proxy, keys, body):
    blocks = [client.once("pay", key, scope="", payload=1, on_unknown="hold") for key in keys]
    for block in blocks:
        assert block.__enter__().replay is None
    proxy.cut()
    for block in reversed(blocks):
        with pytest.raises(semel.UnavailableError):
            block.complete(semel.Result(body=body))
        block.__exit__(None, None, None)


def test_what_does_not_fit_is_dropped_and_named(proxy, client, key, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "MAX_BYTES", 500_000)
    keys = [f"{key}-{number}" for number in range(3)]
    with semel.Client(proxy.address, record_timeout=0.1) as cut_off:
        finish_in_an_outage(cut_off, proxy, keys, bytes(100_000))
        waiting = cut_off.unrecorded()
        assert (waiting.results, waiting.dropped) == (2, 1)
        (line,) = errors(caplog)
        assert key_hash(keys[0]) in line and "is dropped" in line
        proxy.heal()
        settle(cut_off)
    assert [look(client, key).result is not None for key in keys] == [False, True, True]


def test_a_dropped_result_is_freed_without_the_garbage_collector(proxy, key, monkeypatch, request):
    class Receipt(dict):
        pass

    def work(key):
        proxy.cut()
        receipts.append(weakref.ref(receipt := Receipt()))
        return receipt

    receipts = []
    monkeypatch.setattr(recorder, "MAX_BYTES", 1)
    request.addfinalizer(gc.enable)
    gc.disable()
    with semel.Client(proxy.address, record_timeout=0.1) as cut_off:
        with suppress(semel.UnavailableError):
            protect(cut_off, work)(key)
        assert cut_off.unrecorded().dropped == 1
    eventually(lambda: receipts[0]() is None, 5)


def test_the_bound_drops_nothing_while_semel_answers(side, key, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_BYTES", 1)
    assert protect(side, lambda key: "paid")(key) == "paid"
    assert protect(side, lambda key: "again")(key) == "paid"
    assert side.unrecorded() == semel.Unrecorded()


def test_a_signal_just_before_the_send_loses_no_result(client, key, monkeypatch):
    def interrupted(*args, take=recorder.Recorder.take):
        take(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(recorder.Recorder, "take", interrupted)
    with pytest.raises(KeyboardInterrupt):
        protect(client, lambda key: "paid")(key)
    assert eventually(lambda: look(client, key).result).json() == "paid"


def test_close_counts_and_names_what_it_abandons(proxy, key, caplog):
    with semel.Client(proxy.address, record_timeout=0.1) as cut_off:
        finish_in_an_outage(cut_off, proxy, [key], b"paid")
    assert cut_off.unrecorded() == semel.Unrecorded(abandoned=1)
    (line,) = errors(caplog)
    assert key_hash(key) in line and "is abandoned" in line


def test_the_sandbox_records_a_result_once_its_outage_is_over(semel_sandbox, key):
    client, outage = semel.Client(), semel_sandbox.outage()
    with pytest.raises(semel.UnavailableError):
        protect(client, lambda key: outage.__enter__() or "paid")(key)
    outage.__exit__(None, None, None)
    assert protect(client, lambda key: "again", wait=60)(key) == "paid"


def test_a_grant_whose_answer_never_came_is_withdrawn(make_side, proxy, client, key):
    side = make_side(proxy.address)
    side.lookup(key)
    side._session().timeout = 0.5
    proxy.drop_replies()
    with pytest.raises(semel.UnavailableError):
        protect(side, lambda key: "never")(key)
    eventually(lambda: look(client, key).attempt)
    proxy.heal()
    settle(side)
    assert protect(client, lambda key: semel.current().previous_unknown)(key) is False


@pytest.mark.parametrize("caller", ["observer", "own attempt id"])
def test_a_claim_whose_work_may_run_is_not_withdrawn(service, closing, key, caller):
    relay = closing(Relay(service.address))
    with semel.Client(relay.address) as client:
        client.lookup(key)
        client._session().timeout = 0.3
        relay.open.clear()
        if caller == "observer":
            assert protect(client, lambda key: "ran", enforce=False)(key) == "ran"
        else:
            with pytest.raises(semel.UnavailableError):
                client.claim(key, scope="", fingerprint="f", attempt_id=key)
        client._session().transport.drain(60)
        assert client.unrecorded() == semel.Unrecorded()
    assert any(entry.operation.HasField("claim") for entry in relay.operations)
