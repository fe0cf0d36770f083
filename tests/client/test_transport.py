"""The transport's threads and queues, in corners that a real server does not reach on demand."""

import gc
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

import semel
from semel._api import operations
from semel._attempt.current import renewal
from semel._attempt.lifecycle import Lifecycle
from semel._transport import fork
from semel._transport.coalescer import Coalescer
from semel._transport.endpoint import error_from_status
from semel._transport.renewer import Lease
from semel._transport.sender import Transport
from semel._transport.session import Session
from semel.v1 import idempotency_pb2 as pb
from tests.support.waiting import eventually


class Service:
    """Stands in for the exchange. Every key is running, and a wait lasts until the test ends it."""

    closed = False

    def __init__(self):
        self.renewals = 0
        self.parked = []

    def send(self, calls, timeout):
        self.renewals += sum(call.method == "renew" for call in calls)
        running = pb.LookupResponse(state=pb.STATE_STARTED)
        return [pb.RenewResponse() if call.method == "renew" else running for call in calls]

    def park(self, call, timeout, then):
        self.parked.append(then)

    def close(self):
        self.closed = True


@pytest.fixture
def fake():
    return Service()


@pytest.fixture
def new_session(fake):
    return lambda: Session(Transport(lambda: fake), "default", 60, 60)


def lease_of(session):
    return Lease(session, 0.1, 0, lambda: renewal(session, "", "key", "token", 0.1))


def keeps_renewing(fake):
    goal = fake.renewals + 3
    eventually(lambda: fake.renewals >= goal)


def test_leases_are_renewed_while_a_fork_waits_for_a_waiting_call(fake, new_session, threads):
    session = new_session()
    lease = lease_of(session)
    session.renewer.keep(lease)
    session.transport.start([operations.lookup(session, "key", wait=60)])
    eventually(lambda: fake.parked)
    forking = threads.submit(lambda: (fork._before_fork(), fork._in_parent()))
    try:
        keeps_renewing(fake)
        assert not forking.done()
    finally:
        session.renewer.drop(lease)
        fake.parked[0](pb.LookupResponse(state=pb.STATE_COMPLETED))
    forking.result()


def test_a_client_outlives_a_shortage_of_threads(fake, new_session, monkeypatch):
    start, refused = threading.Thread.start, []

    def start_all_but_senders(thread):
        if thread.name != "semel-sender":
            return start(thread)
        refused.append(thread)
        raise RuntimeError("can't start new thread")

    session = new_session()
    lease = lease_of(session)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_all_but_senders)
        session.renewer.keep(lease)
        eventually(lambda: len(refused) > 1)
        waiting = operations.lookup(session, "key", wait=60)
        session.transport.run(waiting)
        with pytest.raises(semel.UnavailableError, match="thread"):
            waiting.result()
    keeps_renewing(fake)
    session.renewer.drop(lease)


def queued(count):
    lanes = Coalescer()
    session = SimpleNamespace(namespace="default", timeout=10)
    lanes.queue.extend(operations.lookup(session, number) for number in range(count))
    return lanes


def test_calls_that_ran_out_of_time_leave_the_queue_together():
    lanes = queued(100)
    now = lanes.queue[-1].deadline + 1
    lanes.queue[50].deadline = now + 10
    assert len(lanes.take(now).calls) == 99


def test_calls_whose_replies_did_not_fit_are_sent_again_a_few_at_a_time():
    lanes = queued(100)
    now = lanes.queue[0].deadline - 9
    for call in lanes.queue:
        assert call.refused(error_from_status(8, "REPLY_TOO_LARGE", ""), now) == now
    assert len(lanes.take(now).calls) == 4


def test_a_signal_that_leaves_grpc_locked_does_not_hang_later_calls(service, key, monkeypatch):
    def interrupted(condition):
        if sys._getframe(1).f_code.co_name != "_blocking":
            return enter(condition)
        monkeypatch.undo()
        enter(condition)
        held.append(condition)
        raise KeyboardInterrupt

    enter, held = threading.Condition.__enter__, []
    client = semel.Client(service.address)
    monkeypatch.setattr(threading.Condition, "__enter__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        client.claim(key, fingerprint="f")
    try:
        with semel.Client(service.address) as other:
            eventually(lambda: other.lookup(key).state is semel.State.STARTED)
    finally:
        held[0].release()
        client.close()


def test_an_attempt_that_a_signal_left_without_an_end_lapses(client, key, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    def lapsed():
        gc.collect()
        return client.lookup(key, operation="charge").state is semel.State.UNKNOWN

    monkeypatch.setattr(Lifecycle, "_complete_call", interrupted)
    charge = client.idempotent("charge", key=str, on_unknown="hold", lease=1)(lambda key: 1)
    with suppress(KeyboardInterrupt):
        charge(key)
    eventually(lapsed)
