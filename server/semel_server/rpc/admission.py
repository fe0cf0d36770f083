"""Bounds the work in progress and the queue before it, in count and bytes, and sheds the rest."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from semel_server.errors import Reason, Refusal
from semel_server.limits import MIB
from semel_server.rpc.jobs import Job

# Work is counted in operations, and each this many bytes of request count as one more.
BYTES_PER_UNIT = 8192
# How much may be in progress.
CAPACITY = 8192
# A queue is shed past this much work, if it is also this many seconds long. So a burst that is
# small or soon over is served whole.
LONGEST_QUEUE = 10_000
LONGEST_DELAY = 1.0
MAX_PARKED = 20_000
MAX_PARKED_BYTES = 64 * MIB

OVERLOADED = Refusal(Reason.OVERLOADED, "the server is overloaded; send the request again later")

_OWNERS_CALLS = frozenset(["complete", "fail", "renew"])


class Admission:
    """Sheds new Claims and Lookups first, and from the busiest namespaces first.

    When a store is slow, work piles up in progress. A namespace may start more only while it holds
    less than is free, so it takes about half of the capacity at most. The rest is left to the
    others, and to owners, whose Complete, Fail and Renew are admitted while there is any room.

    When the processor is the limit, work piles up inside gRPC instead, out of sight. `measuring`
    is how that queue is seen.
    """

    def __init__(self) -> None:
        self.in_flight = 0
        self.parked = 0
        self.calls = 0
        self._parked_bytes = 0
        self._held: dict[str, int] = {}
        # While the queue is being measured: since when, and the work admitted from it so far.
        self._marked_at: float | None = None
        self._dequeued = 0
        self._shares: Counter[str] = Counter()

    def enter(self, jobs: list[Job], size: int) -> dict[str, int]:
        """Give OVERLOADED to the jobs that do not fit. Pass what this returns to `leave`.

        If none fits the whole call is refused, which costs far less than an error for each.
        """
        self.calls += 1
        cost = 1 + size // (BYTES_PER_UNIT * len(jobs))
        crowding = self._crowding() if self._dequeued >= LONGEST_QUEUE else ()
        free = CAPACITY - self.in_flight
        held = self._held
        taken: dict[str, int] = {}
        for job in jobs:
            namespace = job.namespace
            mine = taken.get(namespace, 0)
            if (
                free > 0
                if job.kind in _OWNERS_CALLS
                else namespace not in crowding and free > held.get(namespace, 0) + mine
            ):
                free -= cost
                taken[namespace] = mine + cost
            else:
                job.outcome = OVERLOADED
        if not taken:
            raise Refusal(OVERLOADED.reason, OVERLOADED.message)
        self.in_flight = CAPACITY - free
        for namespace, units in taken.items():
            held[namespace] = held.get(namespace, 0) + units
            if self._marked_at is not None:
                self._shares[namespace] += units
                self._dequeued += units
        return taken

    def leave(self, taken: dict[str, int]) -> None:
        held = self._held
        for namespace, units in taken.items():
            self.in_flight -= units
            if left := held.pop(namespace) - units:
                held[namespace] = left

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Spans the time that a marker spends in the queue. What enters meanwhile was before it."""
        self._marked_at = time.monotonic()
        try:
            yield
        finally:
            self._marked_at = None
            self._dequeued = 0
            self._shares.clear()

    @contextmanager
    def parking(self, size: int) -> Iterator[bool]:
        """Whether a call of this size may wait. One that may not gets its answer at once."""
        self.parked += 1
        self._parked_bytes += size
        try:
            yield self.parked <= MAX_PARKED and self._parked_bytes <= MAX_PARKED_BYTES
        finally:
            self.parked -= 1
            self._parked_bytes -= size

    def _crowding(self) -> set[str]:
        """Once the queue is late: the namespaces that have had over half as much as the busiest."""
        if self._marked_at is None or time.monotonic() - self._marked_at < LONGEST_DELAY:
            return set()
        most = max(self._shares.values())
        return {namespace for namespace, units in self._shares.items() if 2 * units > most}
