"""The interface of a store. A store keeps opaque rows and knows none of the rules."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.limits import MIB
from semel_server.stores.sieve import Found, Sieve

# A page ends with the row that takes it past this many bytes.
PAGE_BYTES = 8 * MIB
# The note that tells one store from every other. The first `open` draws it at random.
IDENTITY = "identity"
# A clone has its original's identity. A store that can tell the two apart does so in this note.
INSTANCE = "instance"
# A note that the store computes. It changes whenever the store may have gone back.
INCARNATION = "incarnation"
# The note in which servers say whether the store may be trusted. Every proof quotes it.
STANDING = "standing"


class OutageError(ConfigError):
    """A store could not be opened, for a reason that may pass by itself."""


class GoneError(StoreError):
    """The database or file can be reached, but holds no store."""


class ProofError(StoreError):
    """Nothing was read or written, because the store is not as the server last saw it."""


class Opened(NamedTuple):
    """What opening a store showed."""

    created: bool
    # No other server can be running on it. Only SQLite can tell.
    alone: bool = False


class Row(NamedTuple):
    version: int
    body: bytes


class Page(NamedTuple):
    """Rows by id. `now` is the store's time, no later than the moment they were read."""

    now: int
    rows: dict[bytes, Row]
    # The page stopped at PAGE_BYTES, and says nothing of what comes after its last row.
    cut: bool


class Write(Struct, frozen=True, gc=False):
    """Insert if absent (`expected` is 0), or else replace or delete if the version matches."""

    id: bytes
    expected: int
    # None deletes the row.
    body: bytes | None
    reap_at: int
    # Whether `scan(open_only=True)` lists the row.
    open: bool


class Mark(NamedTuple):
    """A commit mark: the evidence of one commit. A store keeps only each writer's latest."""

    writer: int
    # Counts the writer's commits, from 1.
    sequence: int
    at: int


class Proof(Struct, frozen=True, gc=False):
    """The preconditions that a write checks in its own transaction, and the mark that it leaves."""

    # The notes of these names, as the server last read them. An absent note is empty.
    incarnation: str
    standing: str
    held: Sequence[Mark]
    mark: Mark


class Store(Protocol):
    """The interface that every store implements.

    Times are microseconds since the epoch. Calls may overlap, and fail with StoreError.
    """

    async def open(self) -> Opened:
        """Create the store or bring its schema up to date. Raises ConfigError or OutageError.

        A store that exists can be used without this, starting with `notes`.
        """

    async def close(self) -> None: ...

    def expect(self, incarnation: str) -> None:
        """Make later reads raise ProofError if the store is in any other incarnation."""

    async def read(self, ids: Sequence[bytes]) -> Page:
        """Those of the sorted, distinct `ids` that exist, in id order."""

    async def write(
        self, writes: Sequence[Write], version: int, deadline: int, proof: Proof | None = None
    ) -> tuple[int, set[bytes]]:
        """Apply and commit writes, sorted by distinct id, giving each row `version`.

        Returns the store's time and the ids that were not written: because their guard failed,
        their row was locked, or the call reached the store after `deadline`.
        If any was written, so was the proof's mark. If the proof fails, it raises ProofError.
        """

    async def mark(self, proof: Proof) -> None:
        """Commit the proof's mark alone, or raise ProofError."""

    async def lacking(self, marks: Sequence[Mark]) -> list[Mark]:
        """Return the marks that the store lacks: its own mark for their writer is behind them."""

    async def latest_marks(self, before: int, limit: int) -> list[Mark]:
        """The latest of the writers' marks whose times lie between 0 and `before`, newest first."""

    async def forget_marks(self, below: int) -> None:
        """Delete the marks of the writers below this one."""

    async def scan(self, after: bytes, before: bytes, limit: int, *, open_only: bool) -> Page:
        """The first rows, in id order, whose ids lie strictly between the bounds."""

    async def search(self, after: bytes, before: bytes, limit: int, sieve: Sieve) -> Found:
        """The first ids, strictly between the bounds, of rows that pass the sieve.

        It may stop early, even with none. It misses no row that exists throughout the call.
        """

    async def due(self, limit: int) -> Page:
        """Rows whose `reap_at` has come, longest overdue first."""

    async def notes(self) -> tuple[int, dict[str, str]]:
        """The store's time, and the few named facts that its servers share. May raise GoneError."""

    async def put_note(self, name: str, value: str, expected: str | None) -> bool:
        """Set a note if it now has the expected value. None means that it must be absent."""
