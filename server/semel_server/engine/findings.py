"""What the servers of a store have found out about it, as they keep it in its `standing` note."""

from collections.abc import Mapping
from datetime import UTC, datetime
from enum import StrEnum

from msgspec import DecodeError, Struct, json, to_builtins

from semel_server.core.errors import StoreError
from semel_server.core.limits import SECOND
from semel_server.stores.base import STANDING


class Kind(StrEnum):
    """In the order in which one finding takes the place of another."""

    # Only the witness says so, and this may as well be a clone that shares its original's Redis.
    BEHIND_WITNESS = "behind_witness"
    # A server that made the writes says so.
    LOST_WRITES = "lost_writes"
    REPLACED = "replaced"


class Finding(Struct, frozen=True):
    """The store lacks writes that were acknowledged. Times are the store's."""

    kind: Kind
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

    @property
    def lost_until(self) -> int:
        """Other servers may have written later than the finder did."""
        return max(self.found_at, self.last_lost)

    @property
    def summary(self) -> str:
        if self.kind is Kind.REPLACED:
            return "the store was emptied, or another has taken its place"
        since = f"after {utc(self.lost_from)}" if self.lost_from else "of unknown age"
        if self.kind is Kind.LOST_WRITES:
            return f"the store has lost acknowledged writes {since}"
        return f"the store lacks writes {since} that Redis knows of: it went back, or is a clone"

    def outranks(self, other: "Finding | None") -> bool:
        return other is None or list(Kind).index(self.kind) > list(Kind).index(other.kind)


class Leap(Struct, frozen=True):
    """The store's clock showed `seen_at`, which was `lead` microseconds too late."""

    seen_at: int
    lead: int

    @property
    def summary(self) -> str:
        return f"the store's clock leapt {self.lead // SECOND} s ahead, to {utc(self.seen_at)}"


class SharedClock(Struct, frozen=True, omit_defaults=True):
    # What every server adds to the store's clock, to make up for its steps.
    skew: int = 0
    leap: Leap | None = None
    # When an operator last accepted the clock as it was. It only rises.
    accepted_at: int = 0

    @property
    def summary(self) -> str:
        """Empty while there is nothing to say."""
        if self.leap:
            return self.leap.summary
        if self.skew < 0:
            return f"the store's clock leapt ahead, so servers take {-self.skew // SECOND} s off it"
        stepped = f"the store's clock stepped back, so servers add {self.skew // SECOND} s to it"
        return stepped if self.skew else ""


class Standing(Struct, frozen=True, omit_defaults=True):
    """Every write quotes this note, so a change to it binds all servers at once."""

    # The incarnation of the store that every server has had time to check.
    settled: str = ""
    finding: Finding | None = None
    # When an operator last accepted a loss. It only rises, and forgives the marks from before it.
    accepted_at: int = 0
    # The stores whose loss was accepted in favour of this one, and the one that it is a clone of.
    replaces: tuple[str, ...] = ()
    cloned_from: str = ""
    clock: SharedClock = SharedClock()
    # Each writer belongs to a generation. The store keeps the marks of this one and the last.
    generation: int = 0
    generation_began: int = 0

    @classmethod
    def from_notes(cls, notes: Mapping[str, str]) -> "Standing":
        try:
            return json.decode(notes.get(STANDING) or "{}", type=cls)
        except DecodeError as error:
            raise StoreError(f"the note {STANDING!r} cannot be read: {error}") from None

    def as_note(self, notes: Mapping[str, str]) -> str:
        """It keeps the fields that a later release has added to the note that is there."""
        stored = json.decode(notes.get(STANDING) or "{}")
        unknown = {name: stored[name] for name in stored.keys() - self.__struct_fields__}
        return json.encode(to_builtins(self) | unknown).decode()


def utc(microseconds: int) -> str:
    return f"{datetime.fromtimestamp(microseconds // SECOND, UTC):%Y-%m-%dT%H:%M:%SZ}"
