"""What `judge` is given, and what it returns."""

from typing import NamedTuple

from msgspec import Struct

from semel_server.core.timings import Timings
from semel_server.stores.base import Mark, Opened
from semel_server.trust.clock import Clock, ClockView
from semel_server.trust.notes import Finding, Lineage, Presence, Standing
from semel_server.trust.witness import Heard, Testimony


class Setup(Struct, frozen=True):
    """The facts about a server and one of its stores that never change."""

    timings: Timings
    # Drawn at random when the server starts.
    server: str
    # A digest of where the store's URL leads.
    address: str
    # Part of each branch's name, for a store whose incarnation is unique only on one machine.
    host: str
    has_witness: bool
    # False for a deployment that alerts after a loss and goes on granting.
    stops_on_loss: bool


class CopyAccess(Struct, frozen=True):
    """Which of the copies in Redis a server may replay."""

    # The store's part of their Redis keys. Empty if none may be replayed.
    name: str = ""
    # For each branch of the store, the time before which its copies must have been made.
    branches: dict[str, int] = {}
    # The branch on which the server last trusted the store.
    branch: str = ""

    def admits(self, branch: str, copied_at: int) -> bool:
        """Earlier releases name no branch in their copies."""
        return not branch or copied_at < self.branches.get(branch, 0)


class Trust(Struct, frozen=True):
    """What one server knows of one store. Times in seconds are by its monotonic clock."""

    clock: Clock
    # The store that the server works on, as it was when last seen.
    identity: str = ""
    incarnation: str = ""
    standing: Standing = Standing()
    seen_at: float = 0.0

    finding: Finding | None = None
    # Marks that the store was found to lack. They are kept until it has them or they are forgiven.
    lost: tuple[Testimony, ...] = ()
    # The identity of the server's store, while another store is in its place.
    replaced: str = ""
    # Whether keys may be granted now, and whether they ever could be from this store.
    grants: bool = False
    has_granted: bool = False
    # Whether this incarnation has been found to hold all that the witness knows of.
    witnessed: bool = False

    copies: CopyAccess = CopyAccess()
    writes_copies: bool = False
    # The latest value ever seen of each note that voids copies.
    voids: dict[str, int] = {}

    # The ends of three waits: for the other servers, for the witness, and for the routes.
    settles_at: float = 0.0
    witness_due_at: float = 0.0
    opens_at: float = 0.0
    # The store could not be reached when the server started.
    started_down: bool = False
    # The incarnation in which the server last said that it was alone, and for how many seconds it
    # has watched that go uncontested.
    claimed_alone: str = ""
    alone_for: float = 0.0


class Observation(Struct, frozen=True):
    """One look at a store that answered."""

    notes: dict[str, str]
    standing: Standing
    lineage: Lineage
    presence: Presence
    time: ClockView
    # What opening the store showed, in the first look of a server that found it up.
    opened: Opened
    # None without a witness, or if it could not be asked.
    heard: Heard | None
    # The marks that the server held, and those of all the marks in question that the store lacks.
    held: list[Mark]
    lacking: frozenset[Mark]
    # The store's latest marks, newest first. None if they were not read.
    latest: list[Mark] | None


class Outage(Struct, frozen=True):
    """One look at a store that did not answer."""

    at: float
    # Its place could be reached, and holds no store.
    gone: bool
    heard: Heard | None


class Judgement(NamedTuple):
    """The result of `judge`: the server's new trust, and what it must do about the store."""

    trust: Trust
    # The notes to change, in this order. The store is then looked at again.
    notes: dict[str, str]
    # Why the store must count as down although it answered, if it must.
    unusable: str = ""
