"""Says whose new work to shed when calls queue inside gRPC, before admission can count them."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from semel_server.core.timings import Timings

# Shedding starts once the queue holds this much work and is `backlog_delay` long. So a burst
# that is small or soon over is served whole.
LONGEST_QUEUE = 10_000
# In one round. Refusing a small call costs nearly as much as serving it, so more refusals would
# leave no time for useful work. The core drops what is left over.
MOST_REFUSED_CALLS = 2500


class Backlog:
    """A round is the time that one marker spends in the queue. What leaves meanwhile was before it.

    Of a queue that is too long, LONGEST_QUEUE is served. The next round spreads its refusals out,
    so that they are made while the store works on what was admitted.
    """

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self.calls = 0
        self._started: float | None = None
        self._offered = self._admitted = self._refused_calls = 0
        self._shares: Counter[str] = Counter()
        # If the last round was too long: the share of work that would have fitted, and whose.
        self._pace = 1.0
        self._paced: Collection[str] = ()

    def to_shed(self) -> Collection[str]:
        """The namespaces whose new work the next call may not start."""
        if self._refused_calls >= MOST_REFUSED_CALLS:
            return ()
        if self._admitted >= LONGEST_QUEUE and self._late():
            return self._busiest()
        return self._paced if self._admitted > self._pace * self._offered else ()

    def dequeued(self, offered: int, admitted: Mapping[str, int]) -> None:
        self.calls += 1
        if self._started is not None:
            self._offered += offered
            self._refused_calls += not admitted
            for namespace, units in admitted.items():
                self._admitted += units
                self._shares[namespace] += units

    @contextmanager
    def round(self) -> Iterator[None]:
        self._started = time.monotonic()
        try:
            yield
        finally:
            if self._offered > LONGEST_QUEUE and self._late():
                self._pace, self._paced = LONGEST_QUEUE / self._offered, self._busiest()
            else:
                self._paced = ()
            self._started = None
            self._offered = self._admitted = self._refused_calls = 0
            self._shares.clear()

    def _late(self) -> bool:
        assert self._started is not None
        return bool(self._paced) or time.monotonic() - self._started >= self._timings.backlog_delay

    def _busiest(self) -> set[str]:
        """The namespaces that have had over half as much as the one that had most."""
        most = max(self._shares.values(), default=0)
        return {namespace for namespace, units in self._shares.items() if 2 * units > most}
