"""Runs a decorated function in its receipt's transaction."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from semel._attempt.ending import Ending
from semel._attempt.lifecycle import Lifecycle
from semel._values.results import Codec
from semel.errors import LeaseLostError, MismatchError, ReceiptError, SemelError
from semel.model import Result
from semel.receipts._database import Database
from semel.receipts._receipt import REFUSED, Receipt
from semel.receipts._transaction import FunctionTransaction

log = logging.getLogger("semel")


class ReceiptRun:
    """Runs one granted call of a function that has `receipt=`. The decorator makes it."""

    replayed = False
    """The answer is that of an earlier attempt's receipt."""

    def __init__(self, attempt: Lifecycle, database: Database, codec: Codec) -> None:
        self._attempt = attempt
        self._receipt = Receipt(attempt)
        self._transaction = FunctionTransaction(attempt, database, self._receipt)
        self._database = database
        self._codec = codec
        self._refused = True

    async def run(self, work: Callable[[], Awaitable[Any]]) -> Any:
        try:
            return await self._run(work)
        except BaseException as error:
            if not self._attempt.ended:
                # A commit whose reply was lost ends here. The next attempt reads the receipt.
                ending = REFUSED if self._refused else Ending("unknown")
                await self._attempt.raised(error, ending._replace(message=type(error).__name__))
            raise

    async def _run(self, work: Callable[[], Awaitable[Any]]) -> Any:
        transaction = self._transaction
        if (found := await transaction.begin()) is None:
            self._refused = False
            try:
                value, result = await self._perform(work)
                found = await transaction.commit(result)
            except Exception as error:
                found = await self._after_rollback(error)
            if found is None:
                await self._complete(result, lambda: value)
                return value
        self.replayed = True
        await self._complete(found, partial(self._codec.decode, found))
        return self._codec.decode(found)

    async def _perform(self, work: Callable[[], Awaitable[Any]]) -> tuple[Any, Result]:
        try:
            value = await work()
            if doubt := self._attempt.doubt:
                self._transaction.lost = True
                raise ReceiptError(f"the work has no receipt, because {doubt}")
            return value, self._codec.encode(value)
        except BaseException as error:
            try:
                await self._transaction.rollback()
            except Exception as stuck:
                error.add_note(f"Its transaction could not be rolled back: {stuck!r}")
            if self._database.asks_for_rollback(error):
                raise ReceiptError("the work rolled its transaction back") from error
            raise

    async def _after_rollback(self, error: Exception) -> Result:
        """Returns the receipt that settles the key, or reports the error and raises it.

        An owner that wakes late often fails on its successor's rows before it reaches the
        receipt, and a commit that raised may have landed.
        """
        ending = self._attempt.ending_for(error)
        if self._transaction.lost:  # What was undone is not known, whatever the error.
            ending = Ending("unknown", message=ending.message)
        try:
            if ending.result is None:
                found = await self._transaction.read()
            else:
                found = await self._transaction.commit(ending.result)
        except MismatchError:
            self._refused = True
            raise
        except Exception as unreadable:
            error.add_note(f"Its receipt could not be checked: {unreadable!r}")
            raise error from error.__cause__
        if found is not None:
            # The error may come from a hook that ran after the commit.
            log.warning("A receipt settles %r in spite of an error", self._attempt, exc_info=error)
            return found
        if ending.result is None:
            await self._attempt.raised(error, ending)
        else:
            await self._complete(ending.result)
        raise error

    async def _complete(self, result: Result, value: Callable[[], object] | None = None) -> None:
        enclosed = self._database.enclosed
        await self._receipt.complete(result, self._record, enclosed=enclosed, value=value)

    async def _record(self, ending: Ending) -> None:
        """Records the ending in Semel.

        If that fails the receipt still stands, so the caller gets its result.
        """
        attempt, enclosed = self._attempt, self._database.enclosed
        try:
            if self._receipt.needs_no_wait(attempt._session.timeout, enclosed=enclosed):
                attempt.end_later(ending)
            else:
                await attempt.end(ending, briefly=True)
        except LeaseLostError:
            pass  # The successor completes from the same receipt.
        except SemelError as error:
            attempt.warn_unrecorded(error)
