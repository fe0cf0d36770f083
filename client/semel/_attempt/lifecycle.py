"""One attempt at an operation: claim it, keep its lease, and end it."""

import inspect
import sys
import time
from collections.abc import Callable, Collection, Coroutine, Generator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from semel import _json
from semel._attempt import claims
from semel._attempt.after import After
from semel._attempt.commits import pending, transactions, unwatched, watch_libraries
from semel._attempt.commits.pending import Pending
from semel._attempt.commits.writes import Wait
from semel._attempt.current import Activity, running
from semel._attempt.ending import NEVER_STARTED, ROLLED_BACK, Ending
from semel._attempt.grant import Grant, record_name
from semel._attempt.lazy import lazy_part
from semel._attempt.options import AttemptOptions
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._attempt.uncommitted import await_commit, replay_pending
from semel._transport import wire
from semel._transport.call import Call
from semel._transport.session import Session
from semel._transport.sync_async import Driver
from semel._values import results
from semel._values.fingerprints import Fingerprints
from semel.errors import SemelError
from semel.model import Checkpoint, Result, Source
from semel.v1 import idempotency_pb2 as pb


class Lifecycle(Activity):
    """The steps of one attempt, which every helper puts in the same order.

    A helper gets one from `new_attempt`, and then:

    1. awaits `claim`, and hands back `replay` if that is set;
    2. between `activate` and `deactivate`, awaits `find_earlier` and then runs the work, through
       `perform` if it is a function of the user's;
    3. ends it once, with `end`, `end_within`, `end_later` or `raised`.

    A success whose database writes are uncommitted is held back until they commit, so a helper
    keeps the attempt active for as long as the work runs. The driver does the waiting, so the
    same coroutines serve both clients.
    """

    collects_writes = True
    replay: Result | None = None
    """The first result, if the operation had already finished. Then do no work."""
    ended = False
    """An ending has been given, though it may not have reached Semel yet."""
    arguments: Collection[object] = ()
    """The objects that the work is given, if known. It shows which transaction the work is in."""
    pending: Pending | None = None
    """The success that this attempt gave, or replays, was still waiting for a commit."""
    labels: Mapping[str, str] | None = None
    """What its Claim says of the work, if not just the options' fixed labels."""
    after: After | None = None
    """What must run between the caller's commit and the recording of a success."""

    _grant: Grant | None = None
    _sequence = 0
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
        return record_name(self.scope, self.key)

    @property
    def granted(self) -> bool:
        """The work is this attempt's to run, so it needs an ending."""
        return self._grant is not None

    @property
    def lease_lost(self) -> bool:
        lease = None if self._grant is None else self._grant.lease
        return lease is None or lease.lost or time.monotonic() > lease.ends_at

    @property
    def has_committed(self) -> bool:
        """Some of the work's own database writes have committed."""
        return self.writes is not None and self.writes.committed

    @property
    def doubt(self) -> str | None:
        """Why no success may stand on the work's database writes."""
        return None if self.writes is None else self.writes.doubt

    def answered(self) -> None:
        """The work has given its answer, which a rollback for an error would now belie."""
        if self.writes is not None and not self.ended:
            self.writes.answered = self.writes.any_open()

    def against_writes(self, ending: Ending) -> Ending:
        """The ending that the work's writes allow, as they stand. Every way to end applies it."""
        return ending if self.writes is None else self.writes.allow(ending)

    async def claim(self) -> None:
        """Asks for the key. Returns with a grant or a `replay`, or raises a SemelError."""
        if (call := self.claim_call()) is None:
            return
        if self.driver.suspends:  # Other tasks may block the loop before this one wakes.
            call.then = (partial(self._keep_early, call),)
        try:
            await self.driver.run(self._session.transport, call)
        except BaseException:
            self.abandon(call)
            raise
        self.claimed(call)

    def claim_call(self) -> Call[None] | None:
        """The first half of `claim`, for a helper that starts many Claims together.

        Returns None if `replay` is set already, from a result that waits for the caller's commit.
        """
        self.outer = running()
        watch_libraries()
        if pending.waiting and self.protected and replay_pending(self):
            return None
        return claims.claim_call(
            self._session,
            self.options,
            self.scope,
            self.key,
            self.fingerprints,
            self.labels or self.options.labels,
        )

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
            if self._grant is None:
                self._keep(call)
        elif outcome == pb.OUTCOME_REPLAY:
            self.attempt = response.attempt
            self.replay = wire.read_result(response.result)
        else:
            raise claims.refusal(self.name, response)
        if self.outer is not None:
            self.outer.effects.append(id(self))

    def abandon(self, claim: Call[None]) -> None:
        """Gives back a grant that nobody is waiting for, which would otherwise lapse into doubt."""

        def release() -> None:
            if claims.is_grant(claim):
                grant = self._grant or Grant(self._session, self.scope, self.key, claim)
                grant.send_later(grant.call_for(NEVER_STARTED))

        claim.stop_waiting()
        if not sys.is_finalizing():
            self._session.transport.when_done(claim, release)

    def _keep_early(self, claim: Call[None]) -> None:
        if claims.is_grant(claim):
            with suppress(RuntimeError):  # No thread could start. `claimed` tells the caller.
                self._keep(claim)

    def _keep(self, claim: Call[None]) -> None:
        grant = Grant(self._session, self.scope, self.key, claim)
        grant.keep()
        self._grant = grant

    def activate(self) -> None:
        super().activate()
        for watch in transactions.on_start:
            watch(self.arguments)

    async def find_earlier(
        self,
        adopt: Callable[[], Any] | None,
        reconcile: Callable[[], Any] | None,
        *,
        returns_none: bool = False,
    ) -> Any:
        """Asks the user's old system and then, after an unknown outcome, `reconcile`.

        Returns what one of them found, or NOTHING_HAPPENED if the work is to run. If this raises,
        pass the error to `raised`, which knows that it did not come from the work.
        `returns_none` means that the work has no result, so what is found only says that it ran.
        """
        found = NOTHING_HAPPENED
        if adopt is not None:
            found = await self._ask(adopt, Ending("retryable", unbind=True))
            # A lookup that misses often gives None or False, which must not skip the work.
            if found is None or (returns_none and not found):
                raise _no_answer("adopt", found)
            if found is not NOTHING_HAPPENED:
                self.result_comes_from("adopted")
        if found is NOTHING_HAPPENED and reconcile is not None and self.previous_unknown:
            # An error while finding out says nothing about what the earlier attempt did.
            found = await self._ask(reconcile, Ending("unknown"))
            if found is None and not returns_none:
                raise _no_answer("reconcile", found)
            self.result_comes_from("work" if found is NOTHING_HAPPENED else "reconciled")
        if found is NOTHING_HAPPENED:
            self._ending_if_raised = None
            return found
        return None if returns_none else found

    def result_comes_from(self, source: Source) -> None:
        """The record keeps this, to tell one run that was reported twice from two runs."""
        if self._grant is not None:
            self._grant.source = source

    async def _ask(self, callback: Callable[[], Any], ending_if_raised: Ending) -> Any:
        self._ending_if_raised = ending_if_raised
        effects = list(self.effects)
        found = await self.driver.invoke(callback)
        self.effects[:] = effects  # It takes a downstream key only to look something up.
        if lazy := lazy_part(found):  # Such as a query that was never run.
            raise TypeError(f"a callback returned a {lazy}, which is not a result")
        return found

    async def perform(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the user's function, and returns its value only if the work is then over."""
        checks = unwatched.checks_for(self.arguments) if self.arguments else None
        value = work(*args, **kwargs)
        if self.driver.suspends and inspect.isawaitable(value):
            value = await value
        if value is not None and (lazy := lazy_part(value)):
            problem = TypeError(
                f"the work returned a {lazy}, so it has not finished: await it or run it to its "
                "end before returning. Async work needs semel.AsyncClient"
            )
            self._unfinished(problem, value)
        elif checks and unwatched.any_left_open(checks):
            self._unfinished(
                SemelError(
                    "the work returned inside a transaction whose driver does not say when it "
                    "commits. Roll it back, and commit inside the work"
                )
            )
        elif self.writes is not None and (error := self._false_success()):
            self._unfinished(error)
        return value

    def _false_success(self) -> SemelError | None:
        """What to raise in place of the work's value, if none of its writes is known to stand."""
        doubt, writes = self.doubt, self.writes
        if writes.unseen or (writes.undone and not (writes.committed or writes.transactions)):
            advice = "" if writes.unseen else ". Put a savepoint around a statement that may fail"
            return SemelError(f"the work ran, but its outcome is unknown: {doubt}{advice}")
        return None

    def _unfinished(self, problem: Exception, value: object = None) -> None:
        if isinstance(value, Generator | Coroutine):
            value.close()  # Or the rest could run later, outside the attempt.
        self._ending_if_raised = Ending("unknown")
        raise problem

    async def save_checkpoint(self, driver: Driver, value: object) -> None:
        grant = self._owned()
        self.acted()
        # A save that timed out may still land, so its sequence is never used again.
        self._sequence += 1
        checkpoint = Checkpoint(self._sequence, _json.encode(value))
        await grant.save(driver, checkpoint)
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
        result = None
        if kind == "final":
            result = results.from_exception(cause, self.options.error_data, self.options.sealed)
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
        if self.writes is not None and self.protected and (doubt := self._false_success()):
            await self.raised(doubt, ROLLED_BACK)
            raise doubt
        try:
            await self.end(Ending(None, result))
        except SemelError as error:
            if self.ended:
                error.unrecorded = True
                error.value = value
            raise

    async def end(self, ending: Ending, *, briefly: bool = False) -> None:
        """Records the ending, or raises a SemelError. Cancelling this does not stop it.

        With `briefly`, Semel gets the client's `timeout` to answer, not its `record_timeout`.
        """
        if (call := self._take(ending)) is not None:
            if briefly:
                call.shorten(self._session.timeout)
            await self._owned().send(self.driver, call)

    async def end_within(self, ending: Ending, seconds: float) -> None:
        """Waits that long at most. Recording goes on behind, and a failure is only logged."""
        await self._owned().send_within(self.driver, self._take(ending), seconds)

    def end_later(self, ending: Ending, along: Sequence[Call[None]] = ()) -> None:
        """Starts to record the ending, from any thread. A failure is only logged.

        `along` are other calls, which leave in the same request.
        """
        self._owned().send_later(self._take(ending), along)

    async def recorded(self) -> SemelError | None:
        """Waits for what `end_later` started, and returns the error if it did not land."""
        return None if self._grant is None else await self._grant.wait(self.driver)

    def warn_unrecorded(self, error: SemelError) -> None:
        self._owned().warn_unrecorded(error)

    def _owned(self) -> Grant:
        if self._grant is None:
            raise RuntimeError("this attempt does not own its key")
        return self._grant

    def _take(self, ending: Ending) -> Call[None] | None:
        """Marks the attempt as ended, and returns the call to send now, if there is one."""
        grant = self._owned()
        call = grant.call_for(ending)
        self.ended, self.collects_writes = True, False
        if self.writes is not None:
            record: Callable[[Ending], Wait | None] = partial(_record, grant)
            if self.after is not None:
                record = partial(self.after.run_then, record)
            if (allowed := await_commit(self, ending, record)) is None:
                return None
            if allowed is not ending:
                ending, call = allowed, grant.call_for(allowed)
        if ending.failure == "retryable" and self.outer is not None:
            with suppress(ValueError):
                self.outer.effects.remove(id(self))
        return call


def _no_answer(option: str, found: object) -> TypeError:
    return TypeError(
        f"{option}= returned {found!r}: return the result that it found, or semel.NOTHING_HAPPENED"
    )


def _record(grant: Grant, ending: Ending) -> Wait:
    grant.send_later(grant.call_for(ending))
    return grant.block
