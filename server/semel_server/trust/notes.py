"""What the servers of a store keep in its notes. These are stored formats."""

from collections.abc import Mapping
from datetime import UTC, datetime
from enum import StrEnum
from typing import ClassVar, Self

from msgspec import DecodeError, Struct, field, json, to_builtins

from semel_server.core.errors import StoreError
from semel_server.core.limits import SECOND
from semel_server.stores.base import STANDING

# While this note is not empty, it says why nobody may use the store.
CLOSED = "closed"
# A note of this name and a namespace's holds the time before which its copies are void.
VOIDS = "redacted/"


class LossKind(StrEnum):
    """How a store lost writes. A later kind here takes the place of an earlier one."""

    # Only the witness reports the loss, so this may also be a clone that shares its original's
    # Redis.
    BEHIND_WITNESS = "behind_witness"
    # A server that made the writes reports the loss.
    LOST_WRITES = "lost_writes"
    REPLACED = "replaced"


class Finding(Struct, frozen=True):
    """The discovery that a store lacks acknowledged writes. Times are the store's."""

    kind: LossKind
    found_at: int
    # The store that had the writes, and the name of its copies in Redis if the finder knew it.
    identity: str
    copies: str = ""
    # The store in which they are missing.
    incarnation: str = ""
    # Whatever was written up to this time is there. 0 if nothing is known to be.
    lost_from: int = 0
    # The latest write that the finder knows to be missing, or 0.
    last_lost: int = 0
    # The branch on which the finder last trusted the store.
    branch: str = ""

    @property
    def lost_until(self) -> int:
        """The end of the span of lost writes. Other servers may have written after the finder."""
        return max(self.found_at, self.last_lost)

    @property
    def summary(self) -> str:
        if self.kind is LossKind.REPLACED:
            return "the store was emptied, or another has taken its place"
        since = f"after {utc(self.lost_from)}" if self.lost_from else "of unknown age"
        if self.kind is LossKind.LOST_WRITES:
            return f"the store has lost acknowledged writes {since}"
        return f"the store lacks writes {since} that Redis knows of: it went back, or is a clone"

    def outranks(self, other: "Finding | None") -> bool:
        return other is None or list(LossKind).index(self.kind) > list(LossKind).index(other.kind)


class ClockJump(Struct, frozen=True):
    """A jump ahead of the store's clock: it showed `seen_at`, `lead` microseconds too late."""

    seen_at: int
    lead: int

    @property
    def summary(self) -> str:
        return f"the store's clock leapt {self.lead // SECOND} s ahead, to {utc(self.seen_at)}"


class SharedClock(Struct, frozen=True, omit_defaults=True):
    """The correction to the store's clock that all of its servers share."""

    # What every server adds to the store's clock, to make up for its steps.
    skew: int = 0
    # A jump ahead that has not been undone. The store counts as down meanwhile.
    jump: ClockJump | None = field(default=None, name="leap")
    # When an operator last accepted the clock as it was. It only rises.
    accepted_at: int = 0

    @property
    def summary(self) -> str:
        """A description of the clock's step, or "" if there has been none."""
        if self.jump:
            return self.jump.summary
        if self.skew < 0:
            return f"the store's clock leapt ahead, so servers take {-self.skew // SECOND} s off it"
        stepped = f"the store's clock stepped back, so servers add {self.skew // SECOND} s to it"
        return stepped if self.skew else ""


class Note(Struct, frozen=True, omit_defaults=True):
    """A note that holds a JSON object."""

    NAME: ClassVar[str]

    @classmethod
    def from_notes(cls, notes: Mapping[str, str]) -> Self:
        try:
            return json.decode(notes.get(cls.NAME) or "{}", type=cls)
        except DecodeError as error:
            raise StoreError(f"the note {cls.NAME!r} cannot be read: {error}") from None

    def as_note(self, notes: Mapping[str, str]) -> str:
        """The text to store. It keeps the fields that a later release added to the stored note."""
        stored = json.decode(notes.get(self.NAME) or "{}")
        unknown = {name: stored[name] for name in stored if name not in self.__struct_fields__}
        return json.encode(to_builtins(self) | unknown).decode()


class Standing(Note, frozen=True):
    """The note that says whether the store may be trusted.

    Every write quotes this note, so a change to it binds all servers at once.
    """

    NAME: ClassVar[str] = STANDING

    # The incarnation of the store that every server has had time to check.
    settled: str = ""
    finding: Finding | None = None
    # When an operator last accepted a loss. It only rises, and forgives the marks from before it.
    accepted_at: int = 0
    # The stores whose loss was accepted in favour of this one, and the identity that it had before.
    replaces: tuple[str, ...] = ()
    cloned_from: str = ""
    clock: SharedClock = SharedClock()
    # Each writer belongs to a generation. The store must hold the marks of this and the last.
    generation: int = 0
    generation_began: int = 0


class Lineage(Note, frozen=True):
    """The note that tells the store's own past from that of its clones, which share its identity.

    Each incarnation of a store is a branch of its history. A clone has its original's earlier
    branches, and then branches of its own.
    """

    NAME: ClassVar[str] = "lineage"

    # The store's latest branches, oldest first, each with the time at which the store left it.
    branches: dict[str, int] = {}
    # Digests of the latest addresses at which it has been served.
    addresses: tuple[str, ...] = ()
    # The branches that were seen in use while this store was on another.
    clones: tuple[str, ...] = ()


class Presence(Note, frozen=True):
    """The note in which running servers show that they are there. Losing it loses no record."""

    NAME: ClassVar[str] = "presence"

    # A server that says that it is the only one. Any other server empties this.
    lone_server: str = ""
    # The store's time, with its skew, as a server had it a few seconds ago at most.
    time: int = 0


def voids_in(notes: Mapping[str, str]) -> dict[str, int]:
    return {name: int(value) for name, value in notes.items() if name.startswith(VOIDS)}


def utc(microseconds: int) -> str:
    return f"{datetime.fromtimestamp(microseconds // SECOND, UTC):%Y-%m-%dT%H:%M:%SZ}"
