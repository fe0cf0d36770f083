"""The open transactions that attempts have written through, whatever the library."""

import asyncio
import itertools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from typing import Any

from semel._attempt.commits.statements import COMMIT, Step, connection_has_writes
from semel._attempt.current import Activity, running
from semel.errors import SemelError

log = logging.getLogger("semel")

Wait = Callable[[float], None]
"""Blocks until an ending is recorded, for so many seconds at most."""

# A blocking commit waits this long for Semel, since the process may exit or freeze right after.
_RECORDING_SECONDS = 2.0
_MYSQL_DEADLOCK = 1213
POSTGRES_OPEN, POSTGRES_ABORTED = 2, 3
"""Two of libpq's transaction statuses."""

# Reentrant, because the garbage collector can drop a connection at any point.
_lock = threading.RLock()
_clock = itertools.count(1)
open_transactions: dict[int, "OpenTransaction"] = {}
"""By the id of the connection or session."""
in_django_tests: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""The drivers' connections under a Django TestCase, which only Django's watcher can judge."""
on_start: list[Callable[[Collection[object]], None]] = []
"""What a watcher does as work starts, given the call's arguments."""


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    open_transactions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


class Writes:
    """One attempt's uncommitted writes.

    While the work runs, a rollback is its own business and only takes writes off the list. Once
    `await_commit` has been called, the result stands on every write that is left.
    """

    lost = False
    """Some were rolled back, and the work neither asked for that nor was told."""
    kept = False
    """Some were committed."""
    unseen: Exception | None = None
    """What stopped a watcher from following one of the work's statements."""

    def __init__(self) -> None:
        self.transactions: set[OpenTransaction] = set()
        self.unflushed: dict[int, Callable[[], None]] = {}
        """For each ORM session, what adds the changes that it has not yet sent to the list."""
        self.then: Callable[[bool], Wait | None] | None = None

    def any_open(self) -> bool:
        """Called as the work ends, when what a session has not sent counts too."""
        while self.unflushed:
            try:
                self.unflushed.popitem()[1]()
            except Exception as error:
                self.unseen = error
        return bool(self.transactions)

    def problem(self) -> SemelError | None:
        """What to raise in place of the work's success, if it must not be believed."""
        stands = self.any_open() or self.kept
        if self.unseen:
            return SemelError(
                "the work ran, but Semel could not follow its database transaction "
                f"({self.unseen!r}), so its outcome is unknown"
            )
        # If some stand, so does the success, or a retry would repeat them.
        if self.lost and not stands:
            return SemelError(
                "the work caught a database error inside its transaction, so its writes were "
                "rolled back. Put a savepoint around the statement that may fail"
            )
        return None

    def await_commit(self, then: Callable[[bool], Wait | None]) -> bool:
        """Has `then` told whether all the writes commit. Returns False if none is open."""
        with _lock:
            if self.transactions:
                self.then = then
            return bool(self.transactions)

    def share_with(self, others: Iterable["Writes"]) -> None:
        """Makes other attempts stand on the same transactions."""
        with _lock:
            for writes in others:
                for transaction in self.transactions:
                    transaction.wrote(writes)


def writes_of(activity: Activity | None) -> list[Writes]:
    """The lists of the active attempts, from this one outwards."""
    found = []
    while activity is not None:
        if activity.active and activity.collects_writes:
            if activity.writes is None:
                with _lock:
                    activity.writes = activity.writes or Writes()
            found.append(activity.writes)
        activity = activity.outer
    return found


