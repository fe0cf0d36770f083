"""Sees to it that Semel learns what this process knows, for as long as the process lives.

That is how each attempt ended, and which Claims were never answered and so never acted on. A
caller waits only for an ending's first call. If that call fails, the ending joins a line, and is
sent again until Semel answers.
"""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from semel._transport import exits, outbox, wire
from semel._transport.call import TRY_SECONDS, Call, may_pass
from semel._transport.sender import Transport
from semel._values.keys import key_hash
from semel.errors import SemelError
from semel.model import Unrecorded
from semel.v1 import idempotency_pb2 as pb

log = logging.getLogger("semel")

MAX_BYTES = 64 * 2**20
# An outage brings withdrawals for as long as it lasts, and they must leave room for results.
_WITHDRAWALS_SHARE = 0.25
# What Python needs for one ending, beside its request as a message and as bytes.
_ENTRY_BYTES = 4096
# This many of the line are out at once, so that a long outage does not become a flood. Once Semel
# answers, as many go as new Claims may, or the line could grow faster than it drains.
_RESENT_IN_AN_OUTAGE = 64
_RESENT_WHILE_ANSWERED = outbox.WINDOW
# In seconds: how long one of them is tried before it goes to the back of the line.
_TURN = 10.0
# In seconds: an exit that has waited this long says what it waits for.
_QUIET_WAIT = 1.0


def record_name(scope: str, key: str) -> str:
    """A record, in words that are safe to log."""
    return f"the key with hash {key_hash(key)} in scope {scope!r}"


class Owner(Protocol):
    """The grant that an ending belongs to."""

    attempt: int

    def let_go(self) -> None:
        """Stops renewing the lease."""


@dataclass(eq=False, slots=True)
class _Entry:
    """An ending or, if it has no owner, a withdrawal."""

    call: Call[None]
    owner: Owner | None
    size: int
    taken_at: float
    # Its size counts against the bound.
    admitted: bool = False

    def __str__(self) -> str:
        name = record_name(self.call.request.scope, self.call.request.key)
        if self.owner is None:
            return f"The withdrawal of a Claim at {name}"
        return f"The end of attempt {self.owner.attempt} at {name}"


