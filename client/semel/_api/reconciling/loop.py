"""The reconciling loop, which serves both clients, `semel reconcile` and the gateway.

It runs on an event loop. The blocking client starts one for it, and `find` then runs in threads.
"""

import asyncio
import logging
import random
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import Any, Literal, TypedDict

from semel._api.reconciling.admin import Doubts, Name, doubt_of
from semel._api.reconciling.callbacks import Callbacks
from semel._api.reconciling.found import after_for, result_for
from semel._attempt.after import Following
from semel._attempt.doubt import Doubt, NotKnown, Receipted, Unusable
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._transport import wire
from semel._transport.session import BaseClient
from semel._values.keys import key_hash, wire_scope
from semel.errors import (
    AuthError,
    InvalidArgumentError,
    SemelError,
    UnknownNamespaceError,
)
from semel.model import Findings, Span
from semel.v1 import admin_pb2

log = logging.getLogger("semel.reconciler")

Finding = Literal["happened", "nothing_happened", "not_known", "unusable", "overtaken"]

_UNSETTLED = ("not_known", "unusable")
_LONGEST_BACK_OFF = 900.0
_NAME_CHARACTERS = 128
# A round lists again after each third of what is left, or after this many keys if that is more.
_LEAST_BETWEEN_LISTINGS = 500


class ReconcilerOptions(TypedDict, total=False):
    """The keyword arguments of `reconciler`."""

    older_than: Span
    interval: Span
    concurrency: int
    timeout: Span
    name: str


