"""A server's contact with one store: its time, its health and its shared notes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from semel_server.core.errors import ConfigError, Reason, Refusal, StoreError
from semel_server.core.limits import SECOND
from semel_server.core.observer import Observer
from semel_server.core.timings import Timings
from semel_server.engine.clock import Reading, StoreClock
from semel_server.engine.findings import Finding, SharedClock, Standing
from semel_server.engine.guard import Guard
from semel_server.engine.witness import Witness
from semel_server.stores.base import (
    IDENTITY,
    INCARNATION,
    INSTANCE,
    STANDING,
    GoneError,
    Page,
    Proof,
    ProofError,
    Store,
    Write,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

# While this note is not empty, it says why nobody may use the store.
CLOSED = "closed"
_LOST_WRITES = Refusal(
    Reason.STORE_LOST_WRITES,
    "the store has lost acknowledged writes; nothing is granted until an operator has run"
    " `semel recover`",
)
_SETTLING = Refusal(
    Reason.STORE_UNAVAILABLE,
    "the store has just restarted or changed, and is being checked; send the request again",
)
# How often a read or a refresh starts again because the store changed under it.
_TRIES = 5


class View(NamedTuple):
    """The store as a server last judged it. A decision holds only under the view that it had."""

    incarnation: str = ""
    standing: str = ""
    # What a step gets that would grant a key, or that finds none. None while they may.
    refusal: Refusal | None = None


class StoreLink:
    """Every call to the store goes through here, and fails at once while the store is down.

    It adds the proof to each write, and gives times that `StoreClock` has steadied. `Heartbeat`
    keeps it up to date.
    """

    def __init__(
        self,
        name: str,
        store: Store,
        observer: Observer,
        timings: Timings,
        witness: Witness | None = None,
        *,
        stops_on_loss: bool = True,
    ) -> None:
        self.timings = timings
        self.name = name
        self.store = store
        self.clock = StoreClock(timings)
        self.guard = Guard(store, witness, timings, follows_any_store=not stops_on_loss)
        self.stops_on_loss = stops_on_loss
        # Why the store cannot be used. Empty while it can.
        self.cause = "it has not been reached yet"
        self.view = View()
        self.standing = Standing()
        self.notes: dict[str, str] = {}
        # The store's time when this server last regained it.
        self.serving_since = 0
        # Called after each refresh, before anything else can run.
        self.on_refresh: Callable[[], None] = lambda: None
        # Set when a call fails, and when a write commits.
        self.suspect = asyncio.Event()
        self.committed = asyncio.Event()
        self._observer = observer
        self._stored_notes: dict[str, str] = {}
        self._refreshing = asyncio.Lock()
        self._last_contact = self._last_warning = float("-inf")
        self._refresh_began = self._notes_read = self._closed_until = float("-inf")

    @property
    def up(self) -> bool:
        return not self.cause

    @property
    def identity(self) -> str:
        """Empty until the store has been reached."""
        return self.notes.get(IDENTITY, "")

    @property
    def instance(self) -> str:
        """Names the store apart from its clones, where it can tell them apart."""
        return self.identity + self.notes.get(INSTANCE, "")

    @property
    def finding(self) -> Finding | None:
        return self.guard.finding

    @property
    def overdue(self) -> bool:
        """Whether the notes are old through this server's own fault, as after it was frozen."""
        now, heartbeat = time.monotonic(), self.timings.heartbeat
        if self.cause or now - self._notes_read < 2 * heartbeat:
            return False
        return not self._refreshing.locked() or now - self._refresh_began < heartbeat / 2

    async def read(self, ids: Sequence[bytes]) -> Page:
        return await self._page("read", partial(self.store.read, ids))

    async def scan(self, after: bytes, before: bytes, limit: int, *, open_only: bool) -> Page:
        call = partial(self.store.scan, after, before, limit, open_only=open_only)
        return await self._page("scan", call)

    async def due(self, limit: int) -> Page:
        return await self._page("due", partial(self.store.due, limit))

    async def write(self, writes: Sequence[Write], now: int) -> tuple[int, set[bytes]]:
        """Commit what was decided at `now`. Returns the new version and the ids that lost.

        All of them lose if the store is not as the current view has it.
        """
        self._require_up()
        # Starting from the time keeps a key's versions rising even after it was forgotten.
        version = max(now, max([write.expected for write in writes]) + 1)
        # The deadline voids a write that was held up so long that its decision is stale.
        deadline = now - self.clock.skew + int(self.timings.store_call * SECOND)
        trail, proof = self.guard.trail, self._proof()
        sent = time.monotonic()
        try:
            shown, lost = await self._call(
                "write", self.store.write(writes, version, deadline, proof)
            )
        except ProofError:
            trail.unused(proof.mark)
            self.suspect.set()
            await self.refresh()
            return version, {write.id for write in writes}
        if len(lost) < len(writes):
            trail.committed(proof)
            self.committed.set()
        else:
            trail.unused(proof.mark)
        if not self._sample(Reading(sent, shown, time.monotonic())):
            self.suspect.set()
        return version, lost

    async def mark(self) -> None:
        """Leave a mark and nothing else."""
        trail, proof = self.guard.trail, self._proof()
        try:
            await self._call("mark", self.store.mark(proof))
        except ProofError:
            trail.unused(proof.mark)
            self.suspect.set()
        else:
            trail.committed(proof)
            self.committed.set()

    async def put_note(self, name: str, value: str) -> bool:
        """Set a note, unless it has changed since it was last read here."""
        self._require_up()
        written = await self.store.put_note(name, value, self._stored_notes.get(name))
        await self.refresh()
        return written

    async def refresh(self) -> None:
        """Read the store's time and notes, and judge it. Raises StoreError if it cannot be used."""
        async with self._refreshing:
            self._refresh_began = time.monotonic()
            finding = self.finding
            try:
                await self._refresh()
            except StoreError as error:
                if isinstance(error, GoneError):
                    self.guard.find_gone(self.clock.now())
                    self.view = self.view._replace(refusal=self._refusal())
                self.fail(error)
                raise
            finally:
                self._report_finding(finding)
            if self.cause and self._last_warning > float("-inf"):
                log.info("store_up", extra={"store": self.name})
            self.cause = ""
            self.on_refresh()

    def fail(self, error: StoreError | ConfigError) -> None:
        """Take the store for down until a refresh succeeds."""
        if self.up:
            log.error("store_down", extra={"store": self.name, "cause": str(error)})
        self._last_warning = time.monotonic()
        self.suspect.set()
        self.cause = str(error).removeprefix("store: ")

    def hear_of_voids(self) -> None:
        """Let the notes show the latest time to which copies were voided, whoever said so."""
        voids = {name: str(until) for name, until in self.guard.voids.items()}
        self.notes = self._stored_notes | voids

    async def _refresh(self) -> None:
        for tries_left in reversed(range(_TRIES)):
            sent = time.monotonic()
            shown, notes = await self._call("notes", self.store.notes())
            reading = Reading(sent, shown, time.monotonic())
            if IDENTITY not in notes:
                raise GoneError("the store has been emptied")
            if why := notes.get(CLOSED):
                raise StoreError(why)
            standing = Standing.from_notes(notes)
            wanted = await self.guard.review(notes, standing, shown + standing.clock.skew)
            if not self.guard.displaced:
                wanted = replace(wanted, clock=await self._review_clock(reading, standing))
            if (
                wanted == standing
                or not tries_left
                or not await self._store_standing(notes, wanted)
            ):
                break
        self.guard.conclude(notes, standing)
        if not self.identity and self._last_warning > float("-inf"):
            # Calls were let in for Redis's replays alone, before their routes could be confirmed.
            self._closed_until = time.monotonic() + self.timings.heartbeat
        view = View(notes[INCARNATION], notes.get(STANDING, ""), self._refusal())
        if view != self.view:
            self.view = view
            self.store.expect(view.incarnation)
        if self.guard.displaced:
            raise StoreError("the store was emptied or replaced since this server started")
        self.standing, self._stored_notes, self._notes_read = standing, notes, sent
        self.hear_of_voids()
        if self.clock.leap or not self._sample(reading):
            self._last_contact = float("-inf")
            raise StoreError(self.clock.leap.summary if self.clock.leap else "its clock stepped")
        await self._restore_voids()

    async def _review_clock(self, reading: Reading, standing: Standing) -> SharedClock:
        last_mark = 0
        if self.clock.needs_last_mark(reading, standing.clock):
            # Other servers go on leaving marks after the reading.
            latest = reading.shown + max(self.clock.skew, standing.clock.skew)
            last_mark = await self.store.last_mark(latest + int(self.timings.clock_step * SECOND))
        return self.clock.review(reading, standing.clock, last_mark)

    async def _store_standing(self, notes: dict[str, str], standing: Standing) -> bool:
        """False if the store takes no writes. It still has replays to give."""
        try:
            await self.store.put_note(STANDING, standing.as_note(notes), notes.get(STANDING))
        except StoreError:
            return False
        return True

    async def _restore_voids(self) -> None:
        for name in self.guard.voids:
            stored = self._stored_notes.get(name)
            if stored != self.notes[name]:
                with contextlib.suppress(StoreError):
                    await self.store.put_note(name, self.notes[name], stored)

    def _refusal(self) -> Refusal | None:
        if self.stops_on_loss and self.guard.finding:
            return _LOST_WRITES
        unsettled = self.stops_on_loss and not self.guard.settled
        return _SETTLING if unsettled or time.monotonic() < self._closed_until else None

    def _report_finding(self, before: Finding | None) -> None:
        if self.finding and self.finding.outranks(before):
            about = {"kind": self.finding.kind.value, "cause": self.finding.summary}
            log.error("store_lost_writes", extra={"store": self.name, **about})
        elif before and not self.finding:
            log.info("store_recovered", extra={"store": self.name})

    def _proof(self) -> Proof:
        trail, view = self.guard.trail, self.view
        mark = trail.next_mark(self.standing.generation, self.clock.now())
        return Proof(view.incarnation, view.standing, trail.marks, mark)

    def _require_up(self) -> None:
        if self.cause:
            raise StoreError("the store is down")

    async def _page(self, name: str, call: Callable[[], Awaitable[Page]]) -> Page:
        """Rows count only under the view that asked, and by a clock that has not just stepped."""
        for _ in range(_TRIES):
            self._require_up()
            view, sent = self.view, time.monotonic()
            with contextlib.suppress(ProofError):
                now, rows, cut = await self._call(name, call())
                if self.view is view and self._sample(Reading(sent, now, time.monotonic())):
                    return Page(now + self.clock.skew, rows, cut)
            await self.refresh()
            self.suspect.set()
        raise StoreError("the store keeps changing")

    def _sample(self, reading: Reading) -> bool:
        if not self.clock.sample(reading):
            return False
        if reading.received - self._last_contact > self.timings.longest_silence:
            self.serving_since = self.clock.now()
        self._last_contact = reading.received
        return True

    async def _call(self, name: str, call: Awaitable[T]) -> T:
        sent = time.monotonic()
        try:
            reply = await call
        except ProofError:
            raise
        except StoreError as error:
            self._observer.store_called(name, time.monotonic() - sent, False)
            if self.up and sent - self._last_warning > self.timings.heartbeat:
                self._last_warning = time.monotonic()
                log.warning("store_call_failed", extra={"store": self.name, "cause": str(error)})
            self._last_contact = float("-inf")
            self.suspect.set()
            raise
        self._observer.store_called(name, time.monotonic() - sent, True)
        return reply
