"""Bounds the memory of replies, from the moment they are decided until they have been sent."""

import asyncio
from collections import Counter, deque
from collections.abc import Hashable

from semel_server.core.errors import Reason, Refusal
from semel_server.core.limits import KIB, MIB
from semel_server.engine.waiters import wake

# A reply on its way out exists in up to three copies.
REPLY_BYTES = 32 * MIB
# A result this small takes less than its call does, so it is never held back.
SMALL_REPLY = 4 * KIB
# For one reader, so that one that stalls cannot fill the places of calls that wait on a key.
MOST_QUEUED = 1000

NO_ROOM = Refusal(
    Reason.OVERLOADED, "too many large replies are waiting to be read; send the request again later"
)


class ReplyBudget:
    """One for the server. Each call and each stream draws on it through a `ReplyAccount`.

    A reader (a connection or a stream) may hold an eighth of what is free, and a caller three
    times what is free. So a reader that stalls, or a caller with many such, leaves room for others.
    """

    def __init__(self, capacity: int = REPLY_BYTES) -> None:
        self.held = 0
        self._capacity = capacity
        self._by_reader: Counter[Hashable] = Counter()
        self._by_caller: Counter[str] = Counter()
        # By reader, those who wait for room. Readers take turns.
        self._queues: dict[Hashable, deque[tuple[ReplyAccount, int, asyncio.Future[None]]]] = {}

    def has_room(self, account: "ReplyAccount") -> bool:
        free = self._capacity - self.held
        return (
            self._by_reader[account.reader] * 8 < free
            and self._by_caller[account.caller] < free * 3
        )

    def held_by(self, reader: Hashable) -> int:
        return self._by_reader[reader]

    def charge(self, account: "ReplyAccount", size: int) -> None:
        """A negative size gives bytes back."""
        account.held += size
        self.held += size
        self._by_reader[account.reader] += size
        self._by_caller[account.caller] += size
        if not self._by_reader[account.reader]:
            del self._by_reader[account.reader]

    def enqueue(self, account: "ReplyAccount", size: int, woken: asyncio.Future[None]) -> None:
        queue = self._queues.setdefault(account.reader, deque())
        if len(queue) < MOST_QUEUED:
            queue.append((account, size, woken))
        else:
            wake(woken)
        self.serve_queues()

    def serve_queues(self) -> None:
        turns = deque(self._queues)
        while turns:
            reader = turns.popleft()
            account, size, woken = self._queues[reader][0]
            if not woken.done():
                if not self.has_room(account):
                    continue
                self.charge(account, size)
                account.granted.add(woken)
                woken.set_result(None)
            queue = self._queues.pop(reader)
            queue.popleft()
            if queue:
                self._queues[reader] = queue
                turns.append(reader)


class ReplyAccount:
    """What one call or stream holds of the budget. Whoever opens it closes it."""

    __slots__ = ("_budget", "_closed", "caller", "granted", "held", "reader")

    def __init__(self, budget: ReplyBudget, reader: Hashable, caller: str) -> None:
        self.reader = reader
        self.caller = caller
        self.held = 0
        self.granted: set[asyncio.Future[None]] = set()
        self._budget = budget
        self._closed = False

    @property
    def has_room(self) -> bool:
        return not self._closed and self._budget.has_room(self)

    @property
    def backed_up(self) -> bool:
        """Whether its reader has all the replies that it may have, and is yet to read them."""
        return self._budget.held_by(self.reader) > 0 and not self.has_room

    def take(self, size: int) -> bool:
        """Hold this many bytes if there is room."""
        if not self.has_room:
            return False
        self._budget.charge(self, size)
        return True

    async def wait_for(self, size: int, woken: asyncio.Future[None], seconds: float) -> bool:
        """As `take`, but waits for room until `seconds` have passed or someone sets `woken`."""
        timer = woken.get_loop().call_later(seconds, wake, woken)
        self._budget.enqueue(self, size, woken)
        try:
            await woken
            return woken in self.granted
        finally:
            timer.cancel()
            self.granted.discard(woken)

    def adjust(self, size: int) -> None:
        """Hold this many bytes more, room or not, since they exist. A negative size frees them."""
        if size and not self._closed:
            self._budget.charge(self, size)
            if size < 0:
                self._budget.serve_queues()

    def close(self, *_: object) -> None:
        self.adjust(-self.held)
        self._closed = True
