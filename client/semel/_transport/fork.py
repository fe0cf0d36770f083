"""Carries the client's threads and channels through fork."""

import os
import threading
import weakref
from typing import Protocol


class Resident(Protocol):
    """Something with threads inside gRPC: a client's session."""

    def pause(self) -> None:
        """Returns once no thread is inside gRPC, and keeps it so."""

    def resume(self) -> None: ...

    def forked(self) -> None:
        """Forgets the parent's threads, calls and leases."""

    def drain(self) -> None:
        """Waits a bounded time for the Claims and other calls that are on their way."""

    def finish(self, since: float) -> None:
        """Waits for what is unrecorded, for a bounded time from `since`, then leaves gRPC."""


_residents: weakref.WeakSet[Resident] = weakref.WeakSet()
lock = threading.RLock()
"""Held across a fork. Take it to set up anything that a child must not find half made."""


def register(resident: Resident) -> None:
    with lock:
        _residents.add(resident)


def residents() -> list[Resident]:
    with lock:
        return list(_residents)


def _before_fork() -> None:
    # gRPC skips its own fork handlers if any thread is inside it, and the child then crashes or
    # hangs on its first call.
    lock.acquire()
    for resident in _residents:
        resident.pause()


def _in_parent() -> None:
    for resident in _residents:
        resident.resume()
    lock.release()


def _in_child() -> None:
    for resident in _residents:
        resident.forked()
    lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
