"""A reconciler's `find` that reads receipts."""

import inspect
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

from semel._attempt.doubt import Doubt, NotKnown, Receipted, Unusable
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._transport.sync_async import BLOCKING, SUSPENDING, Driver, finish
from semel.receipts import _format
from semel.receipts._database import Database, Row, database_for, is_handle
from semel.receipts._receipt import receipt_id

Ask = Callable[[Doubt], Any]


class _Undo(Exception):
    """Rolls back the trial insert."""


class ReceiptFinder:
    """Settles a key in doubt from its receipt, as a reconciler's `find`.

    The reconciler calls it in a thread. For an async handle it returns a coroutine to await.
    """

    def __init__(self, connect: Any, rebuild: Ask | None, otherwise: Ask | None) -> None:
        # Django's `connection` stands for each thread's own.
        self._is_django = is_handle(connect) and type(connect).__module__.startswith("django.")
        if not (self._is_django or callable(connect)):
            raise TypeError(
                "receipts are read several at a time: give a function that opens a connection or "
                "a session, or django.db.connection"
            )
        if not all(ask is None or callable(ask) for ask in (rebuild, otherwise)):
            raise TypeError("rebuild= and otherwise= must be functions of the doubt")
        self._connect = connect
        self._rebuild = rebuild
        self._otherwise = otherwise

    def __call__(self, doubt: Doubt) -> Any:
        opened = self._connect if self._is_django else self._connect()
        if inspect.isawaitable(opened) or hasattr(type(opened), "__aenter__"):
            return self._find(SUSPENDING, opened, doubt)
        return finish(self._find(BLOCKING, opened, doubt))

    async def _find(self, driver: Driver, opened: Any, doubt: Doubt) -> Any:
        async with AsyncExitStack() as stack:
            if driver.suspends:
                if not hasattr(type(opened), "__aenter__"):
                    opened = await opened
                opened = await stack.enter_async_context(opened)
            elif hasattr(type(opened), "__enter__"):
                opened = stack.enter_context(opened)
            row = await _read(database_for(opened, driver), doubt)
        if row is None:
            if doubt.has_receipt:
                return NOTHING_HAPPENED
            if self._otherwise is None:
                raise NotKnown("it has no receipt, but may have acted without one: see otherwise=")
            return await driver.invoke(self._otherwise, doubt)
        fingerprints, result = _format.decode(*row)
        if result is not None:
            return Receipted(result, fingerprints, is_stored=True)
        if self._rebuild is None:
            raise NotKnown("its route committed, and its receipt has no response: see rebuild=")
        if (rebuilt := await driver.invoke(self._rebuild, doubt)) is NOTHING_HAPPENED:
            raise Unusable("rebuild= says that nothing happened, but its route has committed")
        return Receipted(rebuilt, fingerprints, is_stored=False)


async def _read(database: Database, doubt: Doubt) -> Row | None:
    """Reads the key's receipt, after a trial insert that is rolled back.

    A trial insert waits for a commit that is under way, which a read alone would miss.
    """
    row_id = receipt_id(doubt.namespace, doubt.scope, doubt.key)
    trial = {
        **dict.fromkeys(("namespace", "scope", "key", "fingerprint"), ""),
        "id": row_id,
        "version": _format.OPEN,
        "result": b"",
        "transaction": None,
    }
    row = None
    with suppress(_Undo):
        async with database.transaction():
            if not await database.query("insert_if_absent", trial):
                row = await database.first("read_latest", {"id": row_id})
                if row is None:
                    raise NotKnown("its receipt changed while it was read")
            raise _Undo
    return row
