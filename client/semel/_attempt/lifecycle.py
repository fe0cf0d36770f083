"""One attempt at an operation: claim it, keep its lease, and end it."""

import logging
import sys
from contextlib import suppress
from functools import partial

from semel import limits
from semel._attempt.current import Work, renewal
from semel._attempt.options import Policy
from semel._transport import wire
from semel._transport.call import Call
from semel._transport.renewer import Lease
from semel._transport.session import Session
from semel._transport.sync_async import Driver
from semel._values import results
from semel._values.keys import key_hash
from semel.errors import (
    ExpiredError,
    InProgressError,
    MismatchError,
    OutcomeUnknownError,
    SemelError,
)
from semel.model import FailureKind, Result
from semel.v1 import idempotency_pb2 as pb

log = logging.getLogger("semel")


class Lifecycle(Work):
    """The steps of an attempt. The helpers put them in order, and the driver does the waiting."""

    replay: Result | None = None
    """The first result, if the operation had already finished. Then do no work."""
    ended = False
    """`complete` or `fail` has been called."""
    _reconciling = False

    def __init__(
        self,
        driver: Driver,
        session: Session,
        policy: Policy,
        scope: str,
        key: str,
        fingerprint: str,
    ) -> None:
        super().__init__(session, scope, key)
        self._driver = driver
        self._policy = policy
        self.fingerprint = fingerprint

    def __repr__(self) -> str:
        return f"<attempt {self.attempt} at {self._name}>"

    @property
    def _name(self) -> str:
        return f"the key with hash {key_hash(self.key)} in scope {self.scope!r}"

    def _claim_call(self) -> Call[None]:
        policy = self._policy
        request = wire.claim_request(
            self.namespace,
            self.scope,
            self.key,
            policy.on_unknown,
            policy.lease,
            fingerprint=self.fingerprint,
        )
        return Call("claim", request, wire.read_nothing, self._session.timeout, policy.wait)

    async def _claim(self) -> None:
        call = self._claim_call()
        if self._driver.suspends:  # Other tasks may block the loop before this one wakes.
            call.then = (partial(self._keep_early, call),)
        try:
            await self._driver.run(self._session.transport, call)
        except BaseException:
            self._abandon(call)
            raise
        self._claimed(call)

    def _keep_early(self, claim: Call[None]) -> None:
        if claim.error is None and claim.response.outcome == pb.OUTCOME_ACQUIRED:
            with suppress(RuntimeError):  # No thread could start. `_claimed` tells the caller.
                self._keep(claim)

    def _keep(self, claim: Call[None]) -> None:
        self._token = token = claim.response.token
        seconds = wire.read_seconds(claim.response.lease)
        renew = partial(renewal, self._session, self.scope, self.key, token, seconds)
        lease = Lease(self, seconds, claim.sent_at, renew)
        self._session.renewer.keep(lease)
        self._lease = lease

    def _claimed(self, call: Call[None]) -> None:
        call.result()
        response = call.response
        outcome = response.outcome
        if outcome == pb.OUTCOME_ACQUIRED:
            self.attempt = response.attempt
            if self.attempt > 1:
                self.previous_unknown = response.previous_unknown
                self.checkpoint = wire.read_checkpoint(response)
                self._sequence = self.checkpoint.sequence if self.checkpoint else 0
            if self._lease is None:
                self._keep(call)
        elif outcome == pb.OUTCOME_REPLAY:
            self.attempt = response.attempt
            self.replay = wire.read_result(response.result)
        elif outcome == pb.OUTCOME_IN_PROGRESS:
            retry_after = wire.read_seconds(response.retry_after)
            raise InProgressError(f"{self._name} is in progress", retry_after=retry_after)
        elif outcome == pb.OUTCOME_MISMATCH:
            raise MismatchError(f"{self._name} was first used with another payload")
        elif outcome == pb.OUTCOME_EXPIRED:
            raise ExpiredError(f"{self._name} was used, and its result is no longer kept")
        elif outcome == pb.OUTCOME_HELD:
            raise OutcomeUnknownError(f"{self._name} is held: an earlier attempt may have acted")
        else:
            raise SemelError(f"{self._name} got outcome {outcome}, which this client does not know")

    def _abandon(self, claim: Call[None]) -> None:
        """Gives back a grant that nobody is waiting for, which would otherwise lapse into doubt."""

        def release() -> None:
            if claim.error is None and claim.response.outcome == pb.OUTCOME_ACQUIRED:
                self._token = claim.response.token
                self._end_later(self._fail_call("retryable", None, "never started"))

        claim.stop_waiting()
        if not sys.is_finalizing():
            self._session.transport.when_done(claim, release)

    def _complete_call(self, result: Result) -> Call[None]:
        request = wire.complete_request(
            self.namespace, self.scope, self.key, self._token, wire.within_limits(result)
        )
        return Call("complete", request, wire.read_nothing, self._session.record_timeout)

    def _fail_call(self, kind: FailureKind, result: Result | None, message: str) -> Call[None]:
        if result is not None:
            result = wire.within_limits(result)
        message = "".join(
            c if c.isprintable() else " " for c in message[: limits.MESSAGE_CHARACTERS]
        )
        request = wire.fail_request(
            self.namespace, self.scope, self.key, self._token, kind, result, message
        )
        timeout = self._session.record_timeout if kind == "final" else self._session.timeout
        return Call("fail", request, wire.read_nothing, timeout)

    def _failure_call(self, error: BaseException, kind: FailureKind) -> Call[None]:
        if isinstance(error, SemelError):  # It may tell of an inner call's success, not of ours.
            vars(error).pop("unrecorded", None)
            vars(error).pop("value", None)
        # Only the class is noted, because operators read the note and messages hold user data.
        result = results.from_exception(error) if kind == "final" else None
        return self._fail_call(kind, result, type(error).__name__)

    async def _end(self, call: Call[None]) -> None:
        """Sends a Complete or a Fail. The lease is kept until it lands, whoever is waiting."""
        self.ended = True
        if self._fails_parent(call):
            return
        try:
            await self._driver.run(self._session.transport, call)
        except BaseException:
            if not sys.is_finalizing():
                self._session.transport.when_done(call, partial(self._ended_unwatched, call))
            raise
        self._drop_lease()
        call.result()

    def _end_later(self, call: Call[None]) -> None:
        self.ended = True
        # A dying interpreter closes open generators and tasks. By then no thread can run, and
        # one may have stopped with a lock in hand.
        if self._fails_parent(call) or sys.is_finalizing():
            call.done = True
            return
        call.then = (partial(self._ended_unwatched, call),)
        self._session.transport.start([call])

    def _fails_parent(self, call: Call[None]) -> bool:
        """A forked child that exits unwinds through work that its parent is still doing."""
        return call.method == "fail" and self._lease is not None and self._lease.inherited

    def _ended_unwatched(self, call: Call[None]) -> None:
        self._drop_lease()
        if call.error is not None:
            self._warn_unrecorded(call.error)

    def _warn_unrecorded(self, error: SemelError) -> None:
        log.warning(
            "The end of attempt %d at %s is not recorded: %s", self.attempt, self._name, error
        )

    def _drop_lease(self) -> None:
        if self._lease is not None:
            self._session.renewer.drop(self._lease)

    async def _succeed(self, result: Result, value: object) -> None:
        call = self._complete_call(result)
        try:
            await self._end(call)
        except SemelError as error:
            error.unrecorded = True
            error.value = value
            raise

    def _classify(self, error: BaseException) -> FailureKind:
        # An error while finding out says nothing about what the earlier attempt did.
        return "unknown" if self._reconciling else self._policy.classify(error)

    async def _raised(self, error: BaseException, kind: FailureKind | None = None) -> None:
        """Reports the work's exception. The caller raises it whether or not this lands."""
        call = self._failure_call(error, kind or self._classify(error))
        if not isinstance(error, Exception):
            self._end_later(call)  # Cancellation and exit do not wait.
            return
        try:
            await self._end(call)
        except SemelError as unrecorded:
            self._warn_unrecorded(unrecorded)
