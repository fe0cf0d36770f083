"""Notices a store that has gone back. docs/explanation/lost-writes.md has the reasoning."""

import time
from collections.abc import Mapping

from msgspec.structs import replace

from semel_server.core.limits import SECOND
from semel_server.core.timings import Timings
from semel_server.engine.findings import Finding, Kind, Standing
from semel_server.engine.trail import Trail, first_kept_writer
from semel_server.engine.witness import Resident, Testimony, Witness
from semel_server.stores.base import IDENTITY, INCARNATION, INSTANCE, Mark, Opened, Store

# A note of this name and a namespace's holds the time before which its copies are void.
VOIDS = "redacted/"


class Guard:
    """Holds one server's evidence of what the store must have, and judges the store by it.

    At each heartbeat `StoreLink` calls `review`, stores the standing that it returns, and calls
    `conclude` with the standing that the store then has. `follows_any_store` is for a deployment
    that goes on after a loss.
    """

    def __init__(
        self, store: Store, witness: Witness | None, timings: Timings, *, follows_any_store: bool
    ) -> None:
        self.trail = Trail()
        # The store that this server works on, and whether the last review met another.
        self.identity = ""
        self.displaced = False
        self.finding: Finding | None = None
        self.settled = False
        # The name under which copies may be read, if any may, and whether they may be written.
        self.copies = ""
        self.vouched = False
        # The latest value ever seen of each note that voids copies.
        self.voids: dict[str, int] = {}
        self._store = store
        self._witness = witness
        self._timings = timings
        self._follows_any_store = follows_any_store
        self._accepted_at = 0
        # Evidence that the store has failed. It is kept until the store holds it or it is forgiven.
        self._lost: list[Testimony] = []
        self._replaced = ""
        self._gone: set[Mark] = set()
        self._own_finding: Finding | None = None
        # Whether this server has granted keys from its store, and whether it has shared copies.
        self._committed = self._ever_vouched = False
        # The incarnation that was last compared with the witness, and what the witness then said.
        self._witnessed = ""
        self._resident: Resident | None = None
        self._witness_is_empty = True
        self._opened = Opened(created=False)
        self._unsettled = ("", 0)
        self._settles_at = 0.0

    def starts_with(self, opened: Opened) -> None:
        """The store was there as the server started, rather than after an outage."""
        self._opened = opened

    async def review(self, notes: Mapping[str, str], standing: Standing, now: int) -> Standing:
        """The standing that the store deserves. It changes nothing in the store or in Redis."""
        identity, incarnation = notes[IDENTITY], notes[INCARNATION]
        self._identify(identity, standing)
        found, self._gone = None, set()
        if not self.displaced:
            self._hear_of_voids({n: int(v) for n, v in notes.items() if n.startswith(VOIDS)})
            found = await self._find_missing(standing, incarnation, now)
        if self._replaced or self._was_another(standing):
            replaced = self._replaced or (self._resident or Resident()).identity
            found = Finding(Kind.REPLACED, now, replaced)
        self._own_finding = found
        if found and found.outranks(standing.finding):
            return replace(standing, finding=found)
        if not (found or standing.finding) and self._has_settled(standing, incarnation):
            return self._aged(replace(standing, settled=incarnation), now)
        return standing

    def conclude(self, notes: Mapping[str, str], standing: Standing) -> None:
        """Act on the last review. Until now, every proof has named the marks that are gone."""
        if self._gone:
            # New writers from here on: the old ones' next marks would cover the loss up.
            self._lost.append(Testimony(list(self._gone), self._accepted_at))
            self.trail = Trail(set(self.trail.marks) - self._gone)
        if not self._replaced:
            self._accepted_at = standing.accepted_at
        incarnation = notes[INCARNATION]
        finding = self.finding = standing.finding or self._own_finding
        self.settled = standing.settled == incarnation
        trusted = self.settled and finding is None
        self._committed |= trusted
        self.vouched = trusted and self._witnessed == incarnation
        if self.vouched:
            self._ever_vouched = True
            self.copies = self.identity + notes.get(INSTANCE, "")
        elif finding is not None:
            if finding.kind is Kind.LOST_WRITES and finding.incarnation == incarnation:
                self.copies = self.copies or finding.copies
            elif finding.kind is Kind.BEHIND_WITNESS or not self._ever_vouched:
                self.copies = ""

    def find_gone(self, now: int) -> None:
        """The store's place is empty. There is nowhere to note that."""
        if self._committed:
            self.finding = self.finding or Finding(Kind.REPLACED, now, self.identity)
            self.vouched = False

    async def ask_witness_alone(self) -> None:
        """While the store is down: learn which copies are void, and whose may be replayed."""
        if self._witness is None:
            return
        if self.identity:
            await self._testimonies(self._witness, self.identity)
            return
        resident = await self._witness.resident_seen_from_here()
        if resident is None or not resident.identity:
            self.copies = ""
        elif await self._testimonies(self._witness, resident.identity):
            self.copies = resident.copies

    async def testify(self) -> None:
        if self._witness is not None and self.vouched:
            testimony = Testimony(self.trail.marks, self._accepted_at, self.voids)
            if testimony.marks:
                await self._witness.testify(self.identity, testimony)

    async def claim_address(self, standing: Standing) -> None:
        """Tell the witness which store is at this URL, or that the URL does not say."""
        if self._witness is None or not self.vouched or self._resident == Resident():
            return
        ours = (self.identity, *standing.replaces)
        alone = self._resident is None or self._resident.identity in ours
        await self._witness.name_resident(
            Resident(self.identity, self.copies) if alone else Resident()
        )

    def _identify(self, identity: str, standing: Standing) -> None:
        """Take up another store only if nothing was granted from ours, or that is accepted."""
        known = self.identity
        if identity == self._replaced:
            self._replaced = ""
        if known not in ("", identity) and self._committed:
            suspected_clone = self.finding and self.finding.kind is Kind.BEHIND_WITNESS
            if not (suspected_clone and standing.cloned_from == known):
                self._replaced = known
        elif not self._follows_any_store:
            self._replaced = ""
        if self._replaced in standing.replaces and standing.accepted_at > self._accepted_at:
            self._replaced = ""
        self.displaced = bool(self._replaced) and not self._follows_any_store
        if identity != known and not self.displaced:
            self.identity, self.trail, self._lost = identity, Trail(), []
            self._accepted_at, self._witnessed = 0 if self._replaced else standing.accepted_at, ""
            if known:
                self.copies, self.vouched, self._ever_vouched = "", False, False

    def _was_another(self, standing: Standing) -> bool:
        """Whether the witness knew another store at this URL, before this server started."""
        if self._ever_vouched or self._resident is None:
            return False
        known = ("", self.identity, standing.cloned_from, *standing.replaces)
        return self._resident.identity not in known

    async def _find_missing(self, standing: Standing, incarnation: str, now: int) -> Finding | None:
        # The evidence is gathered first, so that all of it had committed when the store is asked.
        heard = await self._hear_witness()
        trail = Testimony(self.trail.marks, self._accepted_at)
        own = _unforgiven([trail, *self._lost], standing)
        others = _unforgiven(heard or [], standing)
        asked = list({*trail.marks, *own, *others})
        lacking = set(await self._store.lacking(asked)) if asked else set()
        if heard is not None:
            self._witnessed = incarnation
        self._lost = [it for it in self._lost if lacking.intersection(own, it.marks)]
        self._gone = lacking.intersection(trail.marks)
        missing = lacking & (own | others)
        if not missing:
            return None
        kind = Kind.LOST_WRITES if missing & own else Kind.BEHIND_WITNESS
        if standing.finding and standing.finding.kind is kind:
            return standing.finding
        times = [mark.at for mark in missing]
        # Only marks from before the first missing one: the rest may have been left since.
        lost_from = await self._store.last_mark(min(times))
        return Finding(kind, now, self.identity, self.copies, incarnation, lost_from, max(times))

    async def _hear_witness(self) -> list[Testimony] | None:
        if self._witness is None:
            return None
        self._resident = await self._witness.resident()
        testimonies = await self._testimonies(self._witness, self.identity)
        self._witness_is_empty = not testimonies
        return testimonies

    async def _testimonies(self, witness: Witness, identity: str) -> list[Testimony] | None:
        testimonies = await witness.testimonies(identity)
        for testimony in testimonies or ():
            self._hear_of_voids(testimony.voids)
        return testimonies

    def _hear_of_voids(self, voids: Mapping[str, int]) -> None:
        for name, until in voids.items():
            self.voids[name] = max(until, self.voids.get(name, 0))

    def _aged(self, standing: Standing, now: int) -> Standing:
        """Begins a generation when one is due. A clock that has gone back restarts the count."""
        age = now - standing.generation_began
        if abs(age) < self._timings.generation * SECOND:
            return standing
        return replace(standing, generation=standing.generation + (age > 0), generation_began=now)

    def _has_settled(self, standing: Standing, incarnation: str) -> bool:
        """Whether every other server has had time to check this incarnation of the store."""
        opened, self._opened = self._opened, Opened(created=False)
        if standing.settled == incarnation:
            self._unsettled = ("", 0)
            return True
        if self._unsettled != (incarnation, standing.accepted_at):
            self._unsettled = incarnation, standing.accepted_at
            wait = self._timings.settling_when_new if opened.created else self._timings.settling
            if opened.alone and self._witness_is_empty:
                wait = 0
            self._settles_at = time.monotonic() + wait
        return time.monotonic() >= self._settles_at


def _unforgiven(testimonies: list[Testimony], standing: Standing) -> set[Mark]:
    """An acceptance forgives the marks that were left before it, and not knowing of it."""
    accepted_at, first_kept = standing.accepted_at, first_kept_writer(standing.generation)
    return {
        mark
        for testimony in testimonies
        for mark in testimony.marks
        if mark.writer >= first_kept
        and (testimony.accepted_at >= accepted_at or mark.at > accepted_at)
    }
