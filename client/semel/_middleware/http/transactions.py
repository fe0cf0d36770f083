"""The transaction that a framework adapter opens around a handler that has `receipt=`."""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import msgspec

from semel._middleware.endings import unknown
from semel._middleware.http.guard import HttpGuard, HttpRun
from semel._middleware.http.request import Request
from semel._middleware.http.response import Response, problem_response
from semel._middleware.http.statuses import default_verdict
from semel._middleware.refusals import refusal_for
from semel.errors import MismatchError, ReceiptError
from semel.model import Result
from semel.receipts._database import Database
from semel.receipts._receipt import REFUSED, Receipt

Step = Callable[[Coroutine[Any, Any, Any]], Awaitable[Any]]
"""Runs one step on the database, where its blocking does no harm."""


class Transaction:
    """Commits a handler's writes if its response is one to keep, and else undoes them.

    An adapter calls `begin`, and then `settle` with the handler's response, or `undo`. This class
    serves a request with no key, and `ReceiptTransaction` one that has a key.
    """

    def __init__(self, database: Database, request: Request, step: Step) -> None:
        self._database = database
        self._request = request
        self._step = step
        self._open: AbstractAsyncContextManager[None] | None = None

    async def begin(self) -> Response | None:
        """Return an answer to send, if the handler is not to run."""
        block = self._database.transaction(flush_on_commit=True)
        await self._step(block.__aenter__())
        self._open = block
        return None

    async def settle(self, response: Response) -> Response | None:
        """Return another answer to send, if that of a rival attempt stands."""
        verdict = default_verdict(self._request, response.status, response.headers, response.body)
        await (self._leave(None) if verdict == "store" else self.undo())
        return None

    async def undo(self) -> None:
        with suppress(Exception):  # The connection is lost, and the transaction with it.
            await self._leave(_Undo())

    async def _leave(self, error: "_Undo | None") -> None:
        block, self._open = self._open, None
        if block is not None:
            await self._step(block.__aexit__(_Undo if error else None, error, None))


class _Undo(Exception):
    """Rolls back the block that it is thrown into."""


class ReceiptTransaction(Transaction):
    """One record and one transaction cover the request: the response commits with the writes."""

    def __init__(
        self, database: Database, request: Request, step: Step, guard: HttpGuard, run: HttpRun
    ) -> None:
        super().__init__(database, request, step)
        self._guard = guard
        self._run = run
        self._receipt = Receipt(run.attempt, database, flush_on_commit=True)

    async def begin(self) -> Response | None:
        try:
            found = await self._step(self._receipt.begin())
        except MismatchError as error:
            return await self._refuse(error)
        except Exception:
            await self._run.record(REFUSED)
            raise
        return None if found is None else await self._replay(found)

    async def settle(self, response: Response) -> Response | None:
        run = self._run
        run.start(response.status, response.headers)
        run.add(response.body, last=True)
        ending = run.ending()
        if ending.result is None:
            await self.undo()
            await run.record(ending)
            return None
        result = msgspec.structs.replace(ending.result, failed=ending.failure == "final")
        try:
            found = await self._step(self._receipt.commit(result))
        except MismatchError as error:
            return await self._refuse(error)
        except BaseException as error:
            # It may have landed. The next attempt reads the receipt.
            await run.record(unknown(f"the commit raised {type(error).__name__}"))
            raise
        if found is not None:
            return await self._replay(found)
        await run.record(self._receipt.ending(result))
        return None

    async def undo(self) -> None:
        # An error's response is made after this, and has no receipt to shut out an earlier owner.
        if self._run.attempt.previous_unknown:
            self._run.doubt = "an earlier attempt may still commit"
        with suppress(Exception):
            await self._step(self._receipt.rollback())

    async def _replay(self, found: Result) -> Response:
        await self._run.record(self._receipt.ending(found))
        return await self._guard.replay(found, self._request)

    async def _refuse(self, error: MismatchError) -> Response:
        await self._run.record(REFUSED)
        return problem_response(refusal_for(error, self._guard.rules.compared))


def transaction_for(
    database: Database, request: Request, step: Step, guard: HttpGuard, run: HttpRun | None
) -> Transaction:
    if run is None:
        return Transaction(database, request, step)
    return ReceiptTransaction(database, request, step, guard, run)


def streams_error() -> ReceiptError:
    return ReceiptError("a receipt holds the whole response, so the handler cannot return a stream")
