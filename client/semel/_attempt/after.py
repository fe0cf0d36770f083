"""`after=`: work that follows a receipt's commit, and comes before its key is completed."""

import asyncio
import inspect
import logging
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, Self

from semel._attempt.commits import transactions
from semel._attempt.commits.writes import Wait, Writes
from semel._attempt.current import Activity
from semel._attempt.doubt import Doubt
from semel._attempt.ending import Ending
from semel._transport.sync_async import Driver, finish

log = logging.getLogger("semel")


class AfterActivity(Activity):
    """The activity that `semel.current()` shows inside `after=`.

    No attempt waits for its database writes.
    """

    phase = "after"

    def __init__(self, work: Activity | Doubt) -> None:
        """Copies the work's names, since what waits for a commit must not refer to an attempt."""
        self.namespace, self.scope, self.key = work.namespace, work.scope, work.key
        self.attempt, self.checkpoint = work.attempt, work.checkpoint
        self.protected = isinstance(work, Doubt) or work.protected

    def __enter__(self) -> Self:
        self.activate()
        return self

    def __exit__(self, *exception: object) -> None:
        self.deactivate()


def check_after(after: object, receipt: object) -> None:
    if after is None:
        return
    if receipt is None:
        raise TypeError("after= needs receipt=, which is how a retry knows that the work committed")
    if (
        not callable(after)
        or inspect.isgeneratorfunction(after)
        or inspect.isasyncgenfunction(after)
    ):
        raise TypeError("after= must be a function of the result")


def failed(error: BaseException) -> Ending:
    """The ending when `after=` raises: unknown, so that a retry or a reconciler runs it again."""
    return Ending("unknown", message=f"it committed, and after= raised {type(error).__name__}")


class After:
    """Runs the user's `after=` once. `function` is already bound to its argument."""

    def __init__(self, driver: Driver, work: Activity, function: Callable[[], Any]) -> None:
        self._driver = driver
        self._function = function
        self._activity = AfterActivity(work)
        self._loop = asyncio.get_running_loop() if driver.suspends else None

    async def run(self) -> None:
        with self._activity:
            await self._driver.invoke(self._function)

    def run_once_committed(self, writes: Writes | None) -> bool:
        """Schedules `after=` for when the writes of work with no key commit.

        Returns False, and schedules nothing, if none of them waits for a commit.
        """
        if writes is None or not writes.any_open():
            return False
        own = Writes()
        transactions.share(writes, [own])
        return transactions.await_commit(
            own, lambda: self.run_then(lambda _: None, own.allow(Ending(None)))
        )

    def run_then(self, record: Callable[[Ending], Wait | None], ending: Ending) -> Wait | None:
        """Runs `after=` now that the caller's transaction has ended, then records the ending.

        This is called from inside the library's commit, where the connection cannot be used. So
        the function runs on the event loop, or in a thread that an exit waits for.
        """
        if ending.failure is not None:
            return record(ending)

        async def follow() -> Wait | None:
            try:
                await self.run()
            except BaseException as error:
                log.error("after= raised, so a retry or a reconciler must run it", exc_info=error)
                return record(failed(error))
            return record(ending)

        if self._loop is not None:
            coroutine = follow()
            try:
                _keep(asyncio.run_coroutine_threadsafe(coroutine, self._loop))
            except RuntimeError as closed:
                coroutine.close()
                return record(failed(closed))
            return None
        waits: list[Wait | None] = []
        thread = threading.Thread(
            target=lambda: waits.append(_in_own_thread(follow)), name="semel-after", daemon=False
        )
        thread.start()

        def wait(seconds: float) -> None:
            thread.join(seconds)
            for recorded in filter(None, waits):
                recorded(seconds)

        return wait


_running: set[futures.Future[Any]] = set()


def _keep(future: futures.Future[Any]) -> None:
    """Keeps a future alive until it is done, since an event loop holds its tasks only weakly."""
    _running.add(future)
    future.add_done_callback(_running.discard)


def _in_own_thread(follow: Callable[[], Any]) -> Any:
    try:
        return finish(follow())
    finally:
        close_thread_connections()


def close_thread_connections() -> None:
    """Closes this thread's Django connections, since Django closes only those of requests."""
    if (db := sys.modules.get("django.db")) and sys.modules["django.conf"].settings.configured:
        db.connections.close_all()
