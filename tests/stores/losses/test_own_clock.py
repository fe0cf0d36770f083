"""What a server makes of its own machine's clocks, when they are the store's too."""

from types import SimpleNamespace

import pytest

from semel_server.core.limits import SECOND
from semel_server.core.timings import Timings
from semel_server.engine import clock as clock_module
from semel_server.engine.clock import Reading, StoreClock
from semel_server.engine.findings import SharedClock

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(("suspended", "leapt"), [(7200, 0), (0, 7200), (3600, 7200), (3600, 30)])
def test_a_suspension_is_time_that_has_passed_and_a_leap_is_not(suspended, leapt, monkeypatch):
    wall, since_boot = 1e9, 100.0
    machine = SimpleNamespace(
        monotonic=lambda: 100.0, time=lambda: wall, clock_gettime=lambda _: since_boot
    )
    monkeypatch.setattr(clock_module, "time", machine)
    clock = StoreClock(Timings(), is_ours=True)
    shared = clock.review(Reading(100.0, int(wall * SECOND), 100.0), SharedClock())
    before = clock.now()

    wall, since_boot = wall + suspended + leapt, since_boot + suspended
    reading = Reading(100.0, int(wall * SECOND), 100.0)
    shared = clock.review(reading, shared)
    assert clock.review(reading, shared) == shared
    assert clock.sample(reading)
    assert (clock.now() - before) / SECOND == pytest.approx(suspended, abs=31)
    assert shared.leap is None
