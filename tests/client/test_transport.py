"""The transport's threads, when signals, forks and shortages get in their way."""

import gc
import os
import sys
import threading
from contextlib import suppress

import pytest

import semel
from semel._attempt.lifecycle import Lifecycle
from semel._transport import fork
from tests.support.waiting import eventually

TRANSPORT = os.path.dirname(fork.__file__)


def test_a_fork_does_not_wait_for_a_waiting_call(client, key, threads):
    token = client.claim(key, scope="", fingerprint="f", lease=600).token
    waiter = threads.submit(client.claim, key, scope="", fingerprint="f", wait=60)
    streams = client._session().transport._scheduler.streams
    eventually(lambda: any(stream.waiting for stream in list(streams)))

    fork._before_fork()
    left = len(streams)
    fork._in_parent()

    assert (left, waiter.done()) == (0, False)
    client.complete(key, token)
    assert waiter.result().outcome is semel.Outcome.REPLAY


@pytest.mark.parametrize("refused", ["semel-timer", "semel-stream"])
def test_a_client_outlives_a_shortage_of_threads(client, key, monkeypatch, refused):
    start = threading.Thread.start

    def start_others(thread):
        if thread.name == refused:
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_others)
        with pytest.raises(semel.UnavailableError, match="thread"):
            client.lookup(key, timeout=0.2)
    assert client.lookup(key).state is semel.State.ABSENT


def test_a_signal_that_leaves_grpc_locked_does_not_hang_later_calls(client, key, monkeypatch):
    def interrupted(condition):
        enter(condition)
        if threading.get_ident() == main and sys._getframe(1).f_code.co_name == "_begin":
            monkeypatch.undo()
            held.append(condition)
            raise KeyboardInterrupt

    enter, held, main = threading.Condition.__enter__, [], threading.get_ident()
    monkeypatch.setattr(threading.Condition, "__enter__", interrupted)
    try:
        with pytest.raises(KeyboardInterrupt):
            for _ in range(1000):
                client.lookup(key)
        assert client.claim(key, scope="", fingerprint="f").outcome is semel.Outcome.ACQUIRED
    finally:
        held[0].release()


def test_a_signal_at_any_call_in_the_transport_harms_no_other_call(client, key, threads):
    def interrupt(frame, event, _):
        nonlocal countdown
        if event == "call" and frame.f_code.co_filename.startswith(TRANSPORT):
            countdown -= 1
            if countdown < 0:
                raise KeyboardInterrupt

    token = client.claim(key, scope="", fingerprint="f", lease=600).token
    waiter = threads.submit(client.claim, key, scope="", fingerprint="f", wait=60)
    for point in range(1000):
        countdown = point
        sys.setprofile(interrupt)
        with suppress(KeyboardInterrupt):
            client.lookup(key)
        sys.setprofile(None)
        assert client.lookup(key).state is semel.State.STARTED
        if countdown >= 0:
            break
    client.complete(key, token)
    assert point > 10
    assert waiter.result().outcome is semel.Outcome.REPLAY


def test_an_attempt_that_a_signal_left_without_an_end_lapses(client, key, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    def lapsed():
        gc.collect()
        return client.lookup(key, operation="charge").state is semel.State.UNKNOWN

    monkeypatch.setattr(Lifecycle, "succeed", interrupted)
    charge = client.idempotent("charge", key=str, scope="", on_unknown="hold", lease=1)(
        lambda key: 1
    )
    with suppress(KeyboardInterrupt):
        charge(key)
    eventually(lapsed)