class BaseReconciler:
    """What Reconciler and AsyncReconciler share."""

    unsettled = 0
    """How many keys the last round left in doubt."""
    last_round_at: float | None = None
    """When a round last reached its end, as `time.time()` gives it."""

    def __init__(
        self,
        client: BaseClient,
        operation: str,
        find: Callable[[Doubt], Any],
        *,
        older_than: Span = 300,
        interval: Span = 10,
        concurrency: int = 20,
        timeout: Span = 30,
        name: str | None = None,
    ) -> None:
        if not (isinstance(operation, str) and callable(find)):
            raise TypeError('give an operation and a function, as in reconciler("charge", find)')
        wire_scope(operation)
        self.operation = operation
        self._client = client
        self._find = find
        self._older_than = wire.seconds("older_than", older_than)
        self._interval = wire.seconds("interval", interval)
        self._timeout = wire.seconds("timeout", timeout)
        if not (self._interval and self._timeout):
            raise InvalidArgumentError("interval and timeout must be more than 0")
        if type(concurrency) is not int or concurrency < 1:
            raise InvalidArgumentError(f"concurrency must be 1 or more, not {concurrency!r}")
        self._concurrency = concurrency
        self._name = f"reconciler on {socket.gethostname()}" if name is None else name
        if not (0 < len(self._name) <= _NAME_CHARACTERS and self._name.isprintable()):
            raise InvalidArgumentError(f"name must be 1 to {_NAME_CHARACTERS} printable characters")
        self._callbacks = Callbacks(concurrency)
        self._counts: Counter[str] = Counter()
        # For each key that could not be settled: when to ask again, and how long that wait is.
        self._backing_off: dict[Name, tuple[float, float]] = {}
        self._stopped = False
        self._wake: Callable[[], object] = lambda: None

    @property
    def findings(self) -> Findings:
        """All that it has found since it was made."""
        return Findings(**self._counts)

    def stop(self) -> None:
        """Makes `run` return once the keys in hand are done. Any thread may call it."""
        self._stopped = True
        with suppress(RuntimeError):  # The loop has closed.
            self._wake()

    async def _check_access(self) -> None:
        """A wrong token or namespace stops it at its start. An outage does not."""
        with closing(self._doubts()) as doubts:
            try:
                await doubts.probe()
            except (AuthError, UnknownNamespaceError, InvalidArgumentError):
                raise
            except SemelError as error:
                self._log_outage(error)

    async def _run(self) -> None:
        await self._check_access()
        await self._keep_settling()

    async def _keep_settling(self) -> None:
        stopped = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, stopped.set)
        with closing(self._doubts()) as doubts:
            while not self._stopped:
                try:
                    await self._round(doubts)
                except SemelError as error:
                    self._log_outage(error)
                with suppress(TimeoutError):
                    await asyncio.wait_for(stopped.wait(), self._interval)

    async def _run_once(self) -> Findings:
        before = self._counts.copy()
        self._backing_off.clear()
        with closing(self._doubts()) as doubts:
            await self._round(doubts)
        return Findings(**(self._counts - before))

    def _doubts(self) -> Doubts:
        return Doubts(self._client._session(), self.operation, self._older_than, self._name)

    async def _round(self, doubts: Doubts) -> None:
        """Reconcilers share the work with no leader: each takes the keys in a random order, and
        reads a key again just before it asks about it."""
        due, overtaken = await doubts.names(), self._counts["overtaken"]
        self._backing_off = {n: wait for n, wait in self._backing_off.items() if n in due}
        now = time.monotonic()
        due -= {name for name, (until, _) in self._backing_off.items() if now < until}
        while due and not self._stopped:
            size = min(len(due), max(len(due) // 3, _LEAST_BETWEEN_LISTINGS))
            part = random.sample(list(due), size)
            await self._settle_all(doubts, iter(part))
            if due := due.difference(part):
                due &= await doubts.names()
        if self._counts["overtaken"] > overtaken:  # Most of those are settled by now.
            left = await doubts.names()
            self._backing_off = {n: wait for n, wait in self._backing_off.items() if n in left}
        self.unsettled, self.last_round_at = len(self._backing_off), time.time()

    async def _settle_all(self, doubts: Doubts, names: Iterator[Name]) -> None:
        errors: list[SemelError] = []

        async def work() -> None:
            while not (self._stopped or errors) and (name := next(names, None)):
                try:
                    if entry := await doubts.entry(name):
                        self._note(name, *await self._settle(doubts, entry))
                except SemelError as error:
                    errors.append(error)

        async with asyncio.TaskGroup() as workers:
            for _ in range(self._concurrency):
                workers.create_task(work())
        if errors:
            raise errors[0]

    async def _settle(self, doubts: Doubts, entry: admin_pb2.Entry) -> tuple[Finding, str]:
        """Returns the finding, and why if it settles nothing. Raises only if Semel fails."""
        doubt, result, after = doubt_of(entry), None, None
        try:
            async with self._calling("find"):
                found = await self._callbacks.call(partial(self._find, doubt))
                if found is not NOTHING_HAPPENED:
                    result = result_for(entry, found)
                    after = after_for(entry, result)
            receipt = found.fingerprints if isinstance(found, Receipted) else None
            resolve = partial(doubts.resolve, entry, result, receipt)
            # `after=` acts, so it does not run for a finding that would be refused.
            refusal = await resolve(dry_run=True) if after else None
            if after and not refusal:
                async with self._calling("after="):
                    with Following(doubt):
                        await self._callbacks.call(after)
        except NotKnown as why:
            return "not_known", str(why)
        except Unusable as why:
            return "unusable", str(why)
        if refusal := refusal or await resolve(dry_run=False):
            changed = refusal.reason in ("RECORD_CHANGED", "NOT_IN_DOUBT")
            return "overtaken" if changed else "unusable", str(refusal)
        return "nothing_happened" if result is None else "happened", ""

    @asynccontextmanager
    async def _calling(self, what: str) -> AsyncIterator[None]:
        """Only an exception's class is logged, since its message may quote a label."""
        try:
            async with asyncio.timeout(self._timeout) as limit:
                yield
        except (NotKnown, Unusable):
            raise
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            if limit.expired():
                raise NotKnown(f"{what} took more than {self._timeout:g} s") from None
            raise NotKnown(f"{what} raised {type(error).__qualname__}{_place(error)}") from None

    def _note(self, name: Name, finding: Finding, why: str) -> None:
        self._counts[finding] += 1
        _, waited = self._backing_off.pop(name, (0, 0))
        if finding not in ("happened", "nothing_happened"):
            wait = max(self._interval, min(2 * waited, _LONGEST_BACK_OFF))
            self._backing_off[name] = time.monotonic() + wait, wait
        self._log_finding(key_hash(name[1]), name[2], finding, why)

    def _log_finding(self, key: str, attempt: int, finding: Finding, why: str) -> None:
        level = logging.WARNING if finding in _UNSETTLED else logging.INFO
        said = f"{finding} ({why})" if why else finding
        log.log(level, "%s, key hash %s, attempt %d: %s", self.operation, key, attempt, said)

    def _log_outage(self, error: SemelError) -> None:
        log.warning("The reconciler of %s will try again: %s", self.operation, error)


def _place(error: BaseException) -> str:
    """Where the exception was raised."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return "" if last is None else f" at {last.tb_frame.f_code.co_filename}:{last.tb_lineno}"


class Reconciler(BaseReconciler):
    """What `Client.reconciler` returns. `find` is called in several threads at once."""

    def run(self) -> None:
        """Settles keys until `stop`, and outlasts any outage."""
        asyncio.run(self._run())

    def run_once(self) -> Findings:
        """Asks once about every key in doubt that is old enough. Raises if Semel fails."""
        return asyncio.run(self._run_once())


class AsyncReconciler(BaseReconciler):
    """What `AsyncClient.reconciler` returns."""

    async def run(self) -> None:
        """Settles keys until `stop` or cancellation, and outlasts any outage."""
        await self._run()

    async def run_once(self) -> Findings:
        """Asks once about every key in doubt that is old enough. Raises if Semel fails."""
        return await self._run_once()
