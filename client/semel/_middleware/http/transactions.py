"""Commits or rolls back the database writes of a route that has `receipt=`.

A route that never commits has one transaction, which Semel commits with the response or rolls
back. A route that commits for itself keeps its commits: the first carries an open receipt, and
the response joins that receipt when the route ends.
"""

import copy
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import msgspec

from semel._attempt.after import After
from semel._attempt.current import Activity, running
from semel._attempt.ending import ROLLED_BACK, Ending
from semel._attempt.lifecycle import Lifecycle
from semel._middleware.endings import unknown
from semel._middleware.http.guard import HttpGuard, HttpRun
from semel._middleware.http.request import Request
from semel._middleware.http.response import Response
from semel._middleware.refusals import log, refusal_for
from semel.errors import MismatchError, OutcomeUnknownError, ReceiptError, SemelError
from semel.model import Result
from semel.receipts import _sharing
from semel.receipts._database import Database
from semel.receipts._receipt import REFUSED, Receipt
from semel.receipts._routes import RouteHandle

T = TypeVar("T")
RunBlocking = Callable[[Coroutine[Any, Any, Any]], Awaitable[Any]]
"""Runs a coroutine that blocks on a database handle, somewhere that blocking does no harm."""


class RouteTransaction:
    """Commits or rolls back a route's writes for a request with no key, just as with one.

    An adapter calls `begin`, and then `settle` with the route's response, or `abort` if it raised.
    Each may return an answer to send in place of the route's.
    """

    _work: Activity | None = None

    def __init__(
        self, handle: RouteHandle, step: RunBlocking, guard: HttpGuard, request: Request
    ) -> None:
        self._handle = handle
        self._blocking_step = step
        self._guard = guard
        self._request = request

    def _step(self, step: Coroutine[Any, Any, T]) -> Awaitable[T]:
        handle = self._handle
        return handle.run(step) if handle.database.suspends else self._blocking_step(step)

    async def begin(self) -> Response | None:
        work = running()
        assert work is not None
        work.collects_writes = True
        try:
            _sharing.take(self._handle.database.handle, work)
            self._work = work
            if (answer := await self.find_earlier()) is None:
                await self._step(self._handle.start(partial(self._write, None)))
                return None
        except BaseException:
            self._let_go()
            await self._record(REFUSED)
            raise
        self._let_go()
        return answer

    async def find_earlier(self) -> Response | None:
        """The response that an earlier attempt's receipt gives, if there is one."""
        return None

    async def flush(self) -> None:
        await self._step(self._handle.flush())

    async def settle(self, response: Response) -> Response | None:
        """Commits or rolls back, as the response decides. If this raises, call `abort`."""
        handle = self._handle
        handle.stop()
        ending = self._judge(response)
        if handle.committed:
            await self._after_own_commit(ending)
            await self._run_after(ending, enclosed=False)
        elif not (ending.finishes or ending is ROLLED_BACK):
            await self._rollback()
            await self._record(ending)
        elif handle.failed or handle.marked_for_rollback:
            await self._cannot_commit(ending)
        else:
            await self._commit(ending)
            await self._run_after(ending, enclosed=handle.enclosed)
        self._let_go()
        return None

    async def abort(self) -> Response | None:
        self._handle.stop()
        try:
            if not self._handle.committed:
                await self._rollback()
        finally:
            self._let_go()
        return None

    def _judge(self, response: Response) -> Ending:
        result = Result(response.status, response.headers, response.body)
        ending = self._guard.rules.ending(
            result,
            response.headers,
            message="",
            declared=None,
            handler_ran=True,
            may_have_acted=self._work is not None and self._work.may_have_acted,
        )
        return self._with_redirects_kept(ending)

    def _with_redirects_kept(self, ending: Ending) -> Ending:
        """Turns a redirect's ending into a success if the route has uncommitted writes.

        A route that writes and then redirects has succeeded, though a 307 alone frees a key.
        """
        kept = ending.if_committed
        return kept if kept and kept.failure is None and self._has_open_writes() else ending

    def _has_open_writes(self) -> bool:
        writes = self._work and self._work.writes
        return bool(writes and writes.any_open())

    async def _after_own_commit(self, ending: Ending) -> None:
        if self._has_open_writes():
            log.warning(
                "%s changed rows or objects after its last commit. Semel leaves those changes to "
                "its session, and no receipt covers them",
                self._guard.rules.operation,
            )

    async def _cannot_commit(self, ending: Ending) -> None:
        """Rolls back for a route that caught a database error, or that asked for a rollback."""
        handle, succeeded = self._handle, ending.failure is None or ending is ROLLED_BACK
        if succeeded and handle.autocommitted and self._has_open_writes():
            # Without Semel its earlier writes would stand, so the response would not be true.
            raise ReceiptError(
                "the route caught a database error, which undid the transaction that its receipt "
                "belongs to. Put a savepoint around the statement that may fail"
            )
        failed = handle.failed
        await self._rollback()
        if succeeded and failed:
            await self._record(ROLLED_BACK)

    async def _commit(self, ending: Ending) -> None:
        await self._step(self._handle.commit(partial(self._write, None)))

    async def _run_after(self, ending: Ending, *, enclosed: bool) -> None:
        function, work = self._guard.rules.after, self._work
        if function is None or work is None or ending.failure is not None:
            return
        call = After(self._guard.driver, work, partial(function, ending.result or Result()))
        if not (enclosed and call.run_once_committed(work.writes)):
            await call.run()

    async def _write(self, result: Result | None, database: Database) -> None:
        """Adds the receipt to the transaction that is about to commit."""

    async def _rollback(self) -> None:
        with suppress(Exception):  # The connection is lost, and the transaction with it.
            await self._step(self._handle.rollback())

    async def _record(self, ending: Ending) -> None:
        """Ends the attempt, if there is one."""

    def _let_go(self) -> None:
        self._handle.stop()
        work, self._work = self._work, None
        if work is not None:
            _sharing.give_back(self._handle.database.handle, work)


