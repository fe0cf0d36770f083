"""A timeout that does not blame a server for this process's own delays."""

import asyncio
from collections.abc import Callable

# In seconds.
_TICK = 0.05
_LATE = 0.02


class Watchdog:
    """Calls `expire` once the event loop has been free to hear a reply for `seconds`.

    A plain timer fires as soon as a blocked loop resumes, even with the reply in the socket. This
    one counts short ticks. A tick that comes late counts for little, so the wait is still bounded.
    """

    __slots__ = ("_due", "_expire", "_left", "_loop", "_timer", "expired")

    def __init__(self, seconds: float, expire: Callable[[], object]) -> None:
        self.expired = False
        self._left = seconds
        self._expire = expire
        self._loop = asyncio.get_running_loop()
        self._arm()

    def cancel(self) -> None:
        self._timer.cancel()

    def _arm(self) -> None:
        self._due = self._loop.time() + _TICK
        self._timer = self._loop.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._left -= _TICK if self._loop.time() - self._due < _LATE else _TICK / 5
        if self._left > _TICK / 10:
            self._arm()
        else:
            self.expired = True
            self._expire()
