"""Tracks the open transactions that attempts have written in, for every database library."""

import asyncio
import itertools
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, Literal

from semel._attempt.commits.statements import CALL, COMMIT, SqlStep
from semel._attempt.commits.writes import Wait, Writes, writes_of
from semel._attempt.current import running

log = logging.getLogger("semel")

End = Literal["commit", "rollback", "silent rollback", "failed commit"]

# A blocking commit waits this long for Semel, since the process may exit or freeze right after.
_RECORDING_SECONDS = 2.0
_MYSQL_DEADLOCK = 1213
POSTGRES_OPEN, POSTGRES_ABORTED = 2, 3
"""Two of libpq's transaction statuses."""

# Reentrant, because the garbage collector can drop a connection at any point.
_lock = threading.RLock()
clock = itertools.count(1)
open_transactions: dict[int, "OpenTransaction"] = {}
"""By the id of the connection or session."""
in_django_tests: set[int] = set()
"""The ids of libpq's connections under a Django TestCase, which only Django's watcher can judge."""
on_start: list[Callable[[Collection[object]], None]] = []
"""The watchers' callbacks for the start of work. Each takes the call's arguments."""


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    open_transactions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)


class OpenTransaction:
    """Tracks one transaction from an attempt's first write to its end.

    Its library's watcher reports what happens to it.

    It never refers to its connection, so that one that is dropped ends it as a rollback.
    """

    aborted = False
    """A statement has failed, and Postgres would turn a COMMIT into a rollback."""
    emptied = False
    """SQLite or MySQL has rolled the transaction back for an error, which a COMMIT would hide."""
    rollback_asked = False
    """The work has asked Django to roll back the block that it is in."""
    silent = False
    """The rollback under way raises nothing, so the work will take it for a commit."""
    mappers: frozenset[Any] = frozenset()
    """For an ORM session: the kinds of object that it has yet to send."""

    def __init__(self, owner: object) -> None:
        self._id = id(owner)
        self.spans: dict[Writes, tuple[int, int]] = {}
        """When each attempt first and last wrote, by `clock`."""
        self._savepoints: list[tuple[str, int]] = []
        self._finalizer = weakref.finalize(owner, self.ended, "rollback", wait=False)
        self._finalizer.atexit = False

    def add(self, writes: Writes) -> None:
        now = next(clock)
        self.spans[writes] = self.spans.get(writes, (now,))[0], now
        writes.transactions.add(self)

    def apply(self, step: SqlStep) -> None:
        """Applies a COMMIT, a ROLLBACK or a savepoint statement."""
        if step.kind == "savepoint":
            self._savepoints.append((step.savepoint, next(clock)))
        elif step.kind in ("commit", "rollback"):
            self.ended(step.kind)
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
                self._settle("rollback", since=made)

    def ended(self, end: End, *, wait: bool = True) -> None:
        self._finalizer.detach()
        if open_transactions.get(self._id) is self:
            del open_transactions[self._id]
        if end == "commit" and (self.aborted or self.emptied):
            end = "silent rollback"
        self._settle(end, wait=wait)

    def _settle(self, end: End, *, since: int = 0, wait: bool = True) -> None:
        """Tells each attempt what became of its writes, and records the endings that it decides."""
        decided = []
        with _lock:
            for writes, (first, last) in list(self.spans.items()):
                if last < since:
                    continue
                if first < since:
                    self.spans[writes] = first, since - 1
                else:
                    self.spans.pop(writes, None)
                    writes.transactions.discard(self)
                self._tell(writes, end)
                if writes.then and (
                    not writes.transactions or (writes.undone and writes.needs_all)
                ):
                    decided.append(writes.then)
                    writes.then = None
        waits = [record() for record in decided]
        if wait and waits and asyncio._get_running_loop() is None:
            deadline = time.monotonic() + _RECORDING_SECONDS
            for block in filter(None, waits):
                block(max(0.0, deadline - time.monotonic()))

    def _tell(self, writes: Writes, end: End) -> None:
        """Updates one attempt's `Writes` with the commit or rollback of its writes here."""
        if end == "commit":
            if not self.mappers:  # A session's commit only hands its changes to a connection.
                writes.committed, writes.commit_failed = True, False
        else:
            # An answer that the work has already given cannot reflect a later error.
            too_late = writes.answered and (
                end == "failed commit" or isinstance(sys.exception(), Exception)
            )
            writes.undone |= (
                too_late or self.silent or end == "silent rollback" or bool(writes.then)
            )
            writes.commit_failed |= end == "failed commit"
            writes.last_rollback = next(clock)
        writes.answered &= bool(writes.transactions)


