"""What a server makes of its own clocks when they move with the store's, or it misses a step."""

from types import SimpleNamespace

import pytest

from semel_server.core.limits import SECOND
from semel_server.core.timings import Timings
from semel_server.engine import clock as clock_module
from semel_server.engine.clock import Reading, StoreClock
from semel_server.engine.findings import SharedClock

pytestmark = pytest.mark.fast


START = 1_000_000_000


@pytest.mark.parametrize(
    ("suspended", "moved", "last_mark", "passed"),
    [
        pytest.param(7200, 7200, 0, 7200, id="suspended"),
        pytest.param(0, 7200, 0, 0, id="both clocks leapt"),
        pytest.param(3600, 7200, 0, 3600, id="suspended, and both leapt"),
        pytest.param(0, 7200, 7199, 7200, id="paused while another server ran"),
    ],
)
def test_only_time_that_is_known_to_have_passed_counts(
    suspended, moved, last_mark, passed, monkeypatch
):
    wall, since_boot = START, 100.0
    machine = SimpleNamespace(
        monotonic=lambda: 100.0, time=lambda: wall, clock_gettime=lambda _: since_boot
    )
    monkeypatch.setattr(clock_module, "time", machine)
    clock, before = StoreClock(Timings()), Reading(100.0, START * SECOND, 100.0)
    shared = clock.review(before, SharedClock(), 0)

    wall, since_boot = wall + moved, since_boot + suspended
    # A reply that was on its way during the step.
    assert clock.review(before, shared, 0) == shared
    after, marked = Reading(100.0, wall * SECOND, 100.0), (START + last_mark) * SECOND
    shared = clock.review(after, shared, marked)
    assert clock.review(after, shared, marked) == shared
    assert clock.sample(after)
    assert (clock.now() / SECOND - START, shared.leap) == (pytest.approx(passed, abs=1), None)


@pytest.mark.parametrize("running", [True, False], ids=["running", "starting"])
@pytest.mark.parametrize("skew", [3600, -9 * 86_400])
@pytest.mark.parametrize("undone", [True, False], ids=["undone", "in force"])
def test_the_skew_for_a_step_that_a_server_missed_never_makes_its_time_jump(
    running, skew, undone, monkeypatch
):
    shown = START if undone else START - skew
    machine = SimpleNamespace(
        monotonic=lambda: 100.0, time=lambda: START, clock_gettime=lambda _: 100.0
    )
    monkeypatch.setattr(clock_module, "time", machine)
    clock, reading = StoreClock(Timings()), Reading(100.0, shown * SECOND, 100.0)
    if running:
        clock.review(reading, SharedClock(), 0)

    shared = SharedClock(skew=skew * SECOND)
    assert clock.needs_last_mark(reading, shared)
    for _ in range(2):
        shared = clock.review(reading, shared, (START - 1) * SECOND)
        assert clock.now() / SECOND == pytest.approx(START, abs=1)
    assert shared == SharedClock(skew=0 if undone else skew * SECOND)
    assert clock.sample(reading)
