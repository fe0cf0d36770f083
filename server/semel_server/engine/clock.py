"""The store's time, known between calls to the store, and kept steady when its clock steps."""

import time
from typing import NamedTuple

from msgspec.structs import replace

from semel_server.core.limits import SECOND
from semel_server.core.timings import Timings
from semel_server.engine.findings import Leap, SharedClock

# How fast two clocks may drift apart.
_DRIFT = 0.0005
# A step is measured only to within a round trip. Less skew than this is what that leaves over.
_LEAST_SKEW = 5 * SECOND
# It cannot be set, and unlike `time.monotonic` it runs while the machine is suspended.
_SINCE_BOOT = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class Reading(NamedTuple):
    """The store's clock showed `shown` between two times of this machine's monotonic clock."""

    sent: float
    shown: int
    received: float


class _OwnClocks(NamedTuple):
    """By how many seconds this machine's other clocks are ahead of its monotonic one."""

    wall: float
    since_boot: float

    @classmethod
    def read(cls) -> "_OwnClocks":
        now = time.monotonic()
        return cls(time.time() - now, time.clock_gettime(_SINCE_BOOT) - now)


class StoreClock:
    """Bounds the offset between the store's clock and this machine's monotonic one.

    `StoreLink` gives it a reading with each reply. The machine's time of day only helps to judge a
    step, so a server whose clock is wrong still decides right.
    """

    def __init__(self, timings: Timings) -> None:
        # What is added to the store's clock to give the time that records hold.
        self.skew = 0
        # Set while the store's clock is ahead, and is not believed.
        self.leap: Leap | None = None
        self._timings = timings
        # Until the first reading there is only the time of day to go by.
        self._low = self._high = _OwnClocks.read().wall
        # As they were before the last reading that was believed, and so before any step since.
        self._own = self._own_next = _OwnClocks.read()
        self._sampled = 0.0
        self._first_shown = 0
        self._accepted_at = -1
        self._upholds_leap = False

    @property
    def stepped(self) -> int:
        """By how many microseconds the store's clock is out."""
        return self.leap.lead if self.leap else -self.skew

    def now(self) -> int:
        """The latest that the store's time can be. A lease counted from it is never short."""
        return int((time.monotonic() + self._high) * 1e6) + self.skew

    def sample(self, reading: Reading) -> bool:
        """Learn from a reading. If it shows a step, learn nothing and return False."""
        if self._step(reading):
            return False
        self._learn(reading)
        return True

    def needs_last_mark(self, reading: Reading, shared: SharedClock) -> bool:
        return self._step(reading) > 0 or shared.skew != self.skew

    def review(self, reading: Reading, shared: SharedClock, last_mark: int) -> SharedClock:
        """Follow what the servers share. Returns what they should share after this reading.

        `last_mark` is the time of the store's latest mark. It matters only if `needs_last_mark`.
        """
        if shared.accepted_at > self._accepted_at:
            self._first_shown, self._accepted_at, self.skew = reading.shown, shared.accepted_at, 0
            self._learn(reading)
        if shared.skew != self.skew:
            if self._step(reading) or self._is_outdated(shared.skew, reading, last_mark):
                self._shift(self.skew - shared.skew)
            self.skew = shared.skew
        if shared.leap is None:
            self._upholds_leap = False
        elif not self._upholds_leap and self._began_during(shared.leap, reading):
            self._upholds_leap = True
            self._shift(-shared.leap.lead)

        step = self._step(reading)
        if step * self.skew > 0:
            returned = abs(self.skew) - abs(step) <= _LEAST_SKEW
            return replace(shared, skew=0 if returned else self.skew - step)
        # Time for which this machine was suspended has really passed.
        own, limit = _OwnClocks.read(), self._timings.clock_step
        lead = step - int((own.since_boot - self._own.since_boot) * SECOND)
        if lead > limit * SECOND:
            if step / SECOND - (own.wall - self._own.wall) > limit:
                self.leap, self._upholds_leap = shared.leap or Leap(reading.shown, step), True
                return replace(shared, leap=self.leap)
            # The time of day moved too. Either both clocks leapt, as they do on one machine, or
            # this machine was paused. Unless another server saw the time pass, it does not count.
            if last_mark < reading.shown + self.skew - lead // 2:
                return replace(shared, skew=self.skew - lead)
        if step < 0 and not self._was_corrected(reading):
            return replace(shared, skew=self.skew - step)
        self.leap = None
        self._learn(reading)
        self._own, self._own_next = self._own_next, own
        if shared.leap and (self._upholds_leap or reading.shown < shared.leap.seen_at):
            return replace(shared, leap=None)
        return shared

    def _step(self, reading: Reading) -> int:
        """By how many microseconds the clock has stepped, at least. 0 for a small step."""
        ahead = reading.shown / 1e6 - reading.received - self._high
        back = self._low - (reading.shown / 1e6 - reading.sent)
        if max(ahead, back) <= self._timings.clock_step:
            return 0
        return int((ahead if ahead > back else -back) * SECOND)

    def _is_outdated(self, skew: int, reading: Reading, last_mark: int) -> bool:
        """Whether a skew for a step that this server has not seen would make the time jump.

        The server may have started after the step, and then needs the skew. Or the step has been
        undone, or a restored backup holds the skew of one long past. The marks tell which.
        """
        fits = last_mark - reading.shown
        return last_mark > 0 and abs(self.skew - fits) < abs(skew - fits)

    def _began_during(self, leap: Leap, reading: Reading) -> bool:
        """Whether this server has known only the clock that leapt, and must take another's word."""
        began_late = self._first_shown > leap.seen_at - self._timings.clock_step * SECOND
        return began_late and reading.shown >= leap.seen_at

    def _was_corrected(self, reading: Reading) -> bool:
        """Whether a step took the store's clock much nearer to this machine's time of day."""
        before = abs(self._high - self._own.wall)
        after = abs(reading.shown / 1e6 - reading.received - _OwnClocks.read().wall)
        return before - after > self._timings.clock_step

    def _shift(self, microseconds: int) -> None:
        self._low += microseconds / SECOND
        self._high += microseconds / SECOND

    def _learn(self, reading: Reading) -> None:
        sent, shown, received = reading
        low, high = shown / 1e6 - received, shown / 1e6 - sent
        slack = (received - self._sampled) * _DRIFT
        narrow_low, narrow_high = max(low, self._low - slack), min(high, self._high + slack)
        # Bounds that exclude each other mean that the store's clock has moved.
        agree = self._sampled and narrow_low <= narrow_high
        self._low, self._high = (narrow_low, narrow_high) if agree else (low, high)
        self._sampled = received
