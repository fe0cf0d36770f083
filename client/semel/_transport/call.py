"""One operation on its way to the service, and when to send it again. No I/O."""

import asyncio
import random
import sys
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import grpc

from semel import limits
from semel.errors import InvalidArgumentError, LeaseLostError, SemelError, UnavailableError
from semel.v1 import idempotency_pb2 as pb

T = TypeVar("T")

# A try that takes longer is taken for a stalled replica. Each timeout doubles the next bound,
# so that a service that is merely slow still gets to answer.
TRY_SECONDS = 2.0
# A wait is cut into slices for the same reason.
_WAIT_SLICE = 2.0
_WAIT_SPACING = 0.05
_FIRST_BACKOFF = 0.02
_LAST_BACKOFF = 1.0
# The tags and lengths around an operation on a stream, with its id, its time limit and its wait.
_FRAMING_BYTES = 64


class Call(Generic[T]):
    """One operation, over all its tries. A helper makes it, and the transport sees it through.

    `method` is its field in `pb.Operation`. `parse` turns the response into a T.
    """

    response: Any = None
    error: SemelError | None = None
    trace: tuple[str, ...] = ()
    done = False
    sent_at = 0.0
    # When the try that is out counts as lost.
    overdue_at = 0.0
    # Its key was in progress, so its tries wait at the server. The first one never does.
    waiting = False
    try_seconds = TRY_SECONDS
    backoff = _FIRST_BACKOFF
    # Who to tell when it is done. `then` runs on whichever thread finishes the call.
    future: asyncio.Future[None] | None = None
    then: tuple[Callable[[], object], ...] = ()
    # Some try may have been applied without its answer being heard.
    unheard = False
    # Takes such a call once it is done.
    if_unheard: Callable[["Call[Any]"], object] | None = None
    # The client sends it for itself. Closing does not drain such a call, and gives it up.
    background = False
    # It is sent again after any error that may pass, and not only while Semel is unavailable.
    persistent = False

    def __init__(
        self, method: str, request: Any, parse: Callable[[Any], T], timeout: float, wait: float = 0
    ) -> None:
        self.method = method
        self.request = request
        self.parse = parse
        self.data: bytes = request.SerializeToString()
        self.size = len(self.data) + _FRAMING_BYTES
        if "opentelemetry.trace" in sys.modules:
            self.trace = _trace()
            self.size += sum(map(len, self.trace))
        if self.size > limits.BATCH_BYTES:
            raise InvalidArgumentError(f"a {method} request may take 4 MiB at most")
        self.timeout = timeout
        self.wait = wait
        self.restart_clock(time.monotonic())

    def again(self, timeout: float) -> "Call[T]":
        """A persistent call with the same request."""
        fresh = Call(self.method, self.request, self.parse, timeout)
        fresh.data, fresh.size, fresh.trace = self.data, self.size, self.trace
        fresh.background = fresh.persistent = True
        return fresh

    def restart_clock(self, now: float) -> None:
        self.wait_until = now + self.wait
        self.deadline = now + self.timeout  # The wait is added once there is something to wait for.

    def shorten(self, timeout: float) -> None:
        self.timeout = min(self.timeout, timeout)
        self.restart_clock(time.monotonic())

    def stop_waiting(self) -> None:
        """The caller has gone, so the next answer is the last."""
        self.wait_until = 0.0

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return self.parse(self.response)

    def begin_try(self, now: float) -> float:
        """Returns the seconds that this try may take."""
        seconds = self.try_seconds
        if self.waiting:
            wait = max(0.0, min(self.wait_until - now, _WAIT_SLICE))
            self.request.wait.FromNanoseconds(int(wait * 1e9))
            self.data = self.request.SerializeToString()
            seconds += wait
        self.sent_at = now
        self.overdue_at = ends = min(now + seconds, self.deadline)
        return ends - now

    def answered(self, response: Any, now: float) -> float | None:
        """Takes an answer. Returns when to ask again, or None if this one is the last."""
        self.response = response
        self.error = None
        if now < self.wait_until and self._busy(response):
            due = self.sent_at + _WAIT_SPACING if self.waiting else now
            self.waiting = True
            self.deadline = self.wait_until + self.timeout
            return min(due, self.wait_until)
        if self.waiting:
            self.sent_at = now  # A lease granted after a wait began just now.
        return None

    def refused(self, error: SemelError, now: float) -> float | None:
        """Takes an error. Returns when to send again, or None if the error stands."""
        if not (isinstance(error, UnavailableError) or (self.persistent and may_pass(error))):
            self.error = error
            return None
        timed_out = error.code is grpc.StatusCode.DEADLINE_EXCEEDED
        if self.error is None or not timed_out:
            self.error = error  # A last try cut short by the deadline says less than a refusal.
        if timed_out and now - self.sent_at >= self.try_seconds * 0.9:
            self.try_seconds *= 2
        due = now
        if not timed_out:
            # The last pause shrinks, so that there is still a try near the deadline.
            pause = self.backoff * random.uniform(0.5, 1.0)
            due += min(pause, max((self.deadline - now) / 2, _FIRST_BACKOFF))
            self.backoff = min(self.backoff * 2, _LAST_BACKOFF)
        if due < self.deadline:
            return due
        self.give_up()
        return None

    def give_up(self) -> None:
        last = self.error
        cause = f": {last}" if last else ""
        self.error = UnavailableError(
            f"Semel did not answer the {self.method} within {self.timeout:g} s{cause}"
        )
        self.error.code = last.code if last else grpc.StatusCode.DEADLINE_EXCEEDED
        if last:
            self.error.reason = last.reason

    def _busy(self, response: Any) -> bool:
        if self.method == "claim":
            return bool(response.outcome == pb.OUTCOME_IN_PROGRESS)
        return bool(response.state == pb.STATE_STARTED)


def may_pass(error: SemelError) -> bool:
    """Whether the same request may succeed later, as once a token or a namespace is back."""
    final = isinstance(error, LeaseLostError | InvalidArgumentError)
    return not final and error.reason != "CORRUPT_RECORD"


def may_have_applied(error: SemelError) -> bool:
    """Whether the try that got this error may have changed the record all the same."""
    if isinstance(error, UnavailableError):
        return error.reason not in ("OVERLOADED", "STORE_LOST_WRITES")
    return error.reason == "INTERNAL"


def _trace() -> tuple[str, ...]:
    """The active span's `traceparent` and `tracestate`."""
    trace = sys.modules["opentelemetry.trace"]
    # Another thread may be halfway through importing it.
    if not hasattr(trace, "get_current_span"):
        return ()
    span = trace.get_current_span().get_span_context()
    if not span.is_valid:
        return ()
    parent = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return parent, span.trace_state.to_header()
