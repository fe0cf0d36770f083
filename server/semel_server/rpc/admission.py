"""Bounds the work in progress, in count and bytes, and sheds the rest."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from semel_server.errors import Reason, Refusal
from semel_server.limits import MIB
from semel_server.rpc.jobs import Job

# Capacity is counted in operations, and each this many bytes of request count as one more.
CAPACITY = 8192
BYTES_PER_UNIT = 8192
MAX_PARKED = 20_000
MAX_PARKED_BYTES = 64 * MIB

OVERLOADED = Refusal(Reason.OVERLOADED, "the server is overloaded; send the request again later")

_OWNERS_CALLS = frozenset(["complete", "fail", "renew"])


class Admission:
    """A namespace may start new work only while it holds less than is free.

    So one namespace takes about half of the capacity at most. The rest is left to the others, and
    to owners, whose Complete, Fail and Renew are admitted while there is any room.
    """

    def __init__(self) -> None:
        self.in_flight = 0
        self.parked = 0
        self._parked_bytes = 0
        self._held: Counter[str] = Counter()

    def enter(self, jobs: list[Job], size: int) -> dict[str, int]:
        """Give OVERLOADED to the jobs that do not fit. Pass what this returns to `leave`."""
        cost = 1 + size // (BYTES_PER_UNIT * len(jobs))
        taken: dict[str, int] = {}
        held = self._held
        for job in jobs:
            free = CAPACITY - self.in_flight
            if free > (0 if job.kind in _OWNERS_CALLS else held[job.namespace]):
                self.in_flight += cost
                held[job.namespace] += cost
                taken[job.namespace] = taken.get(job.namespace, 0) + cost
            else:
                job.outcome = OVERLOADED
        return taken

    def leave(self, taken: dict[str, int]) -> None:
        for namespace, cost in taken.items():
            self.in_flight -= cost
            self._held[namespace] -= cost
            if not self._held[namespace]:
                del self._held[namespace]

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