def wrote(owner: object, writers: Collection[Writes]) -> None:
    """Notes that these attempts have written in the transaction of `owner`.

    The owner is a connection or a session.
    """
    with _lock:
        if writers and id(owner) not in open_transactions:
            open_transactions[id(owner)] = OpenTransaction(owner)
        for writes in writers:
            open_transactions[id(owner)].add(writes)


def share(writes: Writes, others: Collection[Writes]) -> None:
    """Makes `others` depend on every transaction that `writes` has open."""
    with _lock:
        for transaction, other in itertools.product(writes.transactions, others):
            transaction.add(other)


def await_commit(writes: Writes, then: Callable[[], Wait | None]) -> bool:
    """Arranges to call `then` once the open transactions have decided the writes' fate.

    Returns False if none is open.
    """
    with _lock:
        writes.then = then if writes.transactions else None
        return writes.then is not None


def observer(observe: Callable[..., None]) -> Callable[..., None]:
    """Decorates a watcher's function so that its errors never reach the application.

    The function's first argument is the connection or session.
    """

    @wraps(observe)
    def guarded(owner: object, *args: Any) -> None:
        try:
            observe(owner, *args)
        except Exception as error:  # The application's SQL goes on, but no success may stand on it.
            log.error("Semel could not follow a database transaction", exc_info=error)
            for writes in writes_of(running()):
                writes.unseen = error
            ended(owner, "silent rollback")

    return guarded


def watching(owner: object) -> bool:
    """Whether a statement on this connection needs watching.

    This check is the only cost to any other statement.
    """
    activity = running()
    while activity is not None and not activity.collects_writes:
        activity = activity.outer
    return activity is not None or id(owner) in open_transactions


def changed_rows(cursor: Any, database: str, many: bool) -> int:
    """The driver's row count, or -1 where it may cover only one batch or the rows read so far."""
    return -1 if many or (database == "sqlite" and cursor.description) else int(cursor.rowcount)


def executed(
    owner: object, database: str, steps: tuple[SqlStep, ...], in_transaction: bool
) -> None:
    """Records the effects of SQL that succeeded on the connection `owner`."""
    if COMMIT not in steps and (transaction := open_transactions.get(id(owner))):
        transaction.aborted = False  # An aborted transaction accepts no other statement.
    for step in steps:
        if step is CALL and database == "sqlite":  # It has no stored functions.
            continue
        if step.kind not in ("write", "change", "call"):
            if transaction := open_transactions.get(id(owner)):
                transaction.apply(step)
        elif in_transaction:
            wrote(owner, writes_of(running()))
        else:
            for writes in writes_of(running()):
                writes.committed = True


@observer
def failed(owner: object, database: str, error: BaseException, driver_connection: Any) -> None:
    """Records a statement's error, which may have aborted or ended its transaction."""
    if transaction := open_transactions.get(id(owner)):
        if database == "postgresql":
            # A statement that the driver refuses to send leaves the transaction as it was.
            status = getattr(getattr(driver_connection, "info", None), "transaction_status", None)
            if status is None or status == POSTGRES_ABORTED:
                transaction.aborted = True
            elif status != POSTGRES_OPEN:  # It was a COMMIT, or the connection is broken.
                transaction.ended("failed commit")
        elif database == "sqlite":
            transaction.emptied |= not getattr(driver_connection, "in_transaction", True)
        elif database in ("mysql", "mariadb"):
            transaction.emptied |= error.args[:1] == (_MYSQL_DEADLOCK,)


def ended(owner: object, end: End) -> None:
    if transaction := open_transactions.get(id(owner)):
        transaction.ended(end)
