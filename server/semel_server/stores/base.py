"""The interface of a store. A store keeps opaque rows and knows none of the rules."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from msgspec import Struct

from semel_server.core.limits import MIB

# A page ends with the row that takes it past this many bytes.
PAGE_BYTES = 8 * MIB
# The note that tells one store from every other. The first `open` draws it at random.
IDENTITY = "identity"
# A clone has its original's identity. A store that can tell the two apart does so in this note.
INSTANCE = "instance"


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


class Store(Protocol):
    """Times are microseconds since the epoch. Calls may overlap, and fail with StoreError."""

    async def open(self) -> None:
        """Connect and apply pending migrations, or raise ConfigError."""

    async def close(self) -> None: ...

    async def read(self, ids: Sequence[bytes]) -> Page:
        """Those of the sorted, distinct `ids` that exist, in id order."""

    async def write(
        self, writes: Sequence[Write], version: int, deadline: int
    ) -> tuple[int, set[bytes]]:
        """Apply and commit writes, sorted by distinct id, giving each row `version`.

        Returns the store's time and the ids that were not written: because their guard failed,
        their row was locked, or the call reached the store after `deadline`.
        """

    async def scan(self, after: bytes, before: bytes, limit: int, *, open_only: bool) -> Page:
        """The first rows, in id order, whose ids lie strictly between the bounds."""

    async def due(self, limit: int) -> Page:
        """Rows whose `reap_at` has come, longest overdue first."""

    async def notes(self) -> tuple[int, dict[str, str]]:
        """The store's time, and the few named facts that its servers share."""

    async def put_note(self, name: str, value: str, expected: str | None) -> bool:
        """Set a note if it now has the expected value. None means that it must be absent."""
