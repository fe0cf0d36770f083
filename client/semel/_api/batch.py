"""Many low-level operations, sent together."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from semel._api import operations
from semel._transport.call import Call
from semel._transport.session import Session
from semel._transport.sync_async import BLOCKING, SUSPENDING, Driver, finish
from semel.errors import InvalidArgumentError

P = ParamSpec("P")


def _queued(
    build: Callable[Concatenate[Session, P], Call[Any]],
) -> Callable[Concatenate["BaseBatch", P], None]:
    @wraps(build)
    def method(self: "BaseBatch", /, *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            self._entries.append(build(self._session, *args, **kwargs))
        except InvalidArgumentError as error:
            self._entries.append(error)

    return method


class BaseBatch:
    """Collects operations. It is not a transaction: each one succeeds or fails alone.

    `send` returns, in order, what each method of the client would have returned, or the
    SemelError that it would have raised. Any number of operations may be added.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._entries: list[Call[Any] | InvalidArgumentError] = []

    claim = _queued(operations.claim)
    complete = _queued(operations.complete)
    fail = _queued(operations.fail)
    lookup = _queued(operations.lookup)
    renew = _queued(operations.renew)

    async def _send(self, driver: Driver) -> list[Any]:
        entries, self._entries = self._entries, []
        # A key's second operation waits for its first, so that resends cannot reorder them.
        waves: dict[int, list[Call[Any]]] = {}
        seen: dict[tuple[str, str], int] = {}
        for entry in entries:
            if isinstance(entry, Call):
                name = (entry.request.scope, entry.request.key)
                turn = seen[name] = seen.get(name, 0) + 1
                waves.setdefault(turn, []).append(entry)
        transport = self._session.transport
        for wave in waves.values():
            now = time.monotonic()
            for call in wave:
                call.restart_clock(now)
            transport.start(wave)
            for call in wave:
                if not call.done:
                    await driver.wait(transport, call)
        return [
            (entry.error or entry.result()) if isinstance(entry, Call) else entry
            for entry in entries
        ]


class Batch(BaseBatch):
    def send(self) -> list[Any]:
        return finish(self._send(BLOCKING))


class AsyncBatch(BaseBatch):
    async def send(self) -> list[Any]:
        return await self._send(SUSPENDING)
