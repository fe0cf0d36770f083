"""Writes a store's rows as JSON Lines."""

from collections.abc import Callable
from typing import IO, NamedTuple

from semel_server.app.transfer import lines
from semel_server.app.transfer.closing import IMPORTING
from semel_server.app.transfer.rows import TransferError, estimate_rows, pages
from semel_server.core import codec
from semel_server.core.limits import FOREVER
from semel_server.stores.base import IDENTITY, STANDING, Store
from semel_server.trust.notes import CLOSED, VOIDS, Lineage, Standing

# More commit marks than a store ever holds, yet few enough for an import's longest line.
_MOST_MARKS = 100_000


class Exported(NamedTuple):
    """The outcome of an export."""

    records: int
    # A server wrote to the store meanwhile, so the export lacks some of what it has granted.
    overtaken: bool


async def export_store(
    store: Store, out: IO[bytes], progress: Callable[[int, int], None]
) -> Exported:
    """Write every row of the store to `out`.

    Rows go out as they are stored, so sealed ones stay sealed and no key is needed.
    """
    _, notes = await store.notes()
    closed = notes.get(CLOSED, "")
    if closed == IMPORTING:
        raise TransferError(f"{closed}, so it has only some of its records")
    standing = Standing.from_notes(notes)
    if standing.finding:
        # The new store would not know of the loss, and would grant the lost keys again.
        raise TransferError(f"{standing.finding.summary}; run `semel recover` before exporting")
    if standing.clock.skew < 0:
        # The new store would go by the clock alone, and forget keys early.
        raise TransferError(f"{standing.clock.summary}; run `semel recover` before exporting")
    # Before the rows, so that the export has every write that its marks stand for.
    marks = await store.latest_marks(FOREVER, _MOST_MARKS)
    about = await estimate_rows(store)
    kept = {n: notes[n] for n in notes if n in (STANDING, Lineage.NAME) or n.startswith(VOIDS)}
    out.write(lines.encode_lines([lines.First(lines.FORMAT, about, notes[IDENTITY], marks, kept)]))
    records = 0
    async for page in pages(store):
        batch = [
            lines.line_of(record_id, row.body, codec.decode_record(record_id, row.body))
            for record_id, row in page.rows.items()
        ]
        out.write(lines.encode_lines(batch))
        records += len(batch)
        progress(records, about)
    overtaken = set(await store.latest_marks(FOREVER, _MOST_MARKS)) != set(marks)
    if overtaken and closed:
        raise TransferError(
            "a server wrote to the store although it is retired, so this export has no last line"
            " and cannot be imported. Stop that server, and export again"
        )
    out.write(lines.encode_lines([lines.Last(records)]))
    out.flush()
    return Exported(records, overtaken)