class ReceiptTransaction(RouteTransaction):
    """The transaction of a request that has a key, whose commit also writes the receipt."""

    _lost_to_rival = False
    """A rival attempt's receipt was in the way of this one's."""

    def __init__(
        self,
        handle: RouteHandle,
        step: RunBlocking,
        guard: HttpGuard,
        request: Request,
        run: HttpRun,
    ) -> None:
        super().__init__(handle, step, guard, request)
        self._run = run
        self._attempt = run.attempt
        self._receipt = Receipt(run.attempt)

    async def find_earlier(self) -> Response | None:
        try:
            found = await self._step(self._find())
        except (MismatchError, OutcomeUnknownError) as error:
            await (self._record(REFUSED) if isinstance(error, MismatchError) else self._hold())
            rules = self._guard.rules
            return rules.refusal_response(self._request, refusal_for(error, rules.compared))
        if found is None:
            return None
        await self._receipt.complete(found, self._record)
        return await self._guard.replay(found, self._request)

    async def _find(self) -> Result | None:
        waits = self._attempt.previous_unknown and not self._lost_to_rival
        async with self._handle.trial(writes=waits) as database:
            if waits:
                return await self._receipt.await_predecessor(database)
            return await self._receipt.find(database, latest=self._lost_to_rival)

    async def settle(self, response: Response) -> Response | None:
        # The route may have caught the error that its commit raised.
        return await (self.abort() if self._lost_to_rival else super().settle(response))

    async def abort(self) -> Response | None:
        await super().abort()
        if self._lost_to_rival:
            return await self.find_earlier()
        if self._handle.committed:  # The error's response is yet to be made.
            self._run.recorded_by = partial(self._join, apart=True)
        return None

    def _judge(self, response: Response) -> Ending:
        run = self._run
        run.start(response.status, response.headers)
        run.add(response.body, last=True)
        return self._attempt.against_writes(self._with_redirects_kept(run.ending()))

    async def _after_own_commit(self, ending: Ending) -> None:
        await super()._after_own_commit(ending)
        if self._has_open_writes() or self._handle.failed:
            # By the time that the run is recorded, the route's session has ended them.
            self._run.recorded_by = partial(self._join, apart=True)
        else:
            await self._join(ending, apart=False)

    async def _commit(self, ending: Ending) -> None:
        if ending is ROLLED_BACK and not self._has_open_writes():
            await self._rollback()
            return await self._record(ending)
        # If only some writes were undone the rest stand, and an open receipt forbids a second run.
        result = _result_of(ending)
        try:
            await self._step(self._handle.commit(partial(self._write, result)))
        except BaseException as error:
            if not self._lost_to_rival:  # It may have landed. The next attempt reads the receipt.
                self._run.doubt = f"the commit raised {type(error).__name__}"
            raise
        if result is None:
            await self._hold()
        else:
            await self._complete(result, enclosed=self._handle.enclosed)

    async def _write(self, result: Result | None, database: Database) -> None:
        receipt = self._receipt
        if not (
            await receipt.insert(database, result) or await receipt.update_own(database, result)
        ):
            self._lost_to_rival = True
            raise ReceiptError("another attempt at this request has committed first")

    async def _run_after(self, ending: Ending, *, enclosed: bool) -> None:
        """Does nothing: `Receipt` runs `after=`, just before the key is completed."""

    async def _rollback(self) -> None:
        # No receipt will shut out an earlier owner.
        if self._attempt.previous_unknown:
            self._run.doubt = "an earlier attempt may still commit"
        await super()._rollback()

    async def _join(self, ending: Ending, *, apart: bool) -> None:
        """Adds the response to a committed route's open receipt, and ends the attempt.

        `apart` writes it on another connection.
        """
        self._run.recorded_by = None
        if (result := _result_of(ending)) is None:
            return await self._hold(ending.message)

        joined = False

        async def update(database: Database) -> None:
            nonlocal joined
            joined = await self._receipt.update_own(database, result)

        # The route's writes stand whatever becomes of this one.
        self._attempt.collects_writes = False
        if not apart:
            try:
                await self._step(self._handle.commit(update))
            except Exception:  # The route may have closed its handle.
                await self._rollback()
                apart, joined = True, False
        try:
            if apart:
                await self._step(self._handle.commit_apart(update))
        except Exception as error:
            name = self._attempt.name
            log.warning("Only Semel has the response for %s, and not its receipt: %r", name, error)
            joined = False
        if joined:
            await self._complete(result, enclosed=False)
        else:
            await self._receipt.complete(result, self._record)

    async def _complete(self, result: Result, *, enclosed: bool) -> None:
        """Finishes the key, once this attempt's receipt has the result."""
        waits = not self._receipt.needs_no_wait(self._run.timings.recording, enclosed=enclosed)
        record = partial(self._guard.record, self._attempt, waits=waits)
        await self._receipt.complete(result, record, enclosed=enclosed)

    async def _record(self, ending: Ending) -> None:
        await self._guard.record(self._attempt, ending)

    async def _hold(self, message: str = "") -> None:
        """Leaves the key held, for a route that committed but has no response to replay.

        An open receipt forbids a second run, and no retry can settle it.
        """
        note = "it committed, and has no response to replay"
        ending = unknown(f"{note}: {message}" if message else note)
        await self._record(ending)
        attempt = self._attempt
        if not attempt.options.has_receipt:
            return
        # Semel lists a key as held once a Claim has been granted that promises no receipt.
        options = copy.copy(attempt.options)
        options.has_receipt, options.wait = False, 0
        names = attempt.scope, attempt.key, attempt.fingerprints
        again = Lifecycle(attempt.driver, attempt._session, options, *names)
        again.labels = attempt.labels
        with suppress(SemelError):  # The next retry comes here too.
            await again.claim()
            if again.granted:
                await self._guard.record(again, ending)


def _result_of(ending: Ending) -> Result | None:
    if ending.result is None:
        return None
    return msgspec.structs.replace(ending.result, failed=ending.failure == "final")


def transaction_for(
    handle: RouteHandle, step: RunBlocking, guard: HttpGuard, request: Request, run: HttpRun | None
) -> RouteTransaction:
    if run is None:
        return RouteTransaction(handle, step, guard, request)
    return ReceiptTransaction(handle, step, guard, request, run)


def streams_error() -> ReceiptError:
    return ReceiptError("a receipt holds the whole response, so the handler cannot return a stream")
