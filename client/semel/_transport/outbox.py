"""The calls that are not out on a stream: those ready to go, and those pausing between tries."""

import heapq
import itertools
import math
from collections import deque
from typing import Any

from semel import limits
from semel._transport.call import Call

# New work that one stream may have unanswered, apart from what waits on a key. The server reads
# no more than this. The rest stays here, where an owner's call can pass it.
WINDOW = limits.BATCH_OPERATIONS


class Outbox:
    """Does no I/O. The transport uses it under its own lock."""

    def __init__(self) -> None:
        self._owners: deque[Call[Any]] = deque()
        self._new_work: deque[Call[Any]] = deque()
        self._pausing: list[tuple[float, int, Call[Any]]] = []
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._owners) + len(self._new_work)

    @property
    def has_ready(self) -> bool:
        return bool(self._owners or self._new_work)

    def put(self, call: Call[Any]) -> None:
        (self._new_work if call.method in ("claim", "lookup") else self._owners).append(call)

    def put_later(self, call: Call[Any], due: float) -> None:
        heapq.heappush(self._pausing, (due, next(self._order), call))

    def take(self, load: int) -> list[Call[Any]]:
        """One request's worth, for a stream with this many calls unanswered."""
        calls: list[Call[Any]] = []
        room = limits.BATCH_BYTES
        for queue, most in (
            (self._owners, limits.BATCH_OPERATIONS),
            (self._new_work, WINDOW - load),
        ):
            for _ in range(min(len(queue), most - len(calls))):
                if (size := queue[0].size) > room:
                    break
                room -= size
                calls.append(queue.popleft())
        return calls

    def take_rested(self, now: float) -> list[Call[Any]]:
        calls = []
        while self._pausing and self._pausing[0][0] <= now:
            calls.append(heapq.heappop(self._pausing)[2])
        return calls

    def take_expired(self, now: float) -> list[Call[Any]]:
        """Those that are ready to go, but out of time."""
        expired: list[Call[Any]] = []
        for queue in (self._owners, self._new_work):
            for _ in range(len(queue)):
                call = queue.popleft()
                (expired if call.deadline <= now else queue).append(call)
        return expired

    def take_background(self) -> list[Call[Any]]:
        """Those that the client sends for itself, whether they are ready or pausing."""
        calls = [*self._owners, *[call for _, _, call in self._pausing]]
        self._owners = deque([call for call in self._owners if not call.background])
        self._pausing = sorted([it for it in self._pausing if not it[2].background])
        return [call for call in calls if call.background]

    def next_due(self) -> float:
        """When a pause ends or a call runs out of time."""
        deadlines = [call.deadline for call in (*self._owners, *self._new_work)]
        return min([*deadlines, self._pausing[0][0] if self._pausing else math.inf])
