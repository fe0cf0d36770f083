from concurrent.futures import ThreadPoolExecutor

import pytest

from semel._transport.wake_line import Sleeper, WakeLine


@pytest.fixture
def sleepers():
    with ThreadPoolExecutor(1) as thread:
        return [thread.submit(Sleeper).result() for _ in range(3)]


def woken(sleepers):
    return [not sleeper.signal.locked() for sleeper in sleepers]


def test_each_sleeper_wakes_the_next(sleepers):
    line = WakeLine()
    for sleeper in sleepers:
        line.wake(sleeper)
    assert woken(sleepers) == [True, False, False]
    line.leave(sleepers[0])
    assert woken(sleepers) == [True, True, False]


@pytest.mark.parametrize("answered_first", [True, False])
def test_a_sleeper_that_an_exception_took_away_holds_nobody_up(sleepers, answered_first):
    line, (first, gone, last) = WakeLine(), sleepers
    line.wake(first)
    for step in (line.wake, line.leave) if answered_first else (line.leave, line.wake):
        step(gone)
    line.wake(last)
    line.leave(first)
    assert woken(sleepers) == [True, False, True]


def test_the_main_thread_neither_waits_in_line_nor_holds_it_up(sleepers):
    line, main = WakeLine(), Sleeper()
    for sleeper in (main, *sleepers):
        line.wake(sleeper)
    assert woken([main, *sleepers]) == [True, True, False, False]
