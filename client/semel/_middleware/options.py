"""The options that every front door takes, and how each ends an attempt."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypedDict, TypeVar

from semel import AsyncAttempt, Attempt, Result, SemelError, wire_scope
from semel._attempt.options import Policy
from semel._attempt.reconciled import Reconciled
from semel._middleware.accounts import account_scope
from semel._middleware.refusals import log
from semel.fingerprint import parse_pointers

T = TypeVar("T")
Verdict = Literal["store", "retryable", "unknown"]

# How long work may go on after its client has left, so that the retry finds a result. Without a
# bound, an endless stream would keep its key and its worker for ever.
GRACE_SECONDS = 60.0


class Grace:
    """Counts the time for which a client's leaving is hidden from the app."""

    over = False
    """The app has been told, so it may end early with an answer that only looks whole."""
    _ends_at: float | None = None

    def client_left(self) -> float:
        """Note a disconnect, and return for how many more seconds to hide it."""
        if self._ends_at is None:
            self._ends_at = time.monotonic() + GRACE_SECONDS
        remaining = max(0.0, self._ends_at - time.monotonic())
        self.over = not remaining
        return remaining


class DoorOptions(TypedDict, total=False):
    on_unknown: Literal["retry", "hold"]
    operation: str
    required: bool
    ignore_fields: Sequence[str]
    lease: float | timedelta | None
    wait: float | timedelta


@dataclass(frozen=True, kw_only=True)
class Door:
    operation: str
    on_unknown: Literal["retry", "hold"] | None = None
    required: bool = False
    ignore_fields: Sequence[str] = ()
    lease: float | timedelta | None = None
    wait: float | timedelta = 0
    reconcile: object = None

    def __post_init__(self) -> None:
        if self.reconcile is not None and self.on_unknown is not None:
            raise TypeError("give on_unknown or reconcile, not both")
        if self.reconcile is None and self.on_unknown is None:
            raise TypeError(
                'on_unknown is required: "retry" if a request that may have taken effect is safe '
                'to run again, "hold" if it is not'
            )
        if self.on_unknown not in (None, "retry", "hold"):
            raise ValueError(f'on_unknown must be "retry" or "hold", not {self.on_unknown!r}')
        # A mistake in these stops the app at its start, and not at its first request.
        parse_pointers(self.ignore_fields)
        wire_scope(self.operation)
        Policy(self.on_unknown or "reconcile", self.lease, self.wait, (), ())

    def claim_options(self, account: object) -> dict[str, Any]:
        """Return the keywords of `once` for this account, or refuse a request without one."""
        return {
            "scope": account_scope(account),
            "on_unknown": self.on_unknown or "reconcile",
            "lease": self.lease,
            "wait": self.wait,
        }


@dataclass(frozen=True, slots=True)
class Ending:
    """How an attempt ends: completed if `failure` is None."""

    failure: Literal["retryable", "final", "unknown"] | None
    result: Result | None = None
    message: str = ""

    @classmethod
    def of(cls, verdict: Verdict, result: Result, *, failed: bool, message: str) -> "Ending":
        if verdict == "store":
            return cls("final", result, message) if failed else cls(None, result)
        if verdict in ("retryable", "unknown"):
            return cls(verdict, None, message)
        raise ValueError(
            f'classify must return "store", "retryable", "unknown" or None, not {verdict!r}'
        )

    def record(self, attempt: Attempt) -> None:
        """Tell Semel. The app has already acted, so its response goes out even if this fails."""
        try:
            if self.failure is None:
                attempt.complete(self.result or Result())
            else:
                attempt.fail(self.failure, self.result, self.message)
        except SemelError as error:
            log.error("a response was sent but not recorded: %s", error)

    async def record_async(self, attempt: AsyncAttempt) -> None:
        try:
            if self.failure is None:
                await attempt.complete(self.result or Result())
            else:
                await attempt.fail(self.failure, self.result, self.message)
        except SemelError as error:
            log.error("a response was sent but not recorded: %s", error)


def finding(value: T | Reconciled) -> T | None:
    """Return what `reconcile` found, or None if the app is to run. A missing return is an error."""
    if value is None:
        raise TypeError("reconcile returned None: return what it found or semel.NOTHING_HAPPENED")
    return None if isinstance(value, Reconciled) else value


def require_client(client: object, kind: type) -> None:
    if not isinstance(client, kind):
        raise TypeError(f"client must be a semel.{kind.__name__}, not {type(client).__name__}")


async def resolved(value: T | Awaitable[T]) -> T:
    """Return what a callback gave, whether it was sync or async."""
    return await value if inspect.isawaitable(value) else value


async def outlast_disconnect(task: "asyncio.Future[T]") -> T:
    """Await a task under a server that cancels its handler when the client leaves."""
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        try:
            await asyncio.wait_for(task, GRACE_SECONDS)
        except Exception:
            log.exception("a request did not finish after its client left")
        raise
