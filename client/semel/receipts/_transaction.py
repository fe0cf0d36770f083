"""The transaction in which a function's work commits together with its receipt, or not at all."""

import os
from contextlib import AbstractAsyncContextManager

from semel._attempt.lifecycle import Lifecycle
from semel.errors import ReceiptError
from semel.model import Result
from semel.receipts import _sharing
from semel.receipts._database import Database, Row
from semel.receipts._receipt import Receipt


class _Undo(Exception):
    """Rolls back the block that it is raised in."""


class FunctionTransaction:
    """Commits a function's writes together with its receipt.

    Once the attempt is granted: `begin`; unless that found a result, run the work, and then
    `commit` or `rollback`. No step ends the attempt.
    """

    lost = False
    """The work's transaction was ended by something else, or could not be rolled back."""

    def __init__(self, attempt: Lifecycle, database: Database, receipt: Receipt) -> None:
        self._attempt = attempt
        self._database = database
        self._receipt = receipt
        self._open: AbstractAsyncContextManager[None] | None = None
        self._transaction_id: int | None = None
        self._marker: bytes | None = None

    async def begin(self) -> Result | None:
        """Returns the result of an earlier attempt, or else leaves a transaction open."""
        if self._attempt.previous_unknown:
            await self._enter()
            try:
                if found := await self._receipt.await_predecessor(self._database):
                    return found
            finally:
                await self.rollback()
        await self._enter()
        try:
            row = await self._read_first()
        except BaseException:
            await self.rollback()
            raise
        if row is None:
            return None
        await self.rollback()
        return self._receipt.result_in(row)

    async def commit(self, result: Result) -> Result | None:
        """Adds the receipt and commits. Returns the result of a rival that got there first.

        After `rollback` it commits the receipt alone, as for a final failure.
        """
        if self._open is None:
            await self._enter()
        # The receipt is one of the attempt's writes, so a success waits for the caller's commit.
        self._attempt.activate()
        try:
            won = await self._unmark() and await self._receipt.insert(
                self._database, result, transaction=self._transaction_id
            )
        except BaseException:
            await self.rollback()
            raise
        finally:
            self._attempt.deactivate()
        if won:
            await self._leave(None)
            return None
        await self.rollback()
        if (found := await self.read()) is None:
            self.lost = True
            raise ReceiptError("the work rolled back the transaction that its receipt belongs to")
        return found

    async def rollback(self) -> None:
        """Undoes the work. Does nothing if no transaction is open."""
        if self._open is not None:
            try:
                await self._leave(_Undo())
            except Exception:
                self.lost = True
                raise

    async def read(self) -> Result | None:
        """Looks for the receipt, once the work's transaction is over."""
        await self._enter()
        try:
            return await self._receipt.find(self._database, latest=True)
        finally:
            await self.rollback()  # Nothing to commit, least of all the caller's earlier writes.

    async def _read_first(self) -> Row | None:
        """Reads the receipt, and notes what will show that the work kept to this transaction."""
        named = {"id": self._receipt.id}
        if self._database.dialect == "postgresql":
            row = await self._database.first("read_with_transaction", named)
            assert row is not None
            self._transaction_id = row[0]
            return None if row[1] is None else row[1:]
        # These databases cannot be asked about a transaction, so a row of ours marks it. On SQLite
        # that also takes the write lock, which a transaction that has read may not wait for.
        self._marker = os.urandom(32)
        await self._receipt.insert(self._database, Result(), row_id=self._marker)
        return await self._database.first("read", named)

    async def _unmark(self) -> bool:
        """Deletes the marker row. Returns False if it has gone, because of a rollback."""
        marker, self._marker = self._marker, None
        return marker is None or bool(await self._database.query("delete", {"id": marker}))

    async def _enter(self) -> None:
        self._transaction_id = self._marker = None
        _sharing.take(self._database.handle, self._attempt)
        try:
            block = self._database.transaction()
            await block.__aenter__()
        except BaseException:
            _sharing.give_back(self._database.handle, self._attempt)
            raise
        self._open = block

    async def _leave(self, error: _Undo | None) -> None:
        block, self._open = self._open, None
        assert block is not None
        try:
            await block.__aexit__(None if error is None else _Undo, error, None)
        finally:
            _sharing.give_back(self._database.handle, self._attempt)
