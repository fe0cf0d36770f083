"""Gathers what `judge` needs from a store and its witness. It writes nothing."""

from collections.abc import Callable

from semel_server.core.limits import SECOND
from semel_server.core.machine import Machine
from semel_server.core.timings import Timings
from semel_server.stores import address_of, sqlite_path
from semel_server.stores.base import IDENTITY, INCARNATION, STANDING, GoneError, Mark, Opened, Store
from semel_server.stores.redis.front import RedisFront
from semel_server.trust.clock import Clock, ClockView, OwnClocks, Reading
from semel_server.trust.losses import unforgiven
from semel_server.trust.notes import Lineage, Presence, Standing
from semel_server.trust.state import Observation, Outage, Setup, Trust
from semel_server.trust.witness import Witness, digest

# How many of the store's latest marks are read.
_LATEST = 16
NOT_OPENED = Opened(created=False)


class Lookout:
    """Reads the state of one store and its witness, for a server or for `semel recover`."""

    def __init__(
        self,
        store: Store,
        url: str,
        front: RedisFront | None,
        timings: Timings,
        machine: Machine,
        *,
        stops_on_loss: bool = True,
    ) -> None:
        address = address_of(url)
        self.store = store
        self.machine = machine
        self.witness = Witness(front, address, machine) if front else None
        # An SQLite file's incarnation is its inode, which a file on another machine may have too.
        host = address if sqlite_path(url) else ""
        server = machine.random_bytes(8).hex()
        self.setup = Setup(timings, server, digest(address), host, bool(front), stops_on_loss)

    def first_trust(self) -> Trust:
        """The state before the store has answered, whose clock is this machine's time of day."""
        offset = self._own_clocks().time_of_day
        return Trust(Clock(offset, offset))

    async def observe(
        self,
        trust: Trust,
        held: Callable[[], list[Mark]] = list,
        opened: Opened = NOT_OPENED,
        *,
        reads_latest: bool = True,
    ) -> Observation:
        """Read the store's time, notes and marks, and the witness's testimonies.

        `held` gives the server's marks. Raises StoreError if the store does not answer.
        """
        store, monotonic = self.store, self.machine.monotonic
        own_before, sent = self._own_clocks(), monotonic()
        shown, notes = await store.notes()
        reading, own_after = Reading(sent, shown, monotonic()), self._own_clocks()
        if IDENTITY not in notes:
            raise GoneError("the store has been emptied")
        standing, presence = Standing.from_notes(notes), Presence.from_notes(notes)
        # All evidence is gathered first, so that it had committed when the store is asked for it.
        heard = await self.witness.hear(notes[IDENTITY]) if self.witness else None
        latest = None
        if reads_latest or notes[INCARNATION] != trust.incarnation:
            # Marks that were left under a clock that was ahead must not hide the latest.
            soon = shown + standing.clock.skew + int(2 * self.setup.timings.store_call * SECOND)
            latest = await store.latest_marks(soon, _LATEST)
        marks = held()
        asked = unforgiven([*trust.lost, *(heard.testimonies if heard else ())], standing)
        asked.update(marks)
        lacking = frozenset(await store.lacking(sorted(asked)) if asked else ())
        # Meanwhile those marks may have been forgiven, or their generation may have passed.
        if lacking and (await store.notes())[1].get(STANDING) != notes.get(STANDING):
            return await self.observe(trust, held, opened)
        time = ClockView(reading, own_before, own_after, standing.clock, presence.time)
        lineage = Lineage.from_notes(notes)
        return Observation(
            notes, standing, lineage, presence, time, opened, heard, marks, lacking, latest
        )

    async def observe_outage(self, trust: Trust, *, gone: bool) -> Outage:
        heard = await self.witness.hear(trust.identity) if self.witness else None
        if self.witness and heard and heard.resident and not trust.identity:
            heard = await self.witness.hear(heard.resident.identity)
        return Outage(self.machine.monotonic(), gone, heard)

    def _own_clocks(self) -> OwnClocks:
        now = self.machine.monotonic()
        return OwnClocks(self.machine.time_of_day() - now, self.machine.since_boot() - now)
