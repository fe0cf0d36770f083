"""What became of one attempt's database writes, and which ending that allows."""

from collections.abc import Callable
from typing import Any

from semel._attempt.current import Activity
from semel._attempt.ending import ROLLED_BACK, Ending

Wait = Callable[[float], None]
"""Blocks until an ending is recorded, for so many seconds at most."""


class Writes:
    """One attempt's writes. Their open transactions keep it up to date."""

    committed = False
    """Some have committed."""
    last_rollback = 0
    """When some were last rolled back, for whatever reason, by `transactions.clock`."""
    undone = False
    """Some were rolled back in silence, or by the caller."""
    commit_failed = False
    """A commit has failed, and the work has not made up for it with another."""
    answered = False
    """The work gave its answer while those that are open were uncommitted."""
    unseen: Exception | None = None
    """What stopped a watcher from following one of the work's statements."""
    then: Callable[[], Wait | None] | None = None
    """Records the ending that waits for the open transactions."""
    needs_all = True
    """That ending is a success, so one rollback decides it."""

    def __init__(self) -> None:
        self.transactions: set[Any] = set()
        self.unflushed: dict[int, Callable[[], None]] = {}
        """For each ORM session, what adds the changes that it has not yet sent to the list."""

    def any_open(self) -> bool:
        """Called as the work ends, when what a session has not sent counts too."""
        while self.unflushed:
            try:
                self.unflushed.popitem()[1]()
            except Exception as error:
                self.unseen = error
        return bool(self.transactions)

    @property
    def doubt(self) -> str | None:
        """Why no success may stand on them."""
        self.any_open()
        if self.unseen:
            return f"Semel could not follow its database transaction ({self.unseen!r})"
        if self.commit_failed:
            return "its commit failed"
        return "its writes were rolled back" if self.undone else None

    def allow(self, ending: Ending) -> Ending:
        """A final error stands whether or not its writes are rolled back, as they usually are."""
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
            # In one step, since the work's threads may race to make it.
            found.append(activity.writes or vars(activity).setdefault("writes", Writes()))
        activity = activity.outer
    return found
