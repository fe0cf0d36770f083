"""One attempt at an operation: claim it, keep its lease, and end it."""

import inspect
import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from semel import _json, limits
from semel._attempt.current import Activity, renewal, running
from semel._attempt.ending import NEVER_STARTED, Ending
from semel._attempt.lazy import lazy_part
from semel._attempt.options import AttemptOptions
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._attempt.waiting import wait_at_most
from semel._transport import wire
from semel._transport.call import Call
from semel._transport.renewer import Lease
from semel._transport.session import Session
from semel._transport.sync_async import Driver
from semel._values import results
from semel._values.fingerprints import Fingerprints
from semel._values.keys import key_hash
from semel.errors import (
    ExpiredError,
    InProgressError,
    MismatchError,
    OutcomeUnknownError,
    SemelError,
)
from semel.model import Checkpoint, Result
from semel.v1 import idempotency_pb2 as pb

log = logging.getLogger("semel")


class Lifecycle(Activity):
    """The steps of one attempt, which every helper puts in the same order.

    A helper gets one from `new_attempt`, and then:

    1. awaits `claim`, and hands back `replay` if that is set;
    2. between `activate` and `deactivate`, awaits `find_earlier` and then runs the work, through
       `perform` if it is a function of the user's;
    3. ends it once, with `end`, `end_within`, `end_later` or `raised`.

    The driver does the waiting, so the same coroutines serve both clients.
    """

    replay: Result | None = None
    """The first result, if the operation had already finished. Then do no work."""
    ended = False
    """An ending has been given, though it may not have reached Semel yet."""

    _token = ""
    _lease: Lease | None = None
    _sequence = 0
    _ending: Call[None] | None = None
    _ending_if_raised: Ending | None = None

    def __init__(
        self,
        driver: Driver,
        session: Session,
        options: AttemptOptions,
        scope: str,
        key: str,
        fingerprints: Fingerprints,
    ) -> None:
        self.driver = driver
        self.options = options
        self.namespace = session.namespace
        self.scope = scope
        self.key = key
        self.fingerprints = fingerprints
        self._session = session

    def __repr__(self) -> str:
        return f"<attempt {self.attempt} at {self.name}>"

    @property
    def name(self) -> str:
        """The record, in words that are safe to log."""
        return f"the key with hash {key_hash(self.key)} in scope {self.scope!r}"

    @property
    def granted(self) -> bool:
        """The work is this attempt's to run, so it needs an ending."""
        return self._lease is not None

    @property
    def lease_lost(self) -> bool:
        lease = self._lease
        return lease is None or lease.lost or time.monotonic() > lease.ends_at

    async def claim(self) -> None:
        """Asks for the key. Returns with a grant or a `replay`, or raises a SemelError."""
        call = self.claim_call()
        if self.driver.suspends:  # Other tasks may block the loop before this one wakes.
            call.then = (partial(self._keep_early, call),)
        try:
            await self.driver.run(self._session.transport, call)
        except BaseException:
            self.abandon(call)
            raise
        self.claimed(call)

    def claim_call(self) -> Call[None]:
        """The first half of `claim`, for a helper that starts many Claims together."""
        self.outer = running()
        options = self.options
        request = wire.claim_request(
            self.namespace,
            self.scope,
            self.key,
            options.on_unknown if options.enforce else "retry",
            options.lease,
            retention=options.retention,
            fingerprint=self.fingerprints.basic,
            strict_fingerprint=self.fingerprints.strict,
        )
        if options.has_receipt:
            request.has_receipt = True
        if options.http:
            request.http = True
        return Call("claim", request, wire.read_nothing, self._session.timeout, options.wait)

    def claimed(self, call: Call[None]) -> None:
        """The second half of `claim`: reads the answer."""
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
            raise InProgressError(f"{self.name} is in progress", retry_after=retry_after)
        elif outcome == pb.OUTCOME_MISMATCH:
            raise MismatchError(f"{self.name} was first used with another payload")
        elif outcome == pb.OUTCOME_EXPIRED:
            raise ExpiredError(f"{self.name} was used, and its result is no longer kept")
        elif outcome == pb.OUTCOME_HELD:
            raise OutcomeUnknownError(f"{self.name} is held: an earlier attempt may have acted")
        else:
            raise SemelError(f"{self.name} got outcome {outcome}, which this client does not know")
        if self.outer is not None:
            self.outer.effects.append(id(self))

    def abandon(self, claim: Call[None]) -> None:
        """Gives back a grant that nobody is waiting for, which would otherwise lapse into doubt."""

        def release() -> None:
            if claim.error is None and claim.response.outcome == pb.OUTCOME_ACQUIRED:
                self._token = claim.response.token
                self.end_later(NEVER_STARTED)

        claim.stop_waiting()
        if not sys.is_finalizing():
            self._session.transport.when_done(claim, release)

    def _keep_early(self, claim: Call[None]) -> None:
        if claim.error is None and claim.response.outcome == pb.OUTCOME_ACQUIRED:
            with suppress(RuntimeError):  # No thread could start. `claimed` tells the caller.
                self._keep(claim)

    def _keep(self, claim: Call[None]) -> None:
        self._token = token = claim.response.token
        seconds = wire.read_seconds(claim.response.lease)
        renew = partial(renewal, self._session, self.scope, self.key, token, seconds)
        lease = Lease(self, seconds, claim.sent_at, renew)
        self._session.renewer.keep(lease)
        self._lease = lease

    async def find_earlier(
        self,
        adopt: Callable[[], Any] | None,
        reconcile: Callable[[], Any] | None,
        *,
        may_be_none: bool = False,
    ) -> Any:
        """Asks the user's old system and then, after an unknown outcome, `reconcile`.

        Returns what one of them found, or NOTHING_HAPPENED if the work is to run. If this raises,
        pass the error to `raised`, which knows that it did not come from the work.
        """
        if adopt is not None:
            self._ending_if_raised = Ending("retryable", unbind=True)
            if (found := await self._ask("adopt", adopt, may_be_none)) is not NOTHING_HAPPENED:
                return found
        if reconcile is not None and self.previous_unknown:
            # An error while finding out says nothing about what the earlier attempt did.
            self._ending_if_raised = Ending("unknown")
            found = await self._ask("reconcile", reconcile, may_be_none)
            if found is not NOTHING_HAPPENED:
                return found
        self._ending_if_raised = None
        return NOTHING_HAPPENED

    async def _ask(self, option: str, callback: Callable[[], Any], may_be_none: bool) -> Any:
        effects = list(self.effects)
        found = await self.driver.invoke(callback)
        if found is None and not may_be_none:
            raise TypeError(
                f"{option}= returned None: return the result that it found, or "
                "semel.NOTHING_HAPPENED"
            )
        self.effects[:] = effects  # It takes a downstream key only to look something up.
        return found

    async def perform(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the user's function, and returns its value only if the work is then over."""
        value = work(*args, **kwargs)
        if self.driver.suspends and inspect.isawaitable(value):
            value = await value
        if value is not None and self.protected and (lazy := lazy_part(value)):
            self._ending_if_raised = Ending("unknown")
            raise TypeError(
                f"the work returned a {lazy}, so it has not finished: await it or run it to its "
                "end before returning. Async work needs semel.AsyncClient"
            )
        return value

    async def save_checkpoint(self, driver: Driver, value: object) -> None:
        if self._lease is None:
            raise RuntimeError("this attempt does not own its key")
        self.acted()
        # A save that timed out may still land, so its sequence is never used again.
        self._sequence += 1
        checkpoint = Checkpoint(self._sequence, _json.encode(value))
        call = renewal(
            self._session, self.scope, self.key, self._token, self._lease.seconds, checkpoint
        )
        await driver.run(self._session.transport, call)
        self._lease.note(call)
        call.result()
        if self.checkpoint is None or self.checkpoint.sequence < checkpoint.sequence:
            self.checkpoint = checkpoint

    def ending_for(self, error: BaseException) -> Ending:
        """What an exception of the work means, by `retry_on=` and `final_on=`."""
        if isinstance(error, SemelError):  # It may tell of an inner call's success, not of ours.
            vars(error).pop("unrecorded", None)
            vars(error).pop("value", None)
        # Only the class is noted, because operators read the note and messages hold user data.
        if self._ending_if_raised is not None:
            return self._ending_if_raised._replace(message=type(error).__name__)
        kind, cause = self.options.classify(error)
        result = results.from_exception(cause, self.options.error_data) if kind == "final" else None
        return Ending(kind, result, type(cause).__name__)

    async def raised(self, error: BaseException, ending: Ending | None = None) -> None:
        """Ends the attempt for an exception. The caller raises it whether or not this lands."""
        ending = ending or self.ending_for(error)
        if not isinstance(error, Exception):
            self.end_later(ending)  # Cancellation and exit do not wait.
            return
        try:
            await self.end(ending)
        except SemelError as unrecorded:
            self.warn_unrecorded(unrecorded)

    async def succeed(self, result: Result, value: object) -> None:
        """`end` for work that returned. If it cannot be recorded, the error carries `value`."""
        ending = Ending(None, wire.within_limits(result))
        try:
            await self.end(ending)
        except SemelError as error:
            if self.ended:
                error.unrecorded = True
                error.value = value
            raise

    async def end(self, ending: Ending, *, briefly: bool = False) -> None:
        """Records the ending, or raises a SemelError. Cancelling this does not stop it.

        With `briefly`, Semel gets the client's `timeout` to answer, not its `record_timeout`.
        """
        call = self._take(ending)
        if call is None:
            return
        if briefly:
            call.shorten(self._session.timeout)
        try:
            await self.driver.run(self._session.transport, call)
        except BaseException:
            if not sys.is_finalizing():
                self._session.transport.when_done(call, partial(self._ended_unwatched, call))
            raise
        self._drop_lease()
        call.result()

    async def end_within(self, ending: Ending, seconds: float) -> None:
        """Waits that long at most. Recording goes on behind, and a failure is only logged."""
        self.end_later(ending)
        if self._ending is not None:
            await wait_at_most(self.driver, self._session.transport, self._ending, seconds)

    def end_later(self, ending: Ending) -> None:
        """Starts to record the ending, from any thread. A failure is only logged."""
        call = self._take(ending)
        # A dying interpreter closes open generators and tasks. By then no thread can run, and
        # one may have stopped with a lock in hand.
        if call is not None and not sys.is_finalizing():
            self._ending = call
            call.then = (partial(self._ended_unwatched, call),)
            self._session.transport.start([call])

    async def recorded(self) -> SemelError | None:
        """Waits for what `end_later` started, and returns the error if it did not land."""
        if self._ending is None:
            return None
        await self.driver.wait(self._session.transport, self._ending)
        return self._ending.error

    def _take(self, ending: Ending) -> Call[None] | None:
        """Marks the attempt as ended, and returns the call to send, if there is one."""
        call = self._complete_call(ending) if ending.failure is None else self._fail_call(ending)
        self.ended = True
        if ending.failure == "retryable" and self.outer is not None:
            with suppress(ValueError):
                self.outer.effects.remove(id(self))
        # A forked child that exits unwinds through work that its parent is still doing.
        if ending.failure is not None and self._lease is not None and self._lease.inherited:
            return None
        return call

    def _complete_call(self, ending: Ending) -> Call[None]:
        result = Result() if ending.result is None else wire.within_limits(ending.result)
        request = wire.complete_request(self.namespace, self.scope, self.key, self._token, result)
        return Call("complete", request, wire.read_nothing, self._session.record_timeout)

    def _fail_call(self, ending: Ending) -> Call[None]:
        result = None if ending.result is None else wire.within_limits(ending.result)
        message = "".join(
            c if c.isprintable() else " " for c in ending.message[: limits.MESSAGE_CHARACTERS]
        )
        request = wire.fail_request(
            self.namespace, self.scope, self.key, self._token, ending.failure, result, message
        )
        request.unbind = ending.unbind
        timeout = self._session.record_timeout if ending.finishes else self._session.timeout
        return Call("fail", request, wire.read_nothing, timeout)

    def _ended_unwatched(self, call: Call[None]) -> None:
        self._drop_lease()
        if call.error is not None:
            self.warn_unrecorded(call.error)

    def warn_unrecorded(self, error: SemelError) -> None:
        log.warning(
            "The end of attempt %d at %s is not recorded: %s", self.attempt, self.name, error
        )

    def _drop_lease(self) -> None:
        if self._lease is not None:
            self._session.renewer.drop(self._lease)
