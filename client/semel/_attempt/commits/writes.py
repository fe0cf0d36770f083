"""What became of one attempt's database writes, and which ending that allows."""

from collections.abc import Callable
from typing import Any

from semel._attempt.current import Activity
from semel._attempt.ending import ROLLED_BACK, Ending

Wait = Callable[[float], None]
"""Blocks until an ending is recorded, for so many seconds at most."""


class Writes:
    """The state of one attempt's database writes, which each `OpenTransaction` keeps up to date."""

    committed = False
    """Some of the writes have committed."""
    last_rollback = 0
    """When any of the writes were last rolled back, for any reason, by `transactions.clock`."""
    undone = False
    """Some of the writes were rolled back silently, or by the work's caller."""
    commit_failed = False
    """A commit has failed, and the work has not made up for it with another."""
    answered = False
    """The work gave its answer while the open writes were still uncommitted."""
    unseen: Exception | None = None
    """The error that stopped a watcher from following one of the work's statements."""
    then: Callable[[], Wait | None] | None = None
    """Records the ending that waits for the open transactions."""
    needs_all = True
    """The waiting ending is a success, so a single rollback decides it."""

    def __init__(self) -> None:
        self.transactions: set[Any] = set()
        self.unflushed: dict[int, Callable[[], None]] = {}
        """For each ORM session, a function that adds its unflushed changes to `transactions`."""

    def any_open(self) -> bool:
        """Whether any write is uncommitted, counting the changes that a session has not flushed.

        Call it only as the work ends.
        """
        while self.unflushed:
            try:
                self.unflushed.popitem()[1]()
            except Exception as error:
                self.unseen = error
        return bool(self.transactions)

    @property
    def doubt(self) -> str | None:
        """The reason why a success must not be recorded for these writes, or None."""
        self.any_open()
        if self.unseen:
            return f"Semel could not follow its database transaction ({self.unseen!r})"
        if self.commit_failed:
            return "its commit failed"
        return "its writes were rolled back" if self.undone else None

    def allow(self, ending: Ending) -> Ending:
        """Returns the ending to record, given what became of the writes.

        A final error stands whether or not its writes are rolled back, as they usually are.
        """
        if ending.failure is None:
            return ROLLED_BACK if self.doubt else ending
        if ending.if_committed is None:
            return ending
        if self.committed:
            return ending.if_committed
        return ROLLED_BACK if self.unseen or self.commit_failed else ending


def writes_of(activity: Activity | None) -> list[Writes]:
    """The writes of the active attempts, from this one outwards."""
    found = []
    while activity is not None:
        if activity.active and activity.collects_writes:
            # `setdefault` is atomic, and the work's threads may race to make the Writes.
            found.append(activity.writes or vars(activity).setdefault("writes", Writes()))
        activity = activity.outer
    return found
