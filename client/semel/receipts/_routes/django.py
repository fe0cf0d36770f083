"""Adds the receipt to a view's commit on a Django connection.

A view commits by leaving its outermost `atomic()` block. Inside Semel's transaction that block is
only a savepoint, so importing this module wraps `Atomic`, to commit as such a block ends.
"""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial, wraps
from typing import Any

from django.db import transaction
from django.db.transaction import Atomic

from semel._attempt.commits.transactions import POSTGRES_ABORTED
from semel._transport.sync_async import finish
from semel.receipts._database import Database
from semel.receipts._django import without_commit
from semel.receipts._routes import RouteHandle, Write

# By the id of the connection, until the view ends or commits.
_routes: dict[int, "_DjangoRoute"] = {}


def adapt(database: Database) -> RouteHandle:
    return _DjangoRoute(database)


class _DjangoRoute(RouteHandle):
    _connection: Any
    _write: Write
    _block: Atomic | None = None
    """The `atomic()` block that Semel opened around the view."""
    views_block: Atomic | None = None
    """The open block whose end is a commit."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._connection = database.handle
        self._without_commit = partial(without_commit, database.dialect)
        # A TestCase's transaction stands for none.
        blocks = self._connection.atomic_blocks
        self.autocommitted = all(block._from_testcase for block in blocks)

    @asynccontextmanager
    async def trial(self, *, writes: bool) -> AsyncIterator[Database]:
        if writes:
            with transaction.atomic(self._connection.alias):
                yield self.database
                self._connection.set_rollback(True)
        else:
            yield self.database

    async def start(self, before_commit: Write) -> None:
        self._write = before_commit
        await self._begin()
        # First, since the view may commit inside a wrapper of its own, which removes the last.
        self._connection.execute_wrappers.insert(0, self._without_commit)
        if self.autocommitted:
            _routes[id(self._connection)] = self

    async def _begin(self) -> None:
        block = transaction.atomic(self._connection.alias)
        block.__enter__()
        self._block = block
        if self.database.dialect == "sqlite":
            # Takes the write lock, which a transaction that has read may not wait for.
            try:
                await self.database.query("delete", {"id": b""})
            except BaseException:
                await self.rollback()
                raise

    def stop(self) -> None:
        with suppress(ValueError):
            self._connection.execute_wrappers.remove(self._without_commit)
        if _routes.get(id(self._connection)) is self:
            del _routes[id(self._connection)]

    def innermost_block(self) -> Atomic | None:
        blocks = self._connection.atomic_blocks
        return blocks[-1] if blocks else None

    def is_at_top(self) -> bool:
        return self._block is not None and self.innermost_block() is self._block

    def view_commits(self) -> None:
        try:
            finish(self.commit(self._write))
        except Exception:
            with suppress(Exception):  # The view may go on, and must not do so in autocommit.
                finish(self.rollback())
            finish(self._begin())
            raise
        self.committed = True
        self.stop()

    @property
    def failed(self) -> bool:
        info = getattr(self._connection.connection, "info", None)
        aborted = getattr(info, "transaction_status", None) == POSTGRES_ABORTED
        return aborted or self._connection.closed_in_transaction

    @property
    def marked_for_rollback(self) -> bool:
        return bool(self._connection.needs_rollback)

    @property
    def enclosed(self) -> bool:
        return not self.autocommitted

    async def commit(self, write: Write) -> None:
        await write(self.database)
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(None, None, None)

    async def rollback(self) -> None:
        block, self._block = self._block, None
        if block is None:
            return
        marked = self.marked_for_rollback
        if not marked:  # Asking again would hide from the commit watch why it was marked.
            self._connection.set_rollback(True)
        block.__exit__(None, None, None)
        if marked and self.enclosed:  # Without Semel, the mark would be on the request's block.
            self._connection.set_rollback(True)


def _route_of(block: Atomic) -> _DjangoRoute | None:
    return _routes.get(id(transaction.get_connection(block.using))) if _routes else None


def _is_the_apps() -> bool:
    """Whether the app's own code is opening this `atomic()` block.

    Django and Semel open blocks of their own, as in `get_or_create`, and those are not commits.
    """
    frame: Any = sys._getframe(2)
    while (module := frame.f_globals.get("__name__", "")).startswith("semel._attempt.commits"):
        frame = frame.f_back
    return not module.startswith(("django.", "semel."))


_enter, _exit = Atomic.__enter__, Atomic.__exit__


@wraps(_enter)
def _enter_block(block: Atomic) -> None:
    route = _route_of(block)
    if route is None or not route.is_at_top() or not _is_the_apps():
        return _enter(block)
    # To the view it is outermost, so it may be durable, and its failure must undo only itself.
    route.views_block = Atomic(block.using, savepoint=True, durable=False)
    return _enter(route.views_block)


@wraps(_exit)
def _exit_block(block: Atomic, kind: Any, error: Any, trace: Any) -> None:
    route = _route_of(block)
    if (
        route is None
        or route.views_block is None
        or route.innermost_block() is not route.views_block
    ):
        return _exit(block, kind, error, trace)
    commits = kind is None and not route.marked_for_rollback
    route.views_block = None
    _exit(block, kind, error, trace)
    if commits:
        route.view_commits()


Atomic.__enter__ = _enter_block  # type: ignore[method-assign]
Atomic.__exit__ = _exit_block  # type: ignore[method-assign]