class Recorder:
    """One for each session."""

    def __init__(self, transport: Transport, timeout: float, session: object) -> None:
        self._transport = transport
        self._timeout = timeout
        # An exit finds the recorder through its session, which must outlast a dropped client.
        self._session = session
        self.forked()

    def forked(self) -> None:
        # Reentrant, because the garbage collector can end an abandoned attempt at any point.
        self._lock = threading.RLock()
        self._emptied = threading.Condition(self._lock)
        self._entries: set[_Entry] = set()
        self._line: deque[_Entry] = deque()
        self._resending = self._size = self._dropped = self._abandoned = 0
        self._most_resending = _RESENT_IN_AN_OUTAGE
        self._exits_watched = self._closing = False

    def unrecorded(self) -> Unrecorded:
        with self._lock:
            entries, now = list(self._entries), time.monotonic()
            ages = [now - entry.taken_at for entry in entries if entry.owner is not None]
            counts = len(ages), len(entries) - len(ages), self._size, self._dropped, self._abandoned
            return Unrecorded(*counts, max(ages, default=0.0))

    def take(self, call: Call[None], owner: Owner | None, caller_waits: float = 0) -> None:
        """Takes charge of an ending that is about to be sent, and of its owner's lease.

        One that does not fit in the bound is tried only while its caller waits, or once.
        """
        if not self._exits_watched:
            self._exits_watched = True
            exits.watch()
        entry = _Entry(call, owner, 2 * call.size + _ENTRY_BYTES, time.monotonic())
        call.background = True
        call.then += (partial(self._call_ended, entry),)
        with self._lock:
            self._entries.add(entry)
            if not self._admit(entry):
                call.shorten(max(caller_waits, TRY_SECONDS))
        if self._line:
            self._resend()

    def withdraw(self, claim: Call[Any]) -> None:
        """Takes back a Claim that is done, and that had a try whose answer never came."""
        if claim.error is None and claim.response.outcome in _NO_GRANT_LEFT:
            return
        call = Call("fail", wire.withdrawal(claim.request), wire.read_nothing, self._timeout)
        self.take(call, None)
        self._transport.start([call])

    def close(self, until: float) -> None:
        """Waits until all is recorded or that time has come, and abandons what is left."""
        try:
            self._wait(until)
        finally:  # Also when a signal ends the wait.
            with self._lock:
                left, self._entries = self._entries, set()
                self._line.clear()
                self._size = 0
                self._abandoned += sum([entry.owner is not None for entry in left])
            for entry in left:
                _give_up(entry, "is abandoned, because the client is closing", entry.call.error)

    def _wait(self, until: float) -> None:
        self._resend()
        if self._empties(min(until - time.monotonic(), _QUIET_WAIT)):
            return
        if (seconds := until - time.monotonic()) > 0:
            # A supervisor may kill the process before the wait is over.
            for entry in list(self._entries):
                if entry.owner is not None:
                    log.warning("%s is not recorded yet: waiting up to %.0f s", str(entry), seconds)
            self._empties(seconds)

    def _empties(self, seconds: float) -> bool:
        with self._lock:
            self._closing = True
            return self._emptied.wait_for(lambda: not self._entries, seconds)

    def _admit(self, entry: _Entry) -> bool:
        share = _WITHDRAWALS_SHARE if entry.owner is None else 1
        if not entry.admitted and self._size + entry.size <= MAX_BYTES * share:
            entry.admitted = True
            self._size += entry.size
        return entry.admitted

    def _keeps(self, entry: _Entry, error: SemelError) -> bool:
        """Whether an ending whose call has failed is sent again."""
        return may_pass(error) and self._admit(entry)

    def _call_ended(self, entry: _Entry) -> None:
        call, error = entry.call, entry.call.error
        with self._lock:
            self._resending -= call.persistent
            if call.persistent:
                self._most_resending = _RESENT_IN_AN_OUTAGE if error else _RESENT_WHILE_ANSWERED
            if entry not in self._entries:
                return
            if kept := error is not None and self._keeps(entry, error):
                entry.call = call.again(_TURN)
                self._line.append(entry)
            else:
                self._entries.remove(entry)
                self._size -= entry.size * entry.admitted
                self._dropped += error is not None and may_pass(error)
                if self._closing and not self._entries:
                    self._emptied.notify_all()
        if kept:
            if entry.owner is not None and not call.persistent:
                log.warning(
                    "%s is not recorded yet, and is being sent again: %s", str(entry), error
                )
        elif error is not None and may_pass(error):
            _give_up(entry, "is dropped, because too much is waiting to be recorded", error)
        elif entry.owner is not None:
            entry.owner.let_go()
            if call.persistent and error is None:
                log.info("%s is now recorded", str(entry))
            elif call.persistent:
                log.error("%s is not recorded: %s", str(entry), error)
        # A turn ends early only if no thread can start. Trying again at once would never end.
        cut_short = kept and call.persistent and call.deadline - time.monotonic() > _TURN / 2
        if self._line and not cut_short:
            self._resend()

    def _resend(self) -> None:
        calls = []
        with self._lock:
            now = time.monotonic()
            while self._line and self._resending < self._most_resending:
                entry = self._line.popleft()
                self._resending += 1
                entry.call.restart_clock(now)
                entry.call.then = (partial(self._call_ended, entry),)
                calls.append(entry.call)
        if calls:
            self._transport.start(calls)


# After these answers, no other try of the Claim can hold a grant that its caller does not know of.
_NO_GRANT_LEFT = (pb.OUTCOME_ACQUIRED, pb.OUTCOME_REPLAY, pb.OUTCOME_EXPIRED)


def _give_up(entry: _Entry, what: str, error: SemelError | None) -> None:
    cause = f" ({error})" if error else ""
    level = logging.WARNING if entry.owner is None else logging.ERROR
    log.log(level, "%s %s. The key is in doubt unless a server kept it%s", str(entry), what, cause)
    if entry.owner is not None:
        entry.owner.let_go()
