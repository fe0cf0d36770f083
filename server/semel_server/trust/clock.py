"""Estimates the store's time, and keeps it steady when the store's clock steps. No I/O."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from semel_server.core.limits import SECOND
from semel_server.trust.notes import ClockJump, SharedClock

# How fast two clocks may drift apart.
_DRIFT = 0.0005
# A step is measured only to within a round trip. Less skew than this is what that leaves over.
_LEAST_SKEW = 5 * SECOND


class Reading(NamedTuple):
    """One reading of the store's clock, `shown`, taken between two local monotonic times."""

    sent: float
    shown: int
    received: float


class OwnClocks(NamedTuple):
    """By how many seconds this machine's other clocks are ahead of its monotonic one."""

    time_of_day: float = 0.0
    since_boot: float = 0.0


class Clock(Struct, frozen=True, gc=False):
    """One server's knowledge of the store's time, which is the store's clock plus `skew`.

    The machine's time of day only helps to judge a step, so a server whose own clock is wrong
    still decides right.
    """

    # Bounds, in seconds, on how far the store's time is ahead of the monotonic clock.
    low: float
    high: float
    skew: int = 0
    # Set while the store's clock is ahead, and is not believed.
    jump: ClockJump | None = None
    # The monotonic times of the first reading and of the last one that was believed.
    first_read: float = 0.0
    last_read: float = 0.0
    # As they were before that reading, and so before any step since.
    own: OwnClocks = OwnClocks()
    # The operator's acceptance under which the first reading was taken. -1 before any reading.
    accepted_at: int = -1

    def at(self, monotonic: float) -> int:
        """The latest that the store's time can be. A lease counted from it is never short."""
        return int((monotonic + self.high) * SECOND)

    def step(self, reading: Reading, skew: int, limit: float) -> int:
        """How many microseconds ahead of this clock a reading is. 0 within `limit` seconds."""
        time = (reading.shown + skew) / SECOND
        ahead, back = time - reading.received - self.high, self.low - (time - reading.sent)
        if max(ahead, back) <= limit:
            return 0
        return int((ahead if ahead > back else -back) * SECOND)

    def narrowed(self, reading: Reading) -> "Clock":
        """This clock, after a reading that shows no step."""
        sent, shown, received = reading
        time = (shown + self.skew) / SECOND
        slack = (received - self.last_read) * _DRIFT
        low, high = max(time - received, self.low - slack), min(time - sent, self.high + slack)
        if low > high:  # the store's clock has moved a little
            low, high = time - received, time - sent
        return replace(self, low=low, high=high, last_read=received)

    def shifted(self, microseconds: int) -> "Clock":
        seconds = microseconds / SECOND
        return replace(self, low=self.low + seconds, high=self.high + seconds)


class ClockView(NamedTuple):
    """The clock readings and the notes about time from one observation of the store."""

    reading: Reading
    own_before: OwnClocks
    own_after: OwnClocks
    shared: SharedClock
    # The time that some server last noted in the store, or 0.
    noted: int


def review_clock(clock: Clock, view: ClockView, limit: float) -> tuple[Clock, SharedClock]:
    """Update the clock from a reading. Returns it, and what all servers should now share.

    The reading was believed if the returned clock shows no step in it.
    """
    reading, shared = view.reading, view.shared
    if shared.accepted_at > clock.accepted_at:
        clock = _first_clock(view)
    step = clock.step(reading, shared.skew, limit)
    if shared.jump and not step and _began_during(clock, shared.jump, reading, limit):
        return replace(clock.shifted(-shared.jump.lead), jump=shared.jump), shared
    if step and not clock.step(reading, clock.skew, limit):
        # The store's clock is as it was, and only the skew differs. Either this server began after
        # the step, or the skew is for a step that has been undone, or comes from a backup.
        if not _others_go_by(shared.skew, view, limit):
            return clock, replace(shared, skew=clock.skew)
    elif step and (answer := _answer_step(clock, view, step, limit)):
        return replace(clock, jump=answer.jump), answer
    if shared.jump and (clock.jump or reading.shown < shared.jump.seen_at):
        shared = replace(shared, jump=None)
    return replace(clock, skew=shared.skew, jump=None, own=view.own_before).narrowed(
        reading
    ), shared


def _answer_step(clock: Clock, view: ClockView, step: int, limit: float) -> SharedClock | None:
    """What the servers should share after a step of the store's clock. None to follow the step."""
    reading, shared = view.reading, view.shared
    if step * shared.skew > 0:
        undone = abs(shared.skew) - abs(step) <= _LEAST_SKEW
        return replace(shared, skew=0 if undone else shared.skew - step)
    if step < 0:
        # A step from some other time to this machine's time of day is a correction.
        before = abs(clock.high - clock.skew / SECOND - clock.own.time_of_day)
        after = abs(reading.shown / SECOND - reading.received - view.own_after.time_of_day)
        return None if after <= limit < before else replace(shared, skew=shared.skew - step)
    # Time for which this machine was suspended has really passed.
    lead = step - int((view.own_after.since_boot - clock.own.since_boot) * SECOND)
    if lead <= limit * SECOND:
        return None
    if step / SECOND - (view.own_after.time_of_day - clock.own.time_of_day) > limit:
        return replace(shared, jump=shared.jump or ClockJump(reading.shown, step))
    # The time of day moved too. Either both clocks jumped, as they do on one machine, or this
    # machine was paused. Unless another server saw the time pass, it does not count.
    if view.noted > reading.shown + shared.skew - lead // 2:
        return None
    return replace(shared, skew=shared.skew - lead)


def _first_clock(view: ClockView) -> Clock:
    sent, shown, received = view.reading
    skew = view.shared.skew if _skew_fits(view) else 0
    time = (shown + skew) / SECOND
    return Clock(
        low=time - received,
        high=time - sent,
        skew=skew,
        first_read=received,
        last_read=received,
        own=view.own_before,
        accepted_at=view.shared.accepted_at,
    )


def _skew_fits(view: ClockView) -> bool:
    """Whether the shared skew brings the store's clock nearer to the time that was last noted."""
    gap = view.noted - view.reading.shown
    return not view.noted or abs(gap - view.shared.skew) <= abs(gap)


def _others_go_by(skew: int, view: ClockView, limit: float) -> bool:
    """Whether another server uses this skew: it has just noted the time that the skew gives."""
    return abs(view.reading.shown + skew - view.noted) <= limit * SECOND


def _began_during(clock: Clock, jump: ClockJump, reading: Reading, limit: float) -> bool:
    """Whether this server has known only the clock that jumped, and must take another's word."""
    began = clock.at(clock.first_read) - clock.skew
    return began > jump.seen_at - limit * SECOND and reading.shown >= jump.seen_at