class OpenTransaction:
    """A transaction, from the first write by an attempt to its end. A library's watcher feeds it.

    It never refers to its connection, so that one that is dropped ends it as a rollback.
    """

    aborted = False
    """A statement has failed, and Postgres would turn a COMMIT into a rollback."""
    rollback_asked = False
    """The work has asked Django to roll back the block that it is in."""
    unnoticed = False
    """The rollback under way is one that the work takes for a commit."""
    mappers: frozenset[Any] = frozenset()
    """For an ORM session: the kinds of object that it has yet to send."""

    def __init__(self, owner: object) -> None:
        self._id = id(owner)
        # When each attempt first and last wrote, and each savepoint was made, by `_clock`.
        self._spans: dict[Writes, tuple[int, int]] = {}
        self._savepoints: list[tuple[str, int]] = []
        self._finalizer = weakref.finalize(owner, self.ended, False, wait=False)
        self._finalizer.atexit = False

    @staticmethod
    def of(owner: object) -> "OpenTransaction":
        with _lock:
            if id(owner) not in open_transactions:
                open_transactions[id(owner)] = OpenTransaction(owner)
            return open_transactions[id(owner)]

    @property
    def writers(self) -> list[Writes]:
        return list(self._spans)

    def wrote(self, writes: Writes) -> None:
        with _lock:
            now = next(_clock)
            self._spans[writes] = self._spans.get(writes, (now,))[0], now
            writes.transactions.add(self)

    def apply(self, step: Step) -> None:
        """Follows a statement that controls the transaction."""
        if step.kind == "savepoint":
            self._savepoints.append((step.savepoint, next(_clock)))
        elif step.kind in ("commit", "rollback"):
            self.ended(step.kind == "commit")
        else:
            # A name that is not listed was made before any write that is, and so before them all.
            place, made = 0, 0
            for index, (name, when) in enumerate(self._savepoints):
                if name == step.savepoint:
                    place, made = index, when
            keeps_own = bool(made) and step.kind == "rollback to"
            del self._savepoints[place + keeps_own :]
            if step.kind == "rollback to":
                self.aborted = False
                self._undo_since(made)

    def _undo_since(self, made: int) -> None:
        undone = []
        with _lock:
            for writes, (first, last) in list(self._spans.items()):
                if first > made or (last > made and writes.then is not None):
                    undone.append(writes)
                elif last > made:
                    self._spans[writes] = first, made
        self._settle(undone, committed=False, wait=True)

    def ended(self, committed: bool, *, wait: bool = True) -> None:
        self._finalizer.detach()
        if open_transactions.get(self._id) is self:
            del open_transactions[self._id]
        self.unnoticed |= committed and self.aborted
        self._settle(self.writers, committed and not self.aborted, wait)

    def _settle(self, writers: list[Writes], committed: bool, wait: bool) -> None:
        callbacks = []
        with _lock:
            for writes in writers:
                self._spans.pop(writes, None)
                writes.transactions.discard(self)
                writes.lost |= self.unnoticed
                writes.kept |= committed and not self.mappers
                if writes.then is not None and not (committed and writes.transactions):
                    callbacks.append(writes.then)
                    writes.then = None
        waits = [then(committed) for then in callbacks]
        if wait and waits and asyncio._get_running_loop() is None:
            deadline = time.monotonic() + _RECORDING_SECONDS
            for block in filter(None, waits):
                block(max(0.0, deadline - time.monotonic()))


def lost_sight(owner: object, error: Exception) -> None:
    """A watcher has failed. The application's SQL goes on, but no success may stand on it."""
    log.error("Semel could not follow a database transaction", exc_info=error)
    for writes in writes_of(running()):
        writes.unseen = error
    ended(owner, committed=False)


def observer(observe: Callable[..., None]) -> Callable[..., None]:
    """Keeps a watcher's own error from the application. The first argument is the handle."""

    @wraps(observe)
    def guarded(owner: object, *args: Any) -> None:
        try:
            observe(owner, *args)
        except Exception as error:
            lost_sight(owner, error)

    return guarded


def watching(owner: object) -> bool:
    """A statement on this connection matters. This is all that any other statement pays for."""
    return running() is not None or id(owner) in open_transactions


def watched_below(driver_connection: object) -> bool:
    """The driver is psycopg 3, whose own watcher asks Postgres what a call did."""
    # By `__class__`, which sees through the proxies that tracing puts around a connection.
    return any(kind.__module__ == "psycopg" for kind in driver_connection.__class__.__mro__)


def settle_doubt(owner: object, dbapi_connection: Any, driver_connection: object) -> None:
    """Asks Postgres whether a call wrote, for a library on top of a driver."""
    if watched_below(driver_connection):
        return
    if connection_has_writes(dbapi_connection, driver_connection):
        wrote(owner)


def executed(owner: object, steps: tuple[Step, ...], in_transaction: bool) -> bool:
    """Takes the steps of SQL that succeeded. Returns True if a call in it may have written."""
    in_doubt = False
    transaction = open_transactions.get(id(owner))
    if transaction and COMMIT not in steps:  # An aborted transaction accepts no other statement.
        transaction.aborted = False
    for step in steps:
        if step.kind == "call":
            in_doubt = in_transaction
        elif step.kind == "write":
            if in_transaction:
                wrote(owner)
        elif transaction := open_transactions.get(id(owner)):
            transaction.apply(step)
    if not (in_doubt and (writers := writes_of(running()))):
        return False
    transaction = open_transactions.get(id(owner))
    if transaction is None or any(transaction not in writes.transactions for writes in writers):
        return True
    wrote(owner)  # They all wait for this transaction already, so the answer is not worth asking.
    return False


def wrote(owner: object) -> None:
    for writes in writes_of(running()):
        OpenTransaction.of(owner).wrote(writes)


def failed(owner: object, database: str, error: BaseException, driver_connection: Any) -> None:
    """Takes a statement's error, which may have cost the whole transaction."""
    if transaction := open_transactions.get(id(owner)):
        if database == "postgresql":
            # A statement that the driver refuses to send leaves the transaction as it was.
            status = getattr(getattr(driver_connection, "info", None), "transaction_status", None)
            if status is None or status == POSTGRES_ABORTED:
                transaction.aborted = True
            elif status != POSTGRES_OPEN:
                transaction.ended(False)
        elif database == "sqlite":
            if not getattr(driver_connection, "in_transaction", True):
                transaction.ended(False)
        elif database in ("mysql", "mariadb") and error.args[:1] == (_MYSQL_DEADLOCK,):
            transaction.ended(False)


def ended(owner: object, *, committed: bool) -> None:
    if transaction := open_transactions.get(id(owner)):
        transaction.ended(committed)
