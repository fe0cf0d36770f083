"""Decides which waiting calls share the next RPC, and when it may leave. No I/O.

Two RPCs are normally in flight at most, so that the server works on one while the client reads
the other. An RPC costs far more than an operation in it, so a large one gets no tiny follower.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

from semel import limits
from semel._transport.call import Call

# When RPCs are slow, as over a long link or to a stalled replica, one more lane opens after
# this long, the next after twice this long, and so on.
_SLOW_SECONDS = 0.02


@dataclass(slots=True, eq=False)
class Flight:
    calls: list[Call[Any]]
    began: float
    timeout: float


class Coalescer:
    def __init__(self) -> None:
        self.queue: deque[Call[Any]] = deque()
        self.flights: list[Flight] = []  # Oldest first.

    def worth_sending(self) -> int | None:
        """How many waiting calls make an RPC leave at once. None while both lanes are taken."""
        if not self.flights:
            return 1
        return (len(self.flights[0].calls) + 1) // 2 if len(self.flights) == 1 else None

    def next_opening(self) -> float:
        """When the waiting calls may leave, if no RPC lands first."""
        enough = self.worth_sending()
        if enough is not None and len(self.queue) >= enough:
            return 0.0
        return self.flights[-1].began + max(1, len(self.flights) - 1) * _SLOW_SECONDS

    def take(self, now: float) -> Flight:
        """Starts a flight. It ends by its calls' earliest deadline, so none needs a timer."""
        queue = self.queue
        most = min(len(queue), limits.BATCH_OPERATIONS)
        first = queue.popleft()
        first.sent_at = now
        calls, size = [first], first.size
        timeout = longest = min(first.try_seconds, first.deadline - now)
        passed_over = []
        for _ in range(most - 1):
            if size + queue[0].size > limits.BATCH_BYTES:
                break
            call = queue.popleft()
            own = min(call.try_seconds, call.deadline - now)
            # A call that is short of time must not cut the others' try short. Those that are
            # out of time go together, or each would hold up the queue with an RPC of its own.
            if not (longest / 1.5 <= own <= timeout * 1.5 or max(own, longest) <= 0):
                passed_over.append(call)
                continue
            call.sent_at = now
            calls.append(call)
            size += call.size
            if own < timeout:
                timeout = own
            elif own > longest:
                longest = own
        queue.extendleft(reversed(passed_over))
        flight = Flight(calls, now, timeout)
        self.flights.append(flight)
        return flight
