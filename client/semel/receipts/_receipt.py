"""The steps that commit work together with its receipt, or not at all.

The receipt is written last. So an owner that stalls in the middle of its work does not block its
successor, and finds the successor's receipt in its way when it wakes. Semel is told only about
a receipt that is known to be committed.
"""

import os
import threading
from contextlib import AbstractAsyncContextManager, suppress

from semel._attempt.current import Activity
from semel._attempt.ending import Ending
from semel._attempt.lifecycle import Lifecycle
from semel._transport import wire
from semel._values import keys
from semel.errors import MismatchError, ReceiptError
from semel.model import Result
from semel.receipts import _format
from semel.receipts._database import Database, Row

REFUSED = Ending("retryable", message="its receipt refused it", unbind=True)
"""The ending when `begin` raises, or any step raises MismatchError.

A key that Semel had forgotten must not stay tied to a payload that its receipt does not match.
"""

# The attempts that have a transaction on each handle, outermost first.
_users: dict[int, list[Activity]] = {}
_sharing = threading.RLock()


class _Undo(Exception):
    """Rolls back the block that it is raised in."""


class Receipt:
    """One attempt's transaction. The decorator and the framework adapters drive it.

    Once the attempt is granted: `begin`; unless that found a result, run the work, and `commit`
    or `rollback`; then end the attempt with `ending` of the result that stands. No step ends the
    attempt, uses its driver, or needs the thread or context of the step before.
    """

    lost_transaction = False
    """The work's transaction was ended by something else, or could not be rolled back."""

    def __init__(
        self, attempt: Lifecycle, database: Database, *, flush_on_commit: bool = False
    ) -> None:
        """With `flush_on_commit`, the work's own `session.commit()` only flushes."""
        self.suspends = database.suspends
        self._attempt = attempt
        self._database = database
        self._flush_on_commit = flush_on_commit
        self._id = keys.digest("semel.receipt.v1", attempt.namespace, attempt.scope, attempt.key)
        self._open: AbstractAsyncContextManager[None] | None = None
        self._transaction_id: int | None = None
        self._marker: bytes | None = None

    async def begin(self) -> Result | None:
        """Returns the result of an earlier attempt, or else leaves a transaction open."""
        if self._attempt.previous_unknown and (found := await self._await_predecessor()):
            return found
        await self._enter()
        try:
            row = await self._read_first()
        except BaseException:
            await self.rollback()
            raise
        if row is None:
            return None
        await self._leave(None)
        return self._read(row)

    async def commit(self, result: Result) -> Result | None:
        """Adds the receipt and commits. Returns the result of a rival that got there first.

        After `rollback` it commits the receipt alone, as for a final failure.
        """
        if self._open is None:
            await self._enter()
        try:
            won = await self._unmark() and await self._insert(self._id, wire.within_limits(result))
        except BaseException:
            await self.rollback()
            raise
        if won:
            await self._leave(None)
            return None
        await self.rollback()
        if (found := await self.read()) is None:
            self.lost_transaction = True
            raise ReceiptError("the work rolled back the transaction that its receipt belongs to")
        return found

    async def rollback(self) -> None:
        """Undoes the work. Does nothing if no transaction is open."""
        if self._open is not None:
            try:
                await self._leave(_Undo())
            except Exception:
                self.lost_transaction = True
                raise

    async def read(self) -> Result | None:
        """Looks for the receipt, once the work's transaction is over."""
        await self._enter()
        try:
            row = await self._database.first("read_latest", {"id": self._id})
        finally:
            await self.rollback()  # Nothing to commit, least of all the caller's earlier writes.
        return None if row is None else self._read(row)

    def ending(self, result: Result) -> Ending:
        """What to tell Semel about the result that stands."""
        if not self._database.enclosed:
            return Ending.of(result)
        # The caller may yet roll back. Until it commits the outcome is unknown, which keeps no
        # lease, and a retry waits on the receipt's row.
        self._database.after_commit("read", {"id": self._id}, self._committed)
        return Ending("unknown", message="waiting for the caller's commit")

    def _committed(self, row: Row) -> None:
        with suppress(MismatchError):
            result = self._read(row)
            if not result.failed:  # Only Complete may follow a Fail as unknown.
                self._attempt.end_later(Ending.of(result))

    async def _await_predecessor(self) -> Result | None:
        """A trial insert waits for a receipt that is written but not yet committed.

        A read would miss that one, and the work would run for nothing.
        """
        await self._enter()
        try:
            absent = await self._insert(self._id, Result())
            row = None if absent else await self._database.first("read_latest", {"id": self._id})
        except BaseException:
            await self.rollback()
            raise
        if row is None:
            await self.rollback()
            return None
        # The insert changed nothing. It is left standing as a write, so that an enclosing attempt
        # waits for the commit that this receipt may still need.
        await self._leave(None)
        return self._read(row)

    async def _read_first(self) -> Row | None:
        """Reads the receipt, and notes what will show that the work kept to this transaction."""
        if self._database.dialect == "postgresql":
            row = await self._database.first("read_with_transaction", {"id": self._id})
            assert row is not None
            self._transaction_id = row[0]
            return None if row[1] is None else row[1:]
        # These databases cannot be asked about a transaction, so a row of ours marks it. On SQLite
        # that also takes the write lock, which a transaction that has read may not wait for.
        self._marker = os.urandom(32)
        await self._insert(self._marker, Result())
        if row := await self._database.first("read", {"id": self._id}):
            await self._unmark()
        return row

    async def _unmark(self) -> bool:
        """Returns False if the marker has gone, with a transaction that was rolled back."""
        marker, self._marker = self._marker, None
        return marker is None or bool(await self._database.query("delete", {"id": marker}))

    async def _insert(self, row_id: bytes, result: Result) -> bool:
        attempt = self._attempt
        row = {
            "id": row_id,
            "namespace": attempt.namespace,
            "scope": attempt.scope,
            "key": attempt.key,
            "fingerprint": attempt.fingerprints.basic,
            "version": _format.VERSION,
            "result": _format.encode(result, attempt.fingerprints.strict),
            "transaction": self._transaction_id,
        }
        return bool(await self._database.query("insert_if_absent", row))

    def _read(self, row: Row) -> Result:
        fingerprints, result = _format.decode(*row)
        if not fingerprints.matches(self._attempt.fingerprints):
            raise MismatchError(f"{self._attempt.name} has a receipt for another payload")
        return result

    async def _enter(self) -> None:
        self._transaction_id = self._marker = None
        self._take_handle()
        try:
            block = self._database.transaction(flush_on_commit=self._flush_on_commit)
            await block.__aenter__()
        except BaseException:
            self._give_handle_back()
            raise
        self._open = block

    async def _leave(self, error: _Undo | None) -> None:
        block, self._open = self._open, None
        assert block is not None
        try:
            await block.__aexit__(None if error is None else _Undo, error, None)
        finally:
            self._give_handle_back()

    def _take_handle(self) -> None:
        """Calls may nest on one handle. If they overlapped, each could commit or undo the other."""
        with _sharing:
            users = _users.setdefault(id(self._database.handle), [])
            outer = self._attempt.outer
            while users and outer is not users[-1]:
                if outer is None:
                    raise ReceiptError(
                        "another call is using this connection or session: give each thread or "
                        "task its own"
                    )
                outer = outer.outer
            users.append(self._attempt)

    def _give_handle_back(self) -> None:
        with _sharing:
            users = _users[id(self._database.handle)]
            users.remove(self._attempt)
            if not users:
                del _users[id(self._database.handle)]
