"""The caller's rules: which key an outbound call carries, and when it is sent again.

`semel.httpx` and `semel.outbound` translate their protocol's answers, and decide nothing.
"""

import enum
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from semel._attempt.current import Activity, Unprotected, Work, running
from semel._transport import wire
from semel.errors import InvalidArgumentError
from semel.model import Span

RETRY_FOR = 90.0
"""Three default leases: time for a dead callee's lease to lapse, and for its work to run again."""
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 4.0
_IN_PROGRESS = "in-progress"
_LASTING_PROBLEMS = frozenset({"held", "mismatch", "expired"})


class Answer(NamedTuple):
    """What one send came to, in terms that HTTP and gRPC share."""

    succeeded: bool = False
    transient: bool = False
    """A timeout, a broken connection, or a status that stands for one."""
    problem: str = ""
    """The name of the callee's refusal, if Semel made it."""
    replayed: bool = False
    retry_after: float = 0.0


class _Progress(enum.Enum):
    SENDING = enum.auto()
    FAILED = enum.auto()
    SUCCEEDED = enum.auto()


_progress_lock = threading.Lock()
_progress_in_work: WeakKeyDictionary[Activity, dict[str, _Progress]] = WeakKeyDictionary()


class JournalBlock:
    """One `KeyJournal.sending` block: its entry's key, and what became of the call that took it."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.endpoint: str | None = None
        self.progress: dict[str, _Progress] = {}
        self.open = True

    @property
    def succeeded(self) -> bool:
        return self.progress.get(self.key) is _Progress.SUCCEEDED


journal_block: ContextVar[JournalBlock | None] = ContextVar("semel.journal_block", default=None)


def enclosing_work() -> Activity | None:
    """The innermost running work that has a key."""
    activity = running()
    while isinstance(activity, Unprotected):
        activity = activity.outer
    return activity


class Sender:
    """The options of one transport or interceptor, checked when it is made."""

    def __init__(self, retry_for: Span, when: Callable[[Any], bool] | None) -> None:
        if when is not None and not callable(when):
            raise TypeError("when= must be a function that says whether a call needs a key")
        self._retry_for = wire.seconds("retry_for", retry_for)
        self._when = when

    def covers(self, subject: object) -> bool:
        return self._when is None or bool(self._when(subject))

    @contextmanager
    def call(self, endpoint: str, given_key: str | None) -> Iterator["LogicalCall"]:
        """Spans all the sends of one call. `given_key` is a key that its maker put on it."""
        key, progress = _take_key(endpoint, given_key)
        call = LogicalCall(key, self._retry_for)
        try:
            yield call
        finally:
            progress[key] = _Progress.SUCCEEDED if call.succeeded else _Progress.FAILED


class LogicalCall:
    """One call, however often it is sent."""

    def __init__(self, key: str, retry_for: float) -> None:
        self.key = key
        self.succeeded = False
        self._retry_for = retry_for
        self._gives_up_at: float | None = None
        self._pause = _FIRST_PAUSE

    def pause_after(self, answer: Answer) -> float | None:
        """The seconds to wait before sending again, or None if this answer is the caller's."""
        self.succeeded = answer.succeeded
        if answer.replayed or answer.problem in _LASTING_PROBLEMS:
            return None
        if not answer.transient and answer.problem != _IN_PROGRESS:
            return None
        now = time.monotonic()
        # From the first failure, since the callee may have renewed its lease until then.
        if self._gives_up_at is None:
            self._gives_up_at = now + self._retry_for
        left = self._gives_up_at - now
        if left <= 0 or answer.retry_after > left:
            return None
        pause = max(answer.retry_after, self._pause * random.uniform(0.5, 1))
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        return min(pause, left)


def _take_key(endpoint: str, given: str | None) -> tuple[str, dict[str, _Progress]]:
    """Returns the call's key, and where its progress is noted.

    Within work a key comes from the endpoint alone. A count of calls would slip when a later
    attempt skips a step, and a digest of the body would change with a timestamp: either way a
    repeat would go out under another key. So a second call to one endpoint needs its own.
    """
    work, block = enclosing_work(), journal_block.get()
    with _progress_lock:
        if work is not None:
            work.acted()
            progress = _progress_in_work.setdefault(work, {})
            if given is not None:
                return given, progress
            key = Work(work).downstream_key(endpoint)
            if progress.get(key, _Progress.FAILED) is not _Progress.FAILED:
                raise InvalidArgumentError(
                    f"this work has already called {endpoint}, and a second call would get the "
                    "first one's answer. Give each a key of its own, from "
                    'semel.current().downstream_key("a step"), or leave reads out with when='
                )
        elif block is not None and block.open and given in (None, block.key):
            key, progress = block.key, block.progress
            taken = progress.get(key, _Progress.FAILED) is not _Progress.FAILED
            if given is None and (taken or block.endpoint not in (None, endpoint)):
                raise InvalidArgumentError(
                    f"this journal entry's key went to {block.endpoint}, so the call to "
                    f"{endpoint} needs a block, or a key, of its own"
                )
            block.endpoint = endpoint
        else:
            return (str(uuid.uuid4()) if given is None else given), {}
        progress[key] = _Progress.SENDING
        return key, progress
