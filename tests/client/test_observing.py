"""`enforce=False` always runs the work, and `adopt=` asks the old system first."""

import threading

import pytest

import semel
from semel import Result, State
from semel._attempt import observing
from tests.client.test_options import Declined, block, consumer, decline, decorator, helpers
from tests.support.waiting import eventually


def counted(operation, **expected):
    eventually(lambda: semel.observed().get(operation) == expected)


@helpers
def test_the_work_always_runs_and_its_first_result_is_kept(side, key, helper):
    runs = []
    options = {"operation": key, "on_unknown": "hold"}
    helper(side, key, lambda: runs.append(1), enforce=False, **options)
    eventually(lambda: side.lookup(key, operation=key).state is State.COMPLETED)
    helper(side, key, lambda: runs.append(2), enforce=False, **options)
    counted(key, first=1, replay=1)
    helper(side, key, lambda: runs.append(3), **options)
    assert runs == [1, 2]


@helpers
def test_an_unknown_outcome_is_counted_and_holds_nothing(client, key, helper):
    options = {"operation": key, "on_unknown": "hold", "enforce": False}
    with pytest.raises(Declined):
        helper(client, key, decline, **options)
    eventually(lambda: client.lookup(key, operation=key).state is State.UNKNOWN)
    assert not client.lookup(key, operation=key).held
    helper(client, key, lambda: None, **options)
    counted(key, first=1, held=1)


def test_what_enforcing_would_refuse_runs_and_is_counted(client, key):
    @client.idempotent(key, key=lambda key: key, scope="", on_unknown="hold", enforce=False, wait=0)
    def pay(key, amount):
        work = semel.current()
        work.save_checkpoint(1)
        assert (work.protected, work.lease_lost, work.load_checkpoint()) == (False, False, 1)
        return amount, work.downstream_key("charge")

    assert pay(key, 1)[0] == 1
    counted(key, first=1)
    assert pay(key, 2)[0] == 2
    assert pay(None, 1)[1] != pay(None, 1)[1]
    assert pay("k" * 300, 3)[0] == 3
    assert pay(key, threading)[0] is threading
    with client.once(
        key, "busy", scope="", payload={"key": "busy", "amount": 1}, on_unknown="hold"
    ) as attempt:
        assert attempt.replay is None
        assert pay("busy", 1)[0] == 1
        counted(key, first=1, mismatch=1, invalid=4, in_progress=1)


def test_lazy_work_is_passed_on_and_not_recorded_as_done(client, key):
    value = decorator(client, key, lambda: iter([1]), key, on_unknown="hold", enforce=False)
    assert list(value) == [1]
    eventually(lambda: client.lookup(key, operation=key).state is State.UNKNOWN)


def test_every_message_is_handled(client, key):
    seen, messages = [], [key, key, None]
    options = {"scope": "", "key": lambda message: message, "on_unknown": "hold", "enforce": False}
    deliveries = client.consume(key, messages, seen.append, **options)
    assert (seen, [delivery.status for delivery in deliveries]) == (messages, ["done"] * 3)


@helpers
@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_with_semel_down_a_call_neither_fails_nor_waits_for_it(
    make_side, make_proxy, service, key, helper, fault, monkeypatch
):
    waits = []

    async def wait_at_most(driver, transport, call, seconds, wait=observing.wait_at_most):
        waits.append(seconds)
        await wait(driver, transport, call, seconds)

    monkeypatch.setattr(observing, "wait_at_most", wait_at_most)
    proxy = make_proxy(service.address)
    side = make_side(proxy.address, timeout=100)
    getattr(proxy, fault)()
    helper(side, key, lambda: None, operation=key, on_unknown="hold", enforce=False)
    assert key not in semel.observed()  # The call is over, and its Claim is still unanswered.
    assert sum(waits) < 0.1
    proxy.heal()
    eventually(lambda: side.lookup(key, operation=key).state is State.COMPLETED)


def adopting(helper, find):
    """`adopt=` as this helper calls it, and in the form that it stores."""
    if helper is not block:
        return lambda key: find()
    return lambda: Result.from_json(found) if (found := find()) == "old" else found


@helpers
def test_what_the_old_system_finished_never_runs_and_is_asked_for_once(side, key, helper):
    answers = ["old"]
    for _ in range(2):
        helper(side, key, pytest.fail, on_unknown="hold", adopt=adopting(helper, answers.pop))
    result = side.lookup(key, operation="pay").result
    assert result.body == (b"" if helper is consumer else b'"old"')


@helpers
def test_it_is_asked_before_every_attempt(client, key, helper):
    answers = ["old", semel.NOTHING_HAPPENED]
    options = {"on_unknown": "retry", "adopt": adopting(helper, answers.pop)}
    with pytest.raises(Declined):
        helper(client, key, decline, **options)
    helper(client, key, pytest.fail, **options)
    assert answers == []


@helpers
@pytest.mark.parametrize(("find", "error"), [(decline, Declined), (lambda: None, TypeError)])
def test_if_it_gives_no_answer_nothing_runs_and_the_key_is_free(client, key, helper, find, error):
    options = {"on_unknown": "hold", "final_on": Exception, "adopt": adopting(helper, find)}
    with pytest.raises(error):
        helper(client, key, pytest.fail, **options)
    claim = client.claim(key, scope="", operation="pay", fingerprint="another", on_unknown="hold")
    assert (claim.outcome, claim.previous_unknown) == (semel.Outcome.ACQUIRED, False)


@pytest.mark.parametrize("missing", [None, False, 0])
def test_a_lookup_that_misses_cannot_skip_work_that_has_no_result(client, key, missing):
    @client.idempotent("pay", key=str, scope="", on_unknown="hold", adopt=lambda: missing)
    def pay(key) -> None:
        pytest.fail("it ran")

    with pytest.raises(TypeError, match="NOTHING_HAPPENED"):
        pay(key)
    with pytest.raises(TypeError, match="NOTHING_HAPPENED"):
        consumer(client, key, pytest.fail, "ship", on_unknown="hold", adopt=lambda _: missing)


def test_its_error_does_not_clear_an_earlier_doubt(client, key):
    with pytest.raises(Declined):
        decorator(client, key, decline, on_unknown="retry")
    with pytest.raises(Declined):
        decorator(client, key, pytest.fail, on_unknown="retry", adopt=decline)
    with pytest.raises(semel.OutcomeUnknownError):
        decorator(client, key, pytest.fail, on_unknown="hold")
