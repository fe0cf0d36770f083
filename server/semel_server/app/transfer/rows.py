"""Walks through all of a store's rows, and writes one back as a server would."""

from collections.abc import AsyncIterator

from semel_server.core.limits import FOREVER
from semel_server.core.record import ID_BYTES, Record
from semel_server.core.rules import is_open, reap_at
from semel_server.stores.base import Mark, Page, Store, Write

ROWS_PER_CALL = 1000

_END = b"\xff" * (ID_BYTES + 1)
_NAMESPACE_BYTES = 4
# More commit marks than a store ever holds, yet few enough for an import's longest line.
_MOST_MARKS = 100_000


class TransferError(Exception):
    """An export, import or rekey cannot go on. The message says why, and what state it left."""


async def pages(store: Store, prefix: bytes = b"") -> AsyncIterator[Page]:
    """Yield all of a store's rows whose ids start with `prefix`, page by page, in id order.

    It is no snapshot: each page shows its rows as they were when it was read.
    """
    after = prefix
    while (page := await store.scan(after, prefix + _END, ROWS_PER_CALL, open_only=False)).rows:
        yield page
        after = max(page.rows)


async def all_marks(store: Store) -> list[Mark]:
    return await store.latest_marks(FOREVER, _MOST_MARKS)


async def estimate_rows(store: Store, prefix: bytes = b"", shards: int = 1) -> int:
    """Estimate how many such rows a store has, which is one of this many shards.

    Within a namespace ids are hashes, so how far its first page reaches gives its size.
    """
    total, after = 0, prefix
    while (page := await store.scan(after, prefix + _END, ROWS_PER_CALL, open_only=False)).rows:
        namespace = min(page.rows)[:_NAMESPACE_BYTES]
        ids = [record_id for record_id in page.rows if record_id.startswith(namespace)]
        if len(ids) == ROWS_PER_CALL or (page.cut and len(ids) == len(page.rows)):
            width = 256 ** (ID_BYTES - _NAMESPACE_BYTES) // shards
            reach = int.from_bytes(max(ids)[_NAMESPACE_BYTES:]) % width + 1
            total += len(ids) * width // reach
        else:
            total += len(ids)
        after = namespace + _END
    return total


def write_of(record_id: bytes, expected: int, body: bytes, record: Record | None) -> Write:
    """Make the `Write` for a row. A corrupt row never expires, or its key would become free."""
    if record is None:
        return Write(record_id, expected, body, FOREVER, False)
    return Write(record_id, expected, body, reap_at(record), is_open(record))
