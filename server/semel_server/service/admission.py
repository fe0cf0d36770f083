"""Bounds the work in progress and the queue before it, in count and bytes, and sheds the rest."""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from semel.v1.idempotency_pb2 import Operation, StreamOperation
from semel_server.config.model import DEFAULT_NAMESPACE
from semel_server.core.errors import Reason, Refusal
from semel_server.core.limits import BATCH_OPERATIONS, KIB, MIB
from semel_server.core.timings import Timings
from semel_server.service.backlog import Backlog
from semel_server.service.jobs import Job

# Work is counted in operations, and each this many bytes of request count as one more.
BYTES_PER_UNIT = 4096
# Fingerprinting this many characters of JSON takes about as long as two operations.
JSON_PER_UNIT = 1024
# How much may be in progress.
CAPACITY = 16_384
MAX_PARKED = 20_000
MAX_PARKED_BYTES = 128 * MIB
# What a waiting operation takes beside its request: on a stream, and in a call of its own.
PARKED_ON_STREAM = 4 * KIB
PARKED_CALL = 24 * KIB
# Streams' requests that may wait for room, and for how many seconds.
MAX_QUEUED_BYTES = 32 * MIB
LONGEST_QUEUEING = 2.0

OVERLOADED = Refusal(Reason.OVERLOADED, "the server is overloaded; send the request again later")

_OWNERS_CALLS = frozenset(["complete", "fail", "renew"])


class Admission:
    """Sheds new Claims and Lookups first, and from the busiest namespaces first.

    A namespace may start new work only while it holds less than is free, so it takes about half
    of the capacity at most. The rest is left to the others, and to owners, whose Complete, Fail
    and Renew are admitted while there is any room.

    When the processor is the limit, calls pile up inside gRPC before they count as in progress.
    `backlog` says whose new work to shed then.
    """

    def __init__(self, timings: Timings) -> None:
        self.in_flight = 0
        self.parked = 0
        self.backlog = Backlog(timings)
        self._parked_bytes = 0
        self._held: dict[str, int] = {}
        self._queued_bytes = 0
        self._lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._freed = asyncio.Event()

    async def await_room(self, operations: Sequence[StreamOperation], size: int) -> None:
        """Hold a stream's request while `enter` would shed it, so that its sender slows down.

        Refusing a flood takes time from serving it, and its sender would only try again.
        """
        if self.in_flight < CAPACITY // 8 or self._queued_bytes + size > MAX_QUEUED_BYTES:
            return
        claim = next((o.operation.claim for o in operations if o.operation.HasField("claim")), None)
        if claim is None:
            return
        namespace = claim.namespace or DEFAULT_NAMESPACE
        units = len(operations) * _cost(len(operations), size)
        line = self._lines.setdefault(namespace, asyncio.Lock())
        self._queued_bytes += size
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(LONGEST_QUEUEING), line:
                    while not self._may_start(namespace, CAPACITY - self.in_flight - 2 * units, ()):
                        self._freed.clear()
                        await self._freed.wait()
        finally:
            self._queued_bytes -= size

    def screen(self, operations: Sequence[Operation], size: int) -> None:
        """Refuse a Batch of Claims that `enter` would refuse whole, without making its jobs."""
        if not 0 < len(operations) <= BATCH_OPERATIONS:
            return
        named = operations[0].claim.namespace
        namespace = named or DEFAULT_NAMESPACE
        if self._may_start(namespace, CAPACITY - self.in_flight, self.backlog.to_shed()):
            return
        if {op.claim.namespace if op.HasField("claim") else None for op in operations} == {named}:
            self.backlog.dequeued(len(operations) * _cost(len(operations), size), {})
            raise Refusal(OVERLOADED.reason, OVERLOADED.message)

    def enter(
        self, jobs: list[Job], size: int, json_size: int = 0, *, from_backlog: bool = True
    ) -> dict[str, int]:
        """Give OVERLOADED to the jobs that do not fit. Pass what this returns to `leave`.

        If none fits the whole call is refused, which costs far less than an error for each.
        A stream's jobs are not `from_backlog`: they never queued inside gRPC.
        """
        cost = _cost(len(jobs), size) + json_size // (JSON_PER_UNIT * len(jobs))
        crowding = self.backlog.to_shed() if from_backlog else ()
        free = CAPACITY - self.in_flight
        held = self._held
        taken: dict[str, int] = {}
        for job in jobs:
            namespace = job.namespace
            mine = taken.get(namespace, 0)
            if (
                free > 0
                if job.kind in _OWNERS_CALLS
                else self._may_start(namespace, free - mine, crowding)
            ):
                free -= cost
                taken[namespace] = mine + cost
            else:
                job.outcome = OVERLOADED
        if from_backlog:
            self.backlog.dequeued(cost * len(jobs), taken)
        if not taken:
            raise Refusal(OVERLOADED.reason, OVERLOADED.message)
        self.in_flight = CAPACITY - free
        for namespace, units in taken.items():
            held[namespace] = held.get(namespace, 0) + units
        return taken

    def _may_start(self, namespace: str, free: int, crowding: Collection[str]) -> bool:
        return namespace not in crowding and free > self._held.get(namespace, 0)

    def leave(self, taken: dict[str, int]) -> None:
        held = self._held
        for namespace, units in taken.items():
            self.in_flight -= units
            if left := held.pop(namespace) - units:
                held[namespace] = left
        if self._queued_bytes:
            self._freed.set()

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


def _cost(operations: int, size: int) -> int:
    """The units of work in each operation of a call."""
    return 1 + size // (BYTES_PER_UNIT * operations)
