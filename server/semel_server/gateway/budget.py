"""One limit for the bytes that all requests together keep in memory."""

import asyncio


class Budget:
    """Counts buffered bytes. Each request draws on it through its own `Share`.

    Work that has not begun is refused once three quarters are in use. The rest is kept for the
    responses of work that has run, which wait for room and so must always get some.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.freed = asyncio.Event()


class Share:
    """What one request has taken."""

    __slots__ = ("_budget", "size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = 0

    def try_take(self, size: int) -> bool:
        if self._budget.used + size > self._budget.limit * 3 // 4:
            return False
        self._add(size)
        return True

    async def take(self, size: int) -> None:
        """Wait for room. A request does this once at most, so none waits on another that waits."""
        budget = self._budget
        while budget.used + size > budget.limit:
            budget.freed.clear()
            await budget.freed.wait()
        self._add(size)

    def give_back(self, size: int) -> None:
        if size > 0:
            self._add(-size)
            self._budget.freed.set()

    def _add(self, size: int) -> None:
        self.size += size
        self._budget.used += size
