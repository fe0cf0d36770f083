"""A timeout that does not blame a server for this process's own delays."""

import asyncio
from collections.abc import Callable
from weakref import WeakKeyDictionary

# In seconds.
_TICK = 0.05
_LATE = 0.02

# The running watchdogs of each loop that is ticking. A timer for each would slow every store call.
_running: WeakKeyDictionary[asyncio.AbstractEventLoop, dict["Watchdog", None]] = WeakKeyDictionary()


class Watchdog:
    """Calls `expire` once the event loop has been free to hear a reply for `seconds`.

    A plain timer fires as soon as a blocked loop resumes, even with the reply in the socket. This
    one counts short ticks. A tick that comes late counts for little, so the wait is still bounded.
    """

    __slots__ = ("_expire", "_left", "_peers", "expired")

    def __init__(self, seconds: float, expire: Callable[[], object]) -> None:
        self.expired = False
        self._left = seconds
        self._expire = expire
        loop = asyncio.get_running_loop()
        peers = _running.get(loop)
        if peers is None:
            peers = _running[loop] = {}
            _arm(loop)
        else:
            self._left += _TICK  # The next tick may come at once.
        self._peers = peers
        peers[self] = None

    def cancel(self) -> None:
        self._peers.pop(self, None)

    def _count(self, seconds: float) -> None:
        self._left -= seconds
        if self._left <= _TICK / 10 and self in self._peers:
            self.cancel()
            self.expired = True
            self._expire()


def _arm(loop: asyncio.AbstractEventLoop) -> None:
    loop.call_later(_TICK, _tick, loop, loop.time() + _TICK)


def _tick(loop: asyncio.AbstractEventLoop, due: float) -> None:
    watchdogs = list(_running[loop])
    if not watchdogs:
        del _running[loop]
        return
    _arm(loop)
    seconds = _TICK if loop.time() - due < _LATE else _TICK / 5
    for watchdog in watchdogs:
        watchdog._count(seconds)
