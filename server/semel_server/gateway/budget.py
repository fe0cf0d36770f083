"""One limit for the bytes that all requests together keep in memory."""

import asyncio

from semel.limits import RESULT_BYTES


class Budget:
    """Counts the bytes that are held now. Each request draws on it through its own `BudgetShare`.

    Work that has not begun is refused once three quarters are in use. The rest is for the responses
    of work that has run, which wait for room. They could fill it and all wait for each other, so
    the room for one whole result is kept back, and lent to one response at a time.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.freed = asyncio.Event()
        self.borrower: BudgetShare | None = None


class BudgetShare:
    """The bytes of the budget that one request holds."""

    __slots__ = ("_budget", "size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = 0

    def try_take(self, size: int) -> bool:
        """Take room for work that has not begun, or return False if there is none."""
        if size and self._budget.used + size > self._budget.limit * 3 // 4:
            return False
        self._add(size)
        return True

    async def take(self, size: int) -> None:
        """Wait for room for part of a response. A request takes RESULT_BYTES at most this way."""
        budget = self._budget
        while budget.borrower is not self and budget.used + size > budget.limit - RESULT_BYTES:
            if budget.borrower is None:
                budget.borrower = self
            else:
                budget.freed.clear()
                await budget.freed.wait()
        self._add(size)

    def give_back(self, size: int) -> None:
        """Release these bytes. The request must take no more afterwards."""
        if size > 0:
            self._add(-size)
            if self._budget.borrower is self:
                self._budget.borrower = None
            self._budget.freed.set()

    def _add(self, size: int) -> None:
        self.size += size
        self._budget.used += size
