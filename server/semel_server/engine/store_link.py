"""A server's contact with one store. It does the I/O for `trust.judge`, and obeys it."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from semel_server.core.errors import ConfigError, Reason, Refusal, StoreError
from semel_server.core.limits import SECOND
from semel_server.core.observer import Observer
from semel_server.engine.timers import Timers
from semel_server.stores.base import (
    IDENTITY,
    INCARNATION,
    INSTANCE,
    STANDING,
    GoneError,
    Page,
    Proof,
    ProofError,
    Write,
)
from semel_server.stores.sieve import Found, Sieve
from semel_server.trust.clock import Reading
from semel_server.trust.judge import DISPLACED, judge, testimony_of
from semel_server.trust.marks import CommitMarks
from semel_server.trust.notes import CLOSED, Finding
from semel_server.trust.observe import NOT_OPENED, Lookout
from semel_server.trust.state import Judgement, Observation, Trust

log = logging.getLogger(__name__)

T = TypeVar("T")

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
# How many of the store's latest marks a server holds beside its own. Its next write proves them.
_MARKS_READ = 4
_NEVER = float("-inf")


class View(NamedTuple):
    """The store as a server last judged it. A decision holds only under the view that it had."""

    incarnation: str = ""
    standing: str = ""
    # What a step gets that would grant a key, or that finds none. None while they may.
    refusal: Refusal | None = None


class StoreLink:
    """Every call to the store goes through here, and fails at once while the store is down.

    It adds the proof to each write, and gives times that do not step with the store's clock.
    `Heartbeat` keeps it up to date.
    """

    def __init__(self, name: str, lookout: Lookout, observer: Observer, timers: Timers) -> None:
        self.name = name
        self.timers = timers
        self.store = lookout.store
        self.machine = lookout.machine
        self.timings = lookout.setup.timings
        self.stops_on_loss = lookout.setup.stops_on_loss
        self.has_witness = lookout.setup.has_witness
        self.trust = lookout.first_trust()
        self.view = View()
        self.notes: dict[str, str] = {}
        # Why the store cannot be used. Empty while it can.
        self.cause = "it has not been reached yet"
        # What opening the store showed, until the first look at it.
        self.opened = NOT_OPENED
        # The store's time when this server last regained it.
        self.serving_since = 0
        # Called after each refresh, before anything else can run.
        self.on_refresh: Callable[[], None] = lambda: None
        # Set when a call fails, and when there is something to tell the witness.
        self.suspect = asyncio.Event()
        self.news_for_witness = asyncio.Event()
        self._lookout = lookout
        self._observer = observer
        self._monotonic = lookout.machine.monotonic
        self._marks = CommitMarks(self.machine.random_bytes)
        self._refreshing = asyncio.Lock()
        self._refresh_began = self._last_contact = self._last_commit = self._last_warning = _NEVER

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
        return self.trust.finding

    @property
    def clock_error(self) -> int:
        """By how many microseconds the store's clock is out."""
        clock = self.trust.clock
        return clock.jump.lead if clock.jump else -clock.skew

    @property
    def overdue(self) -> bool:
        """Whether the notes are old through this server's own fault, as after it was frozen."""
        now, heartbeat = self._monotonic(), self.timings.heartbeat
        if self.cause or now - self.trust.seen_at < 2 * heartbeat:
            return False
        return not self._refreshing.locked() or now - self._refresh_began < heartbeat / 2

    def now(self) -> int:
        """The latest that the store's time can be."""
        return self.trust.clock.at(self._monotonic())

    async def read(self, ids: Sequence[bytes]) -> Page:
        return await self._page("read", partial(self.store.read, ids))

    async def scan(self, after: bytes, before: bytes, limit: int, *, open_only: bool) -> Page:
        call = partial(self.store.scan, after, before, limit, open_only=open_only)
        return await self._page("scan", call)

    async def search(self, after: bytes, before: bytes, limit: int, sieve: Sieve) -> Found:
        """It may take seconds, and a failure says little of the store, so it is not observed."""
        self._require_up()
        return await self.store.search(after, before, limit, sieve)

    async def due(self, limit: int) -> Page:
        return await self._page("due", partial(self.store.due, limit))

    async def write(
        self, writes: Sequence[Write], now: int, *, losable: bool = False
    ) -> tuple[int, set[bytes]]:
        """Commit what was decided at `now`. Returns the new version and the ids that lost.

        All of them lose if the store is not as the current view has it. The loss of a `losable`
        write changes no answer, and raises no alarm.
        """
        self._require_up()
        # Starting from the time keeps a key's versions rising even after it was forgotten.
        version = max(now, max([write.expected for write in writes]) + 1)
        # The deadline voids a write that was held up so long that its decision is stale.
        deadline = now - self.trust.clock.skew + int(self.timings.store_call * SECOND)
        marks, view = self._marks, self.view
        generation = self.trust.standing.generation
        mark = marks.timeless_mark(generation) if losable else marks.next_mark(generation, now)
        proof = Proof(view.incarnation, view.standing, marks.held, mark)
        sent = self._monotonic()
        try:
            shown, lost = await self._call(
                "write", self.store.write(writes, version, deadline, proof)
            )
        except ProofError:
            marks.unused(mark)
            self.suspect.set()
            await self.refresh()
            return version, {write.id for write in writes}
        received = self._monotonic()
        if losable or len(lost) == len(writes):
            marks.unused(mark)
        else:
            marks.committed(proof)
            self._last_commit = received
            self.news_for_witness.set()
        if not self._believe(Reading(sent, shown, received)):
            self.suspect.set()
        return version, lost

    async def put_note(self, name: str, value: str) -> bool:
        """Set a note, unless it has changed since it was last read here."""
        self._require_up()
        written = await self.store.put_note(name, value, self.notes.get(name))
        await self.refresh()
        return written

    async def refresh(self, *, routine: bool = False) -> None:
        """Look at the store, and judge it. Raises StoreError if it cannot be used."""
        async with self._refreshing:
            self._refresh_began = self._monotonic()
            # A write that has just committed stands for the others' earlier ones.
            busy = routine and self._refresh_began - self._last_commit < self.timings.heartbeat / 2
            try:
                await self._refresh(reads_latest=not busy)
            except StoreError as error:
                self._fail(error)
                raise
            if self.cause and self._last_warning > _NEVER:
                log.info("store_up", extra={"store": self.name})
            self.cause = ""
            self.on_refresh()

    async def stay_down(self, error: StoreError | ConfigError) -> None:
        """Take the store for down until a refresh succeeds, and go by the witness meanwhile."""
        self._fail(error)
        seen = await self._lookout.observe_outage(self.trust, gone=isinstance(error, GoneError))
        if not self.up:
            self._adopt(judge(self._lookout.setup, self.trust, seen).trust, self.view)

    async def testify(self) -> None:
        witness = self._lookout.witness
        if witness and (it := testimony_of(self._lookout.setup, self.trust, self._marks.held)):
            await witness.testify(it)

    async def _refresh(self, *, reads_latest: bool) -> None:
        for _ in range(_TRIES):
            look = self._lookout.observe(
                self.trust, lambda: self._marks.held, self.opened, reads_latest=reads_latest
            )
            seen = await self._call("notes", look)
            if why := seen.notes.get(CLOSED):
                raise StoreError(why)
            judgement = judge(self._lookout.setup, self.trust, seen)
            self._obey(judgement, seen)
            if not (judgement.notes and await self._put_notes(judgement.notes, seen.notes)):
                break
        if judgement.unusable or not self._believe(seen.time.reading):
            self._last_contact = _NEVER
            raise StoreError(judgement.unusable or "its clock stepped")

    def _obey(self, judgement: Judgement, seen: Observation) -> None:
        """With no pause, so that no write is proved without a mark that the judgement missed."""
        self.opened = NOT_OPENED
        if judgement.unusable == DISPLACED:
            self._fail(StoreError(DISPLACED))
            self._adopt(judgement.trust, self.view)
            return
        if judgement.trust.identity != self.trust.identity:
            self._marks = CommitMarks(self.machine.random_bytes)
        elif not seen.lacking.isdisjoint(seen.held):
            # New writers from here on: the old ones' next marks would cover the loss up.
            kept = set(self._marks.held) - seen.lacking
            self._marks = CommitMarks(self.machine.random_bytes, kept)
        if seen.latest is not None:
            self._marks.read(seen.latest[:_MARKS_READ])
        self.notes = seen.notes
        self._adopt(judgement.trust, View(seen.notes[INCARNATION], seen.notes.get(STANDING, "")))

    def _adopt(self, trust: Trust, view: View) -> None:
        before, self.trust = self.finding, trust
        refusal = _LOST_WRITES if trust.finding and self.stops_on_loss else _SETTLING
        view = View(view.incarnation, view.standing, None if trust.grants else refusal)
        if view != self.view:
            self.view = view
            self.store.expect(view.incarnation)
        if trust.finding and trust.finding.outranks(before):
            about = {"kind": trust.finding.kind.value, "cause": trust.finding.summary}
            log.error("store_lost_writes", extra={"store": self.name, **about})
        elif before and not trust.finding:
            log.info("store_recovered", extra={"store": self.name})

    async def _put_notes(self, wanted: dict[str, str], stored: dict[str, str]) -> bool:
        """False if the store takes no writes. It still has replays to give."""
        try:
            for name, value in wanted.items():
                await self.store.put_note(name, value, stored.get(name))
        except StoreError:
            return False
        return True

    def _fail(self, error: StoreError | ConfigError) -> None:
        if self.up:
            log.error("store_down", extra={"store": self.name, "cause": str(error)})
        self._last_warning = self._monotonic()
        self.suspect.set()
        self.cause = str(error).removeprefix("store: ")

    def _require_up(self) -> None:
        if self.cause:
            raise StoreError("the store is down")

    async def _page(self, name: str, call: Callable[[], Awaitable[Page]]) -> Page:
        """Rows count only under the view that asked, and by a clock that has not just stepped."""
        for _ in range(_TRIES):
            self._require_up()
            view, sent = self.view, self._monotonic()
            with contextlib.suppress(ProofError):
                shown, rows, cut = await self._call(name, call())
                if self.view is view and self._believe(Reading(sent, shown, self._monotonic())):
                    return Page(shown + self.trust.clock.skew, rows, cut)
            await self.refresh()
            self.suspect.set()
        raise StoreError("the store keeps changing")

    def _believe(self, reading: Reading) -> bool:
        """Learn the store's time from a reply, unless it shows a step."""
        clock = self.trust.clock
        if clock.step(reading, clock.skew, self.timings.clock_step):
            return False
        self.trust = replace(self.trust, clock=clock.narrowed(reading))
        if reading.received - self._last_contact > self.timings.longest_silence:
            self.serving_since = self.now()
        self._last_contact = reading.received
        return True

    async def _call(self, name: str, call: Awaitable[T]) -> T:
        sent = self._monotonic()
        try:
            reply = await call
        except ProofError:
            raise
        except StoreError as error:
            self._observer.store_called(name, self._monotonic() - sent, False)
            if self.up and sent - self._last_warning > self.timings.heartbeat:
                self._last_warning = self._monotonic()
                log.warning("store_call_failed", extra={"store": self.name, "cause": str(error)})
            self._last_contact = _NEVER
            self.suspect.set()
            raise
        self._observer.store_called(name, self._monotonic() - sent, True)
        return reply
