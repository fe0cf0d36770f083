"""The reconciling loop, which serves both clients, `semel reconcile` and the gateway.

It runs on an event loop. The blocking client starts one for it, and `find` then runs in threads.
"""

import asyncio
import logging
import math
import random
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import Any, Literal, NamedTuple, TypedDict

from semel._api.reconciling.admin import DoubtsClient, doubt_of, has_changed
from semel._api.reconciling.callbacks import Callbacks
from semel._api.reconciling.found import after_for, result_for
from semel._attempt.after import AfterActivity
from semel._attempt.doubt import Doubt, NotKnown, Receipted, Unusable
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._transport import wire
from semel._transport.session import BaseClient
from semel._values.keys import wire_scope
from semel.errors import (
    AuthError,
    InvalidArgumentError,
    SemelError,
    UnavailableError,
    UnknownNamespaceError,
)
from semel.model import Findings, Span
from semel.v1 import admin_pb2

log = logging.getLogger("semel.reconciler")

Finding = Literal["happened", "nothing_happened", "not_known", "unusable", "overtaken"]

_UNSETTLED = ("not_known", "unusable")
_LONGEST_BACK_OFF = 900.0
_NAME_CHARACTERS = 128


class _BackOff(NamedTuple):
    """The wait before a key that could not be settled is asked about again."""

    until: float
    seconds: float
    finding: Finding


_NEW = _BackOff(-math.inf, 0, "not_known")


def _name_of(entry: admin_pb2.Entry) -> tuple[str, str, int]:
    return entry.scope, entry.key, entry.record.attempt


class ReconcilerOptions(TypedDict, total=False):
    """The keyword arguments of `reconciler`."""

    older_than: Span
    interval: Span
    concurrency: int
    timeout: Span
    name: str


class BaseReconciler:
    """The loop behind Reconciler and AsyncReconciler: lists keys in doubt, and settles each."""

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
        self._backing_off: dict[tuple[str, str, int], _BackOff] = {}
        self._stopped = False
        self._wake: Callable[[], object] = lambda: None

    @property
    def findings(self) -> Findings:
        """The counts of this reconciler's findings since it was made."""
        return Findings(**self._counts)

    def stop(self) -> None:
        """Makes `run` return once the keys in hand are done. Any thread may call it."""
        self._stopped = True
        with suppress(RuntimeError):  # The loop has closed.
            self._wake()

    async def _check_access(self) -> None:
        """Raises at start for a wrong token or namespace. An outage is only logged."""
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

    def _doubts(self) -> DoubtsClient:
        return DoubtsClient(self._client._session(), self.operation, self._older_than, self._name)

    async def _round(self, doubts: DoubtsClient) -> None:
        """Makes one pass over the keys in doubt, skipping those that are backing off.

        Reconcilers share the work with no leader: each takes a page's keys in a random order, and
        checks that a key is as it was just before it asks about it.
        """
        gone = set(self._backing_off)
        async for page in doubts.pages():
            gone.difference_update(map(_name_of, page))
            now = time.monotonic()
            due = [it for it in page if self._backing_off.get(_name_of(it), _NEW).until <= now]
            random.shuffle(due)
            await self._settle_all(doubts, due)
            if self._stopped:
                return
        for name in gone:
            del self._backing_off[name]
        self.unsettled = sum(it.finding in _UNSETTLED for it in self._backing_off.values())
        self.last_round_at = time.time()

    async def _settle_all(self, doubts: DoubtsClient, due: list[admin_pb2.Entry]) -> None:
        errors: list[SemelError] = []

        async def work() -> None:
            while due and not (self._stopped or errors):
                entry = due.pop()
                try:
                    if await doubts.can_resolve(entry):
                        self._note(entry, *await self._settle(doubts, entry))
                except SemelError as error:
                    errors.append(error)

        async with asyncio.TaskGroup() as workers:
            for _ in range(min(self._concurrency, len(due))):
                workers.create_task(work())
        if errors:
            raise errors[0]

    async def _settle(self, doubts: DoubtsClient, entry: admin_pb2.Entry) -> tuple[Finding, str]:
        """Calls `find` for one key and resolves it.

        Returns the finding, and the reason if the key stays in doubt. Raises if a whole call fails.
        """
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
                    with AfterActivity(doubt):
                        await self._callbacks.call(after)
        except NotKnown as why:
            return "not_known", str(why)
        except Unusable as why:
            return "unusable", str(why)
        refusal = refusal or await resolve(dry_run=False)
        if isinstance(refusal, UnavailableError):
            return "not_known", f"the answer could not be stored: {refusal}"
        if refusal:
            return "overtaken" if has_changed(refusal) else "unusable", str(refusal)
        return "nothing_happened" if result is None else "happened", ""

    @asynccontextmanager
    async def _calling(self, what: str) -> AsyncIterator[None]:
        """Puts a timeout on a user's callback, and turns its errors into NotKnown.

        Only an exception's class is logged, since its message may quote a label.
        """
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

    def _note(self, entry: admin_pb2.Entry, finding: Finding, why: str) -> None:
        """Counts and logs a finding, and backs off from a key that it did not settle."""
        self._counts[finding] += 1
        waited = self._backing_off.pop(_name_of(entry), _NEW).seconds
        if finding not in ("happened", "nothing_happened"):
            seconds = max(self._interval, min(2 * waited, _LONGEST_BACK_OFF))
            back_off = _BackOff(time.monotonic() + seconds, seconds, finding)
            self._backing_off[_name_of(entry)] = back_off
        self._log_finding(entry.key_hash, entry.record.attempt, finding, why)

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
    """Settles keys in doubt from blocking code.

    `Client.reconciler` returns it, and it calls `find` in several threads at once.
    """

    def run(self) -> None:
        """Settles keys until `stop`, and outlasts any outage."""
        asyncio.run(self._run())

    def run_once(self) -> Findings:
        """Asks once about every key in doubt that is old enough. Raises if Semel fails."""
        return asyncio.run(self._run_once())


class AsyncReconciler(BaseReconciler):
    """Settles keys in doubt from async code. `AsyncClient.reconciler` returns it."""

    async def run(self) -> None:
        """Settles keys until `stop` or cancellation, and outlasts any outage."""
        await self._run()

    async def run_once(self) -> Findings:
        """Asks once about every key in doubt that is old enough. Raises if Semel fails."""
        return await self._run_once()
