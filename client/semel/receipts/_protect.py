"""Runs work so that it commits together with its receipt, or not at all.

The receipt is written last. So an owner that stalls in the middle of its work does not block its
successor, and finds the successor's receipt in its way when it wakes. Semel is told only about
a receipt that is known to be committed.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from semel._attempt.ending import Ending
from semel._attempt.lifecycle import Lifecycle
from semel._transport import wire
from semel._values import keys
from semel._values.results import Codec
from semel.errors import LeaseLostError, MismatchError, ReceiptError, SemelError
from semel.model import Result
from semel.receipts._database import Database, Row
from semel.v1 import idempotency_pb2 as pb

log = logging.getLogger("semel")

VERSION = 1

# The ids of the handles whose receipts enclose the running code.
_enclosing: ContextVar[tuple[int, ...]] = ContextVar("semel.receipts", default=())
# Who has each handle, at each depth of nesting.
_users: dict[tuple[int, int], object] = {}


@contextmanager
def _alone_on(handle: object) -> Iterator[None]:
    """Calls may nest on one handle. If they overlapped, each could commit or undo the other."""
    enclosing = _enclosing.get()
    place, user = (id(handle), enclosing.count(id(handle))), object()
    if _users.setdefault(place, user) is not user:
        raise ReceiptError(
            "another call is using this connection or session: give each thread or task its own"
        )
    context = _enclosing.set((*enclosing, id(handle)))
    try:
        yield
    finally:
        del _users[place]
        with suppress(ValueError):  # An abandoned task is closed from another context.
            _enclosing.reset(context)


class _Undo(Exception):
    """Rolls back the block that it is raised in."""


class ReceiptRun:
    def __init__(self, attempt: Lifecycle, database: Database, codec: Codec) -> None:
        self._attempt = attempt
        self._database = database
        self._codec = codec
        triple = (attempt.namespace, attempt.scope, attempt.key)
        self._id = {"id": keys.digest("semel.receipt.v1", *triple)}
        self._started = False

    async def run(self, work: Callable[[], Awaitable[Any]]) -> Any:
        try:
            with _alone_on(self._database.handle):
                return await self._run(work)
        except BaseException as error:
            if not self._attempt.ended:
                # A commit whose reply was lost ends here. The next attempt reads the receipt.
                await self._attempt.raised(
                    error,
                    Ending("unknown" if self._started else "retryable", None, type(error).__name__),
                )
            raise

    async def _run(self, work: Callable[[], Awaitable[Any]]) -> Any:
        try:
            async with self._database.transaction():
                transaction, found = await self._find_first()
                if found is None:
                    self._started = True
                    value = await work()
                    result = wire.within_limits(self._codec.encode(value))
                    if not await self._insert(result, transaction):
                        raise _Undo
        except Exception as error:
            if not self._started:
                raise
            found = await self._after_rollback(error)
        if found is not None:
            return await self._adopt(found)
        await self._record(result)
        return value

    async def _after_rollback(self, error: Exception) -> Row:
        """Returns the receipt that settles the key, or reports the error and raises it.

        An owner that wakes late often fails on its successor's rows before it reaches the
        receipt, and a commit that raised may have landed.
        """
        lost_race = isinstance(error, _Undo)
        ending = Ending("unknown") if lost_race else self._attempt.ending_for(error)
        failure = ending.result and wire.within_limits(ending.result)
        found = None
        try:
            with suppress(_Undo):
                async with self._database.transaction():
                    if failure is None or not await self._insert(failure):
                        failure = None
                        found = await self._database.query("read", self._id)
                        raise _Undo  # Nothing to commit, least of all the caller's earlier writes.
        except Exception as unreadable:
            if lost_race:
                raise
            error.add_note(f"Its receipt could not be checked: {unreadable!r}")
            raise error from error.__cause__
        if found is not None:
            if not lost_race:  # It may come from a hook that ran after the commit.
                log.warning(
                    "A receipt settles %r in spite of an error", self._attempt, exc_info=error
                )
            return found
        if lost_race:
            raise ReceiptError("the work rolled back the transaction that its receipt belongs to")
        if failure is None:
            await self._attempt.raised(
                error, Ending("unknown", None, ending.message) if ending.finishes else ending
            )
        else:
            await self._record(failure)
        raise error

    async def _find_first(self) -> tuple[int, Row | None]:
        """Returns the id of the transaction, and the receipt if there is one."""
        if self._attempt.previous_unknown:
            # A trial insert waits for a predecessor that has written its receipt but not yet
            # committed, where a read would miss it and the work would run for nothing.
            with suppress(_Undo):
                async with self._database.savepoint():
                    # One that finds a receipt changes nothing. It is left standing as a write,
                    # so that an enclosing attempt waits for the commit that the receipt may need.
                    if await self._insert(Result()):
                        raise _Undo
        row = await self._database.query("read_with_transaction", self._id)
        assert row is not None
        return row[0], None if row[1] is None else row[1:]

    async def _insert(self, result: Result, transaction: int | None = None) -> bool:
        attempt = self._attempt
        row = {
            **self._id,
            "namespace": attempt.namespace,
            "scope": attempt.scope,
            "key": attempt.key,
            "fingerprint": attempt.fingerprints.basic,
            "version": VERSION,
            "result": wire.result_message(result).SerializeToString(),
            "transaction": transaction,
        }
        return await self._database.query("insert_if_absent", row) is not None

    def _read(self, row: Row) -> Result:
        fingerprint, version, data = row
        if fingerprint != self._attempt.fingerprints.basic:
            raise MismatchError(f"{self._attempt.name} has a receipt for another payload")
        if version != VERSION:
            raise ReceiptError(f"the receipt has version {version}, which needs a newer client")
        return wire.read_result(pb.Result.FromString(bytes(data)))

    async def _adopt(self, row: Row) -> Any:
        result = self._read(row)
        await self._record(result)
        return self._codec.decode(result)

    async def _record(self, result: Result) -> None:
        """Tells Semel. If that fails the receipt still stands, so the caller gets its result."""
        attempt = self._attempt
        if self._database.enclosed:
            # The caller may yet roll back, and not every library says so. Until it commits the
            # outcome is unknown, and a retry waits on the receipt's row.
            ending = Ending("unknown", None, "waiting for the caller's commit")
            self._database.after_commit("read", self._id, self._committed)
        else:
            ending = Ending("final" if result.failed else None, result)
        try:
            await attempt.end(ending, briefly=True)
        except LeaseLostError:
            pass  # The successor completes from the same receipt.
        except SemelError as error:
            attempt.warn_unrecorded(error)

    def _committed(self, row: Row) -> None:
        with suppress(MismatchError):
            result = self._read(row)
            if not result.failed:  # Only Complete may follow a Fail as unknown.
                self._attempt.end_later(Ending(None, result))
