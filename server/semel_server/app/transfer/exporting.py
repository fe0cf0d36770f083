"""Writes a store's rows, or a namespace's, as JSON Lines."""

from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

from msgspec.structs import astuple

from semel_server.app.transfer import lines
from semel_server.app.transfer.closing import (
    ABANDONED,
    EXPORTED,
    IMPORTING,
    RETIRED,
    RETIREMENT,
    change_reason,
)
from semel_server.app.transfer.rows import TransferError, all_marks, estimate_rows, pages
from semel_server.core import codec
from semel_server.core.record import namespace_prefix
from semel_server.service.regions.moves import KEYS
from semel_server.stores.base import IDENTITY, STANDING, Store
from semel_server.trust.notes import CLOSED, VOIDS, Lineage, Standing


class Exported(NamedTuple):
    """The outcome of an export."""

    records: int
    # A server wrote to the store meanwhile, so the export lacks some of what it has granted.
    overtaken: bool


async def export_stores(
    stores: Sequence[Store],
    out: IO[bytes],
    progress: Callable[[int, int], None],
    namespace: str = "",
) -> Exported:
    """Write every row of one store to `out`, or those of a namespace from its stores in order.

    Rows go out as they are stored, so sealed ones stay sealed and no key is needed.
    """
    prefix = namespace_prefix(namespace) if namespace else b""
    # Before the rows, so that the export has every write that its marks stand for.
    sources, closed = zip(*[await _describe(store) for store in stores], strict=True)
    about = sum([await estimate_rows(store, prefix, len(stores)) for store in stores])
    if namespace:
        first = lines.First(lines.FORMAT, about, "", [], {}, namespace, list(sources), all(closed))
    else:
        first = lines.First(lines.FORMAT, about, *astuple(sources[0]))
    out.write(lines.encode_lines([first]))
    records, overtaken = 0, False
    for store in stores:
        async for page in pages(store, prefix):
            batch = [
                lines.line_of(record_id, row.body, codec.decode_record(record_id, row.body))
                for record_id, row in page.rows.items()
            ]
            out.write(lines.encode_lines(batch))
            records += len(batch)
            progress(records, about)
    for store, source in zip(stores, sources, strict=True):
        overtaken |= set(await all_marks(store)) != set(source.marks)
    if overtaken and all(closed):
        raise TransferError(
            "a server wrote to the store although it is retired, so this export has no last line"
            " and cannot be imported. Stop that server, and export again"
        )
    # When only a namespace moves, the main store keeps servers from its old place.
    if all(closed) and not namespace and not await change_reason(stores[0], RETIRED, EXPORTED):
        raise TransferError(
            "the store was opened again meanwhile, so this export has no last line and cannot be"
            " imported"
        )
    out.write(lines.encode_lines([lines.Last(records)]))
    out.flush()
    return Exported(records, overtaken)


async def _describe(store: Store) -> tuple[lines.Source, bool]:
    """What an export says of a store, and whether that is retired. Refuses one that is unsound."""
    _, notes = await store.notes()
    closed = notes.get(CLOSED, "")
    if closed == IMPORTING:
        raise TransferError(f"{closed}, so it has only some of its records")
    if closed == ABANDONED:
        raise TransferError(f"{closed}, so its records are out of date")
    standing = Standing.from_notes(notes)
    if standing.finding:
        # The new store would not know of the loss, and would grant the lost keys again.
        raise TransferError(f"{standing.finding.summary}; run `semel recover` before exporting")
    if standing.clock.skew < 0:
        # The new store would go by the clock alone, and forget keys early.
        raise TransferError(f"{standing.clock.summary}; run `semel recover` before exporting")
    carried = {
        name: value
        for name, value in notes.items()
        if name in (STANDING, Lineage.NAME, RETIREMENT) or name.startswith((VOIDS, KEYS))
    }
    source = lines.Source(notes[IDENTITY], await all_marks(store), carried)
    return source, closed in (RETIRED, EXPORTED)
