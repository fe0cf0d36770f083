"""What a server makes of its own clocks when they move with the store's, or it misses a step."""

import pytest

from semel_server.core.limits import SECOND
from semel_server.trust.clock import Clock, ClockView, OwnClocks, Reading, review_clock
from semel_server.trust.notes import SharedClock

pytestmark = pytest.mark.fast


START = 1_000_000_000
UNMOVED = OwnClocks(START, 0)
NOTHING_SHARED = SharedClock()


def review(clock, shown, shared=NOTHING_SHARED, noted=0, own=UNMOVED):
    """Looks twice, since a change to what is shared takes effect at the next look."""
    reading = Reading(0.0, shown * SECOND, 0.0)
    for _ in range(2):
        view = ClockView(reading, own, own, shared, noted * SECOND)
        clock, shared = review_clock(clock or Clock(0, 0), view, 60)
    return clock, shared


@pytest.mark.parametrize(
    ("suspended", "moved", "noted", "passed"),
    [
        pytest.param(7200, 7200, 0, 7200, id="suspended"),
        pytest.param(0, 7200, 0, 0, id="both clocks leapt"),
        pytest.param(3600, 7200, 0, 3600, id="suspended, and both leapt"),
        pytest.param(0, 7200, 7199, 7200, id="paused while another server ran"),
    ],
)
def test_only_time_that_is_known_to_have_passed_counts(suspended, moved, noted, passed):
    clock, shared = review(None, START)
    own = OwnClocks(START + moved, suspended)
    # A reply that was on its way during the step.
    late = ClockView(Reading(0.0, START * SECOND, 0.0), UNMOVED, own, shared, 0)
    clock, shared = review_clock(clock, late, 60)

    clock, shared = review(clock, START + moved, shared, START + noted, own)
    assert (clock.at(0) / SECOND - START, shared.jump) == (pytest.approx(passed, abs=1), None)
    assert not clock.step(Reading(0.0, (START + moved) * SECOND, 0.0), clock.skew, 60)


@pytest.mark.parametrize("running", [True, False], ids=["running", "starting"])
@pytest.mark.parametrize("skew", [3600, -9 * 86_400])
@pytest.mark.parametrize("undone", [True, False], ids=["undone", "in force"])
def test_the_skew_for_a_step_that_a_server_missed_never_makes_its_time_jump(running, skew, undone):
    shown = START if undone else START - skew
    clock = review(None, shown)[0] if running else None
    clock, shared = review(clock, shown, SharedClock(skew=skew * SECOND), START - 1)
    assert clock.at(0) / SECOND == pytest.approx(START, abs=1)
    assert shared == SharedClock(skew=0 if undone else skew * SECOND)


@pytest.mark.parametrize("second_lead", [3600, 9 * 86_400, 30 * 86_400])
def test_a_server_that_started_during_a_jump_outlasts_the_next(second_lead):
    veteran, _ = review(None, START)
    _, shared = review(veteran, START + 9 * 86_400)
    clock = None
    for lead in (9 * 86_400, 0, second_lead, 0):
        clock, shared = review(clock, START + lead, shared)
        assert (bool(clock.jump), bool(shared.jump)) == (bool(lead), bool(lead))
        assert clock.at(0) / SECOND == pytest.approx(START, abs=1)
