"""Keeps a client's leases alive from one thread. Work that ends quickly never wakes it."""

import math
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from semel._transport.call import TRY_SECONDS, Call
from semel._transport.sender import Transport
from semel.errors import AlreadyFinishedError, LeaseLostError

_SHORTEST_TRY = 0.3
_LONGEST_SLEEP = 30.0


class Lease:
    """A lease as its owner knows it. `renewal` makes the Renew call that extends it.

    It is kept only while `owner` exists, since a signal can stop an attempt short of its ending.
    """

    lost = False
    inherited = False
    """This process is a fork of the one that keeps the lease."""

    def __init__(
        self, owner: object, seconds: float, since: float, renewal: Callable[[], Call[float]]
    ) -> None:
        self.owner = weakref.ref(owner)
        self.seconds = seconds
        self.renewal = renewal
        self.ends_at = since + seconds
        self.due = since + seconds / 3

    def note(self, call: Call[float]) -> None:
        """Learns from a Renew that is done."""
        if call.error is None:
            self.ends_at = max(self.ends_at, call.sent_at + call.result())
        elif isinstance(call.error, LeaseLostError):
            self.lost = not isinstance(call.error, AlreadyFinishedError)


class Renewer:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._reset()

    def forked(self) -> None:
        for lease in self._leases:
            lease.inherited = True
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._leases: set[Lease] = set()
        self._running = False
        self._wakes_at = math.inf

    def keep(self, lease: Lease) -> None:
        with self._lock:
            self._wake_by(lease.due)
            self._leases.add(lease)

    def drop(self, lease: Lease) -> None:
        with self._lock:
            self._leases.discard(lease)

    def close(self) -> None:
        """Lets the thread go now, unless it still has leases to keep."""
        with self._lock:
            self._changed.notify()

    def _wake_by(self, due: float) -> None:
        if due < self._wakes_at:
            if not self._running:
                threading.Thread(target=self._run, name="semel-renewer", daemon=True).start()
                self._running = True
            self._wakes_at = due
            self._changed.notify()

    def _run(self) -> None:
        while leases := self._next_due():
            self._transport.start([self._renewal(lease) for lease in leases])

    def _next_due(self) -> list[Lease]:
        with self._lock:
            while True:
                now = time.monotonic()
                # Leases that are nearly due go along, so that a batch is renewed as a batch.
                leases = list(self._leases)
                due = [lease for lease in leases if lease.due - lease.seconds / 12 <= now]
                for lease in due:
                    lease.due = math.inf  # Until this renewal is answered.
                self._wakes_at = min((lease.due for lease in leases), default=math.inf)
                if due:
                    return due
                if not leases:
                    self._running = False
                    return []
                self._changed.wait(min(self._wakes_at - now, _LONGEST_SLEEP))

    def _renewal(self, lease: Lease) -> Call[Any]:
        call = lease.renewal()
        # A stalled replica must not use up a short lease.
        call.try_seconds = min(TRY_SECONDS, max(lease.seconds / 4, _SHORTEST_TRY))
        call.background = True
        call.then = (partial(self._renewed, lease, call),)
        return call

    def _renewed(self, lease: Lease, call: Call[float]) -> None:
        lease.note(call)
        with self._lock:
            if isinstance(call.error, LeaseLostError) or lease.owner() is None:
                self._leases.discard(lease)
            elif lease in self._leases:
                lease.due = call.sent_at + lease.seconds / (3 if call.error is None else 10)
                self._wake_by(lease.due)
