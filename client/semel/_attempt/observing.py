"""Attempts under `enforce=False`, which count what Semel would answer and always run the work."""

import logging
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from semel._attempt.claims import is_grant
from semel._attempt.current import Activity, running
from semel._attempt.ending import NEVER_STARTED, Ending
from semel._attempt.grant import Grant
from semel._attempt.lifecycle import Lifecycle
from semel._attempt.options import AttemptOptions
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._attempt.uncommitted import await_commit
from semel._attempt.waiting import wait_at_most
from semel._transport.call import Call
from semel._transport.session import BaseClient
from semel._transport.sync_async import Driver
from semel._values.fingerprints import Fingerprints
from semel.errors import InvalidArgumentError, SemelError
from semel.model import Result
from semel.v1 import idempotency_pb2 as pb

log = logging.getLogger("semel")

Observation = Literal[
    "first",
    "replay",
    "in_progress",
    "mismatch",
    "expired",
    "held",
    "invalid",
    "unavailable",
    "no_key",
]

# Long enough for a healthy Claim to come before the work, so that a replica that already
# enforces sees the key in progress.
_CLAIM_PATIENCE_SECONDS = 0.05
_OBSERVATIONS: dict[int, Observation] = {
    pb.OUTCOME_ACQUIRED: "first",
    pb.OUTCOME_REPLAY: "replay",
    pb.OUTCOME_IN_PROGRESS: "in_progress",
    pb.OUTCOME_MISMATCH: "mismatch",
    pb.OUTCOME_EXPIRED: "expired",
    pb.OUTCOME_HELD: "held",
}

_counts: Counter[tuple[str, Observation]] = Counter()
_counting = threading.RLock()


def observed() -> dict[str, dict[Observation, int]]:
    """Counts, for each operation, what this process would have answered under `enforce=False`.

    "no_key" counts the requests that lacked the field that `key=` names, even when enforcing.
    """
    by_operation: dict[str, dict[Observation, int]] = {}
    for (operation, observation), number in dict(_counts).items():
        by_operation.setdefault(operation, {})[observation] = number
    return by_operation


def count(options: AttemptOptions, observation: Observation, detail: object) -> None:
    """Notes what enforcing would have done. `detail` is logged, so it must be safe to log."""
    with _counting:
        _counts[options.operation or "", observation] += 1
    if observation != "first":
        log.info("Observing %s: %s (%s)", options.operation, observation, detail)


def new_attempt(
    client: BaseClient,
    driver: Driver,
    options: AttemptOptions,
    scope: str,
    key: str,
    fingerprints: Fingerprints,
) -> Lifecycle:
    """Makes the attempt that the options ask for. `scope` is the wire scope."""
    kind = Lifecycle if options.enforce else ObservingAttempt
    return kind(driver, client._session(), options, scope, key, fingerprints)


def unnamed_attempt(
    client: BaseClient, driver: Driver, options: AttemptOptions, error: Exception
) -> "ObservingAttempt":
    """The attempt for a call that gives no usable key or payload. Enforcing raises the error."""
    if options.enforce:
        raise error
    count(options, "invalid", type(error).__name__)
    attempt = ObservingAttempt(
        driver, client._session(), options, "", str(uuid.uuid4()), Fingerprints("")
    )
    attempt.named = False
    return attempt


class ObservingAttempt(Lifecycle):
    """An attempt whose work always runs, as if it were the first, and whose steps never raise.

    Its Claim and its ending go on behind the work. If the key was granted, the result is stored,
    so that it replays once the helper enforces.
    """

    protected = False
    attempt = 1
    named = True
    _claim: Call[None] | None = None

    @property
    def granted(self) -> bool:
        return True

    @property
    def lease_lost(self) -> bool:
        return False

    def start(self) -> Call[None] | None:
        """Sends the Claim without waiting for its answer. Returns the call, if one was sent."""
        if (outer := running()) is not None:
            outer.acted()
        if not self.named:
            self.outer = outer
            return None
        try:
            call = self._claim = self.claim_call()
        except SemelError as error:
            count(self.options, "invalid", error)
            return None
        assert call is not None
        call.then = (partial(self._answered, call),)
        self._session.transport.start([call])
        return call

    async def claim(self) -> None:
        if (call := self.start()) is None:
            return
        try:
            await wait_at_most(self.driver, self._session.transport, call, _CLAIM_PATIENCE_SECONDS)
        except BaseException:
            self.end_later(NEVER_STARTED)
            raise

    def _answered(self, claim: Call[None]) -> None:
        if claim.error is not None:
            invalid = isinstance(claim.error, InvalidArgumentError)
            count(self.options, "invalid" if invalid else "unavailable", claim.error)
            return
        self._keep_early(claim)
        observation = _OBSERVATIONS.get(claim.response.outcome, "unavailable")
        if claim.response.previous_unknown and self.options.on_unknown == "hold":
            observation = "held"
        count(self.options, observation, self.name)

    async def find_earlier(
        self,
        adopt: Callable[[], Any] | None,
        reconcile: Callable[[], Any] | None,
        *,
        returns_none: bool = False,
    ) -> Any:
        return NOTHING_HAPPENED

    def _unfinished(self, problem: Exception, value: object = None) -> None:
        count(self.options, "invalid", problem)
        self.end_later(Ending("unknown", message="the work was unfinished"))

    async def save_checkpoint(self, driver: Driver, value: object) -> None:
        self.acted()
        await Activity.save_checkpoint(self, driver, value)

    async def end(self, ending: Ending, *, briefly: bool = False) -> None:
        self.end_later(ending)

    async def end_within(self, ending: Ending, seconds: float) -> None:
        self.end_later(ending)

    async def recorded(self) -> None:
        return None

    def end_later(self, ending: Ending, along: Sequence[Call[None]] = ()) -> None:
        if along:
            self._session.transport.start(along)
        ended, self.ended = self.ended, True
        self.collects_writes = False
        if ended or self._claim is None:
            return
        self.arguments = ()
        now = ending if self.writes is None else await_commit(self, ending, self._finish)
        if now is not None:
            self._finish(now)

    def _finish(self, ending: Ending) -> None:
        assert self._claim is not None
        self._session.transport.when_done(self._claim, partial(self._record, self._claim, ending))

    def _record(self, claim: Call[None], ending: Ending) -> None:
        if is_grant(claim):
            grant = self._grant or Grant(self._session, self.scope, self.key, claim)
            try:
                call = grant.call_for(ending)
            except SemelError:  # Its result cannot be sent.
                call = grant.call_for(Ending(None, Result(omitted=True)))
            grant.send_later(call)
