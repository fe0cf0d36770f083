"""The store's time, known between calls to the store."""

import time

# How fast two clocks may drift apart.
_DRIFT = 0.0005


class StoreClock:
    """Bounds the offset between the store's clock and this machine's monotonic one.

    The machine's time of day plays no part, so a server whose clock is wrong still decides right.
    """

    def __init__(self) -> None:
        self._low = self._high = float("-inf")
        self._sampled = 0.0

    def sample(self, sent: float, store_time: int, received: float) -> None:
        """Learn that the store read its clock between two monotonic times."""
        low, high = store_time / 1e6 - received, store_time / 1e6 - sent
        slack = (received - self._sampled) * _DRIFT
        narrow_low, narrow_high = max(low, self._low - slack), min(high, self._high + slack)
        # Bounds that exclude each other mean that the store's clock has stepped.
        agree = narrow_low <= narrow_high
        self._low, self._high = (narrow_low, narrow_high) if agree else (low, high)
        self._sampled = received

    def now(self) -> int:
        """The latest that the store's time can be. A lease counted from it is never short."""
        return int((time.monotonic() + self._high) * 1e6)
