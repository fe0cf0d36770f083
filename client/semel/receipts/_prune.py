"""Deletes the receipts that no retry needs any more."""

import math
from collections.abc import Sequence

from semel._transport import wire
from semel._transport.call import Call
from semel._transport.session import BaseClient, Session
from semel._transport.sync_async import BLOCKING, SUSPENDING
from semel.errors import InvalidArgumentError
from semel.model import Record, Span, State
from semel.receipts._database import MANY, Database, Row

_DAY = 86400


async def prune(
    database: Database, namespace: str, older_than: Span, client: BaseClient | None
) -> int:
    namespace, seconds = namespace or "default", float(wire.seconds("older_than", older_than))
    if client is not None and not isinstance(client, BaseClient):
        raise TypeError(
            f"client must be a semel.Client or AsyncClient, not {type(client).__name__}"
        )
    own = None
    if client is None:
        client = own = BaseClient(namespace=namespace)
    try:
        pruning = _Pruning(database, namespace, seconds, client._session())
        await pruning.check_age()
        return await pruning.delete()
    finally:
        if own is not None:
            own._close()


class _Pruning:
    """One call of `prune`. It deletes a receipt only when Semel has forgotten its key."""

    def __init__(
        self, database: Database, namespace: str, seconds: float, session: Session
    ) -> None:
        self._database = database
        self._namespace = namespace
        self._seconds = seconds
        self._session = session

    async def check_age(self) -> None:
        """Refuses an age under the time for which the namespace keeps its keys."""
        # An operation may keep its keys for longer than its namespace does, and never for less.
        records = await self._look_up(await self._select("newest"))
        kept = min((_kept_for(each) for each in records if each.result is not None), default=0)
        if self._seconds < kept:
            span = "ever" if kept == math.inf else f"{kept / _DAY:g} days"
            raise InvalidArgumentError(
                f"older_than is {self._seconds / _DAY:g} days, which would delete receipts that "
                f"a retry still needs: the namespace {self._namespace!r} keeps keys for {span}"
            )

    async def delete(self) -> int:
        total, after = 0, b""
        while rows := await self._select("older", after=after, seconds=self._seconds):
            after = bytes(rows[-1][0])
            if ids := await self._unneeded(rows):
                total += len(ids)
                ids += [b""] * (MANY - len(ids))
                async with self._database.transaction():
                    named = {f"id{place}": each for place, each in enumerate(ids)}
                    await self._database.query("delete_many", named)
        return total

    async def _unneeded(self, rows: Sequence[Row]) -> list[bytes]:
        """The ids of the receipts among `rows` that are safe to delete.

        A key in doubt never expires, and only its receipt keeps it from running again.
        """
        records = zip(rows, await self._look_up(rows), strict=True)
        return [bytes(row[0]) for row, record in records if record.state is State.ABSENT]

    async def _select(self, name: str, **parameters: object) -> Sequence[Row]:
        async with self._database.transaction():
            common = {"namespace": self._namespace, "limit": MANY}
            return await self._database.query(name, common | parameters)

    async def _look_up(self, rows: Sequence[Row]) -> list[Record]:
        session = self._session
        requests = (wire.lookup_request(self._namespace, row[1], row[2]) for row in rows)
        calls = [Call("lookup", each, wire.read_lookup, session.timeout) for each in requests]
        session.transport.start(calls)
        driver = SUSPENDING if self._database.suspends else BLOCKING
        for call in calls:
            await driver.wait(session.transport, call)
        return [call.result() for call in calls]


def _kept_for(finished: Record) -> float:
    """The seconds from a key's result to the end of its tombstone."""
    if finished.forgotten_at is None or finished.updated_at is None:
        return math.inf
    return math.floor((finished.forgotten_at - finished.updated_at).total_seconds())
