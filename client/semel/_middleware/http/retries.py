"""Answers a retry that a route's own checks have stopped before its decorator.

The first request may have closed the cart that a dependency looks for, or used up a throttle. Its
sender must not be told that it failed.
"""

from semel._middleware.endings import unknown
from semel._middleware.http.guard import HttpGuard, HttpRun, Incoming
from semel._middleware.http.response import Response
from semel._middleware.http.rules import HttpRules
from semel._middleware.http.transactions import ReceiptTransaction, RunBlocking
from semel._middleware.refusals import Refusal, log, refusal_for
from semel._transport import wire
from semel._transport.call import Call
from semel._values.fingerprints import Fingerprints
from semel.errors import InProgressError, OutcomeUnknownError, SemelError
from semel.model import Record, Result, State
from semel.receipts._routes import RouteHandle


def may_be_stopped_retry(rules: HttpRules, status: int) -> bool:
    """Whether a check's response with this status may be replaced by the key's answer.

    Under `key_only` it never does. Nothing is compared there, and a signature check may answer 400.
    """
    return status >= 300 and status not in (401, 403) and rules.enforce and not rules.key_only


class _NotARetry(Exception):
    """No earlier request has this key and payload."""


class RetryLookup(HttpGuard):
    """Finds out whether a request that a check stopped is a retry, and answers it if so.

    It reads the request as the route's guard does, but looks the key up instead of claiming it.
    """

    _record: Record | None = None
    _replay: Response | None = None
    _key = ""

    def __init__(self, guard: HttpGuard, incoming: Incoming) -> None:
        vars(self).update(vars(guard))
        self._guard = guard
        self._incoming = incoming

    async def is_known(self) -> bool:
        """Whether an earlier request had the same account, key and payload."""
        try:
            answer = await self._admit(self._incoming)
        except (Refusal, _NotARetry):
            return False
        except SemelError as error:
            log.warning("could not tell whether a refused request is a retry: %s", error)
            return False
        if isinstance(answer, Response) and self._record and self._record.result is not None:
            self._replay = answer
        return self._record is not None

    async def begin(self, scope: str, key: str, fingerprints: Fingerprints, *_: object) -> Result:
        session, options = self._client._session(), self.rules.attempt_options
        names = session.namespace, options.scope(scope), key
        for strict in (fingerprints.strict, *filter(None, [fingerprints.earlier_strict])):
            request = wire.lookup_request(
                *names, fingerprint=fingerprints.basic, strict_fingerprint=strict
            )
            call = Call("lookup", request, wire.read_lookup, session.timeout, options.wait)
            await self.driver.run(session.transport, call)
            if (record := call.result()).matches:
                self._record, self._key = record, key
                return record.result or Result()
        raise _NotARetry

    def _note_missing_field(self) -> None:
        """Does nothing: the request did not run, so it did not run unprotected."""

    @property
    def can_find_out(self) -> bool:
        """Whether the key is in doubt, and a receipt or `reconcile` may settle it."""
        record = self._record
        in_doubt = record is not None and record.previous_unknown
        running = record is not None and record.state is State.STARTED
        return in_doubt and not running and self.rules.attempt_options.on_unknown == "reconcile"

    async def answer(self, handle: RouteHandle | None, step: RunBlocking) -> Response | None:
        """The response to send, or None if the check's own stands.

        `handle` is needed only if `can_find_out`.
        """
        record = self._record
        assert record is not None
        if self.can_find_out:
            return await self._find_out(handle, step)
        if record.state is State.STARTED:
            return self._refuse(InProgressError("it is in progress", retry_after=1))
        return self._refuse(OutcomeUnknownError("it is held")) if record.held else self._replay

    def _refuse(self, error: SemelError) -> Response:
        refusal = refusal_for(error, self.rules.compared, self._key)
        return self.rules.refusal_response(self._incoming.request, refusal)

    async def _find_out(self, handle: RouteHandle | None, step: RunBlocking) -> Response | None:
        run = await self._guard.admit(self._incoming)
        if not isinstance(run, HttpRun):
            return run
        try:
            if handle is None:
                return None
            request = self._incoming.request
            return await ReceiptTransaction(handle, step, self._guard, request, run).find_earlier()
        finally:
            run.attempt.deactivate()
            await run.record(unknown("a check refused its retry"))
