"""Refuses overlapping calls on one connection or session.

Calls may nest on one handle. If they overlapped, each could commit or undo the other.
"""

import threading

from semel._attempt.current import Activity
from semel.errors import ReceiptError

# The work that has a transaction on each handle, outermost first.
_users: dict[int, list[Activity]] = {}
_lock = threading.RLock()


def take(handle: object, work: Activity) -> None:
    with _lock:
        users = _users.setdefault(id(handle), [])
        outer: Activity | None = work
        while users and outer is not users[-1]:
            if outer is None:
                raise ReceiptError(
                    "another call is using this connection or session: give each thread or "
                    "task its own"
                )
            outer = outer.outer
        users.append(work)


def give_back(handle: object, work: Activity) -> None:
    with _lock:
        users = _users[id(handle)]
        users.remove(work)
        if not users:
            del _users[id(handle)]
