"""Hooks into a route's database handle, which the route may commit and roll back as it likes.

There is one module for each library. Each sees the route's commits coming, so that the first can
carry the receipt, and otherwise leaves the handle as the route expects to find it.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from importlib import import_module
from typing import Any, TypeVar

from semel.receipts._database import Database, database_for

T = TypeVar("T")
Write = Callable[[Database], Coroutine[Any, Any, None]]
"""Adds a receipt to the open transaction. If it raises, that transaction must not commit."""


class RouteHandle(ABC):
    """Controls a route's connection or session, so that its first commit carries the receipt.

    `start` comes before the route, and `stop` after it. If the route has not `committed` by then,
    `commit` or `rollback` follows. Pass every coroutine to `run`.
    """

    committed = False
    """The route has committed for itself."""
    autocommitted = False
    """Without Semel each statement would have committed at once, so the transaction is Semel's."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def run(self, step: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Runs one of this class's coroutines in the way that its library needs."""
        return step

    @abstractmethod
    def trial(self, *, writes: bool) -> AbstractAsyncContextManager[Database]:
        """Gives a block for Semel's own statements, which leaves the handle as it was."""

    @abstractmethod
    async def start(self, before_commit: Write) -> None:
        """Has `before_commit` run inside each of the route's commits, until one succeeds."""

    @abstractmethod
    def stop(self) -> None:
        """Lets go of the handle. It may be called twice, and does no I/O."""

    async def flush(self) -> None:  # noqa: B027 - only an ORM session has changes to send.
        """Gives an ORM's new rows their ids."""

    @property
    @abstractmethod
    def failed(self) -> bool:
        """Whether a statement has failed, so that the open transaction can only be rolled back."""

    @property
    def marked_for_rollback(self) -> bool:
        """Whether the framework will roll the transaction back, after an error or on request."""
        return False

    @property
    def enclosed(self) -> bool:
        """Whether the route ran inside a transaction that its caller began and has yet to end."""
        return False

    @abstractmethod
    async def commit(self, write: Write) -> None:
        """Runs `write`, and commits it with all that is open, unless that is `enclosed`."""

    @abstractmethod
    async def rollback(self) -> None:
        """Undoes what the route has written."""

    async def commit_apart(self, write: Write) -> None:
        """`commit` on another connection, for a handle that is busy or has been given back."""
        await self.commit(write)


def route_handle(handle: object) -> RouteHandle:
    """Returns the `RouteHandle` for a connection or session.

    It raises ReceiptError for one that cannot carry a receipt, so call it before the Claim.
    """
    database = database_for(handle)
    database.check()
    route: RouteHandle = import_module(f"{__name__}.{database.library}").adapt(database)
    return route
