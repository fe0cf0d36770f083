"""Wakes blocked callers one after another.

One response can answer many threads. Woken all at once, they would fight over the interpreter's
lock, and keep the thread that reads the stream from it.
"""

import threading
from collections import deque


class Sleeper:
    """A caller that blocks by acquiring `signal`."""

    __slots__ = ("is_main", "left", "signal")

    def __init__(self) -> None:
        self.signal = threading.Lock()
        self.signal.acquire()
        self.left = False
        self.is_main = threading.get_ident() == threading.main_thread().ident


class WakeLine:
    """Only the first in `sleepers` has been woken. It wakes the next as it leaves."""

    def __init__(self) -> None:
        self.sleepers: deque[Sleeper] = deque()
        # Reentrant, because the garbage collector can end an abandoned attempt at any point.
        self._lock = threading.RLock()

    def wake(self, sleeper: Sleeper) -> None:
        # A signal handler can keep the main thread from leaving, so nobody may queue behind it.
        if sleeper.is_main:
            return sleeper.signal.release()
        with self._lock:
            if not sleeper.left:
                self.sleepers.append(sleeper)
                if self.sleepers[0] is sleeper:
                    sleeper.signal.release()

    def leave(self, sleeper: Sleeper) -> None:
        """Every sleeper calls this once, whether it was woken or an exception ended its wait."""
        if sleeper.is_main:
            return
        with self._lock:
            sleeper.left, sleepers = True, self.sleepers
            if sleepers and sleepers[0] is sleeper:
                sleepers.popleft()
                if sleepers:
                    sleepers[0].signal.release()
            elif sleeper in sleepers:
                sleepers.remove(sleeper)
