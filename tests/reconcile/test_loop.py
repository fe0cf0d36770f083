"""The reconciling loop, on both clients."""

import asyncio
import logging
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import semel
from semel import NOTHING_HAPPENED, Findings, Result, State
from tests.reconcile.helpers import hold, settle, state
from tests.support.waiting import eventually


def test_it_stores_what_happened_frees_what_did_not_and_leaves_the_rest(side, operation, api):
    charged, runs = {}, []

    @side.idempotent(
        operation,
        key=lambda order: order,
        scope="alice",
        on_unknown="hold",
        labels=lambda order: {"order": order},
    )
    def charge(order: str) -> dict:
        runs.append(order)
        if runs.count(order) > 1:
            return {"id": "second run"}
        side.save_checkpoint({"step": 2})
        if order == "paid":
            charged[semel.current().downstream_key("charge")] = {"id": "ch_1"}
        raise TimeoutError

    for order in ("paid", "lost", "slow"):
        with pytest.raises(TimeoutError):
            charge(order)

    def find(doubt):
        assert (doubt.account, doubt.attempt, doubt.load_checkpoint()) == ("alice", 1, {"step": 2})
        if doubt.labels["order"] == "slow":
            raise ConnectionError
        return charged.get(doubt.downstream_key("charge"), NOTHING_HAPPENED)

    assert settle(side, operation, find, older_than=300) == Findings()
    assert settle(side, operation, find, name="nightly") == Findings(1, 1, not_known=1)
    assert (charge("paid"), charge("lost")) == ({"id": "ch_1"}, {"id": "second run"})
    with pytest.raises(semel.OutcomeUnknownError):
        charge("slow")
    scope = semel.wire_scope(operation, "alice")
    assert [*charged] == [semel.downstream_key("default", scope, "paid", "charge")]
    assert "nightly" in api.history(scope=scope, key="paid").events[-1].who


def test_each_finding_has_one_log_line_with_no_key_or_label(client, operation, caplog):
    hold(client, operation, ["key-one", "key-two"], labels={"email": "ada@example.com"})

    def find(doubt):
        if doubt.key == "key-one":
            raise LookupError(doubt.labels["email"], doubt)
        return NOTHING_HAPPENED

    with caplog.at_level(logging.INFO, "semel.reconciler"):
        settle(client, operation, find)
    lines = sorted(record.getMessage().split(": ")[1] for record in caplog.records)
    assert lines[0].startswith(f"not_known (find raised LookupError at {__file__}")
    assert lines[1:] == ["nothing_happened"]
    assert "ada@" not in caplog.text
    assert "key-one" not in caplog.text


@pytest.mark.parametrize("is_async", [False, True])
def test_no_more_than_its_concurrency_are_asked_at_once(client, operation, is_async):
    hold(client, operation, map(str, range(12)))
    inside, most, lock = [], [], threading.Lock()
    together = threading.Barrier(3, timeout=30)

    def find(doubt):
        with lock:
            inside.append(doubt.key)
            most.append(len(inside))
        together.wait()
        inside.remove(doubt.key)
        return True

    async def afind(doubt):
        return await asyncio.to_thread(find, doubt)

    assert settle(client, operation, afind if is_async else find, concurrency=3) == Findings(12)
    assert max(most) == 3


def test_a_find_that_hangs_times_out_and_keeps_its_place(client, operation):
    hold(client, operation, "abcd")
    asked, answer = [], threading.Event()

    def find(doubt):
        asked.append(doubt.key)
        answer.wait(60)
        return NOTHING_HAPPENED

    assert settle(client, operation, find, concurrency=2, timeout=0.1) == Findings(not_known=4)
    answer.set()
    assert len(asked) <= 2
    assert all(state(client, operation, key).held for key in "abcd")


def test_it_backs_off_on_a_key_and_stops_when_told(client, operation):
    hold(client, operation, ["stuck"])
    asked = []

    def find(doubt):
        asked.append(time.monotonic())
        if len(asked) < 5:
            raise ConnectionError
        return Result.from_json("found")

    reconciler = client.reconciler(operation, find, older_than=0, interval=0.05)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(reconciler.run)
        try:
            eventually(lambda: reconciler.findings.happened and not reconciler.unsettled)
        finally:
            reconciler.stop()
        running.result()
    assert reconciler.findings == Findings(happened=1, not_known=4)
    assert asked[4] - asked[3] >= 0.4


def test_it_outlasts_an_outage(client, operation, grpc_addr, make_proxy, caplog):
    hold(client, operation, ["k"])
    proxy = make_proxy(grpc_addr)
    proxy.cut()
    with semel.Client(proxy.address) as cut_off, ThreadPoolExecutor() as pool:
        reconciler = cut_off.reconciler(operation, lambda _: True, older_than=0, interval=0.05)
        with pytest.raises(semel.UnavailableError):
            reconciler.run_once()
        pool.submit(reconciler.run)
        try:
            eventually(lambda: caplog.text.count("will try again") > 1)
            proxy.heal()
            eventually(lambda: state(client, operation, "k").state is State.COMPLETED)
        finally:
            reconciler.stop()


def test_three_reconcilers_share_the_keys(client, operation):
    """Each alone would ask about every key."""
    hold(client, operation, map(str, range(60)))
    asked = Counter()

    def find(doubt):
        asked[doubt.key] += 1
        return doubt.key

    with ThreadPoolExecutor() as pool:
        rounds = list(pool.map(lambda _: settle(client, operation, find, concurrency=2), "abc"))
    assert sum(found.happened for found in rounds) == len(asked) == 60
    assert asked.total() < 120


@pytest.mark.parametrize(
    "options", [{"older_than": "5m"}, {"concurrency": 0}, {"timeout": 0}, {"name": "a\nb"}]
)
def test_a_wrong_option_is_refused_at_once(client, options):
    with pytest.raises(semel.InvalidArgumentError, match=next(iter(options))):
        client.reconciler("charge", print, **options)
