"""The caller's rules: which key an outbound call carries, and when it is sent again.

`semel.httpx` and `semel.outbound` translate their protocol's answers, and decide nothing.
"""

import hashlib
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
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


class SendOutcome(NamedTuple):
    """The outcome of sending a call once, in terms that HTTP and gRPC share."""

    succeeded: bool = False
    transient: bool = False
    """A timeout, a broken connection, or a status that stands for one."""
    problem: str = ""
    """The name of the callee's refusal, if Semel made it."""
    replayed: bool = False
    retry_after: float = 0.0


@dataclass
class _KeyUse:
    """Remembers which call took a key that Semel chose. Only that call may use the key again."""

    endpoint: str
    content_digest: bytes
    sending: bool = False
    succeeded: bool = False


_uses_lock = threading.Lock()
_uses_in_work: WeakKeyDictionary[Activity, dict[str, _KeyUse]] = WeakKeyDictionary()


class JournalBlock:
    """One `KeyJournal.sending` block: its entry's key, and what became of the call that took it."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.uses: dict[str, _KeyUse] = {}
        self.open = True

    @property
    def succeeded(self) -> bool:
        return self.key in self.uses and self.uses[self.key].succeeded


journal_block: ContextVar[JournalBlock | None] = ContextVar("semel.journal_block", default=None)


def enclosing_work() -> Activity | None:
    """The innermost running work that has a key."""
    activity = running()
    while isinstance(activity, Unprotected):
        activity = activity.outer
    return activity


class OutboundPolicy:
    """The checked options of one outbound transport or interceptor, which starts its calls."""

    def __init__(self, retry_for: Span, when: Callable[[Any], bool] | None) -> None:
        if when is not None and not callable(when):
            raise TypeError("when= must be a function that says whether a call needs a key")
        self._retry_for = wire.seconds("retry_for", retry_for)
        self._when = when

    def covers(self, subject: object) -> bool:
        return self._when is None or bool(self._when(subject))

    @contextmanager
    def call(
        self, endpoint: str, content: Callable[[], bytes], given_key: str | None
    ) -> Iterator["LogicalCall"]:
        """Chooses a call's key, and spans all of its sends.

        `given_key` is a key that the application put on the call.
        """
        key, use = _take_key(endpoint, content, given_key)
        call = LogicalCall(key, self._retry_for)
        try:
            yield call
        finally:
            if use is not None:
                use.succeeded |= call.succeeded
                use.sending = False


class LogicalCall:
    """One outbound call across all of its retries: its key, its back-off and its deadline."""

    def __init__(self, key: str, retry_for: float) -> None:
        self.key = key
        self.succeeded = False
        self._retry_for = retry_for
        self._gives_up_at: float | None = None
        self._pause = _FIRST_PAUSE

    def pause_after(self, outcome: SendOutcome) -> float | None:
        """The seconds to wait before sending again, or None if the caller gets this outcome."""
        self.succeeded = outcome.succeeded
        if outcome.replayed or outcome.problem in _LASTING_PROBLEMS:
            return None
        if not outcome.transient and outcome.problem != _IN_PROGRESS:
            return None
        now = time.monotonic()
        # From the first failure, since the callee may have renewed its lease until then.
        if self._gives_up_at is None:
            self._gives_up_at = now + self._retry_for
        left = self._gives_up_at - now
        if left <= 0 or outcome.retry_after > left:
            return None
        pause = max(outcome.retry_after, self._pause * random.uniform(0.5, 1))
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        return min(pause, left)


def _take_key(
    endpoint: str, content: Callable[[], bytes], given: str | None
) -> tuple[str, _KeyUse | None]:
    """Returns the call's key, and where its progress is noted.

    Within work a key comes from the endpoint alone. A count of calls would slip when a later
    attempt skips a step, and a digest of the body would change with a timestamp: either way a
    repeat would go out under another key. So a second call to one endpoint needs its own.
    """
    work, block = enclosing_work(), journal_block.get()
    if work is not None:
        key, uses = Work(work).downstream_key(endpoint), _uses_in_work.setdefault(work, {})
        advice = 'semel.current().downstream_key("a step"), or leave reads out with when='
    elif block is not None and block.open:
        key, uses = block.key, block.uses
        advice = "a sending() block for each call"
    else:
        return (str(uuid.uuid4()) if given is None else given), None
    if given is not None and given != key:
        return given, uses.get(given)  # A redirect carries the key of another endpoint.
    new = _KeyUse(endpoint, hashlib.sha256(content()).digest())
    with _uses_lock:
        use = uses.setdefault(key, new)
        if given is None and use != new:
            raise InvalidArgumentError(
                f"the key for {endpoint} went with an earlier call to {use.endpoint}, whose answer "
                f"this call would get. Give it a key of its own, from {advice}"
            )
        use.sending = True
    return key, use
