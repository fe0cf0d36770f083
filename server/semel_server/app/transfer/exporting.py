"""Writes a store's rows as JSON Lines."""

from collections.abc import Callable
from typing import IO, NamedTuple

from semel_server.app.transfer import lines
from semel_server.app.transfer.closing import IMPORTING
from semel_server.app.transfer.rows import TransferError, estimate_rows, pages
from semel_server.core import codec
from semel_server.core.limits import FOREVER
from semel_server.engine.findings import Standing
from semel_server.engine.store_link import CLOSED
from semel_server.stores.base import Store


class Exported(NamedTuple):
    records: int
    # A server wrote to the store meanwhile, so the export lacks some of what it has granted.
    overtaken: bool


async def export_store(
    store: Store, out: IO[bytes], progress: Callable[[int, int], None]
) -> Exported:
    """Rows go out as they are stored, so sealed ones stay sealed and no key is needed."""
    began, notes = await store.notes()
    closed = notes.get(CLOSED, "")
    if closed == IMPORTING:
        raise TransferError(f"{closed}, so it has only some of its records")
    standing = Standing.from_notes(notes)
    if standing.finding:
        # The new store would know nothing of it, and would grant the lost keys again.
        raise TransferError(f"{standing.finding.summary}; run `semel recover` before exporting")
    if standing.clock.skew < 0:
        # The new store would go by the clock alone, and forget keys early.
        raise TransferError(f"{standing.clock.summary}; run `semel recover` before exporting")
    last_mark = await store.last_mark(FOREVER)
    about = await estimate_rows(store)
    out.write(lines.encode_lines([lines.First(lines.FORMAT, about)]))
    records = newest = 0
    async for page in pages(store):
        batch = [
            lines.line_of(record_id, row.body, codec.decode_record(record_id, row.body))
            for record_id, row in page.rows.items()
        ]
        out.write(lines.encode_lines(batch))
        records += len(batch)
        newest = max(newest, *(row.version for row in page.rows.values()))
        progress(records, about)
    # A version is the time of its write. It shows the first release, which leaves no mark.
    overtaken = newest > began + standing.clock.skew or await store.last_mark(FOREVER) != last_mark
    if overtaken and closed:
        raise TransferError(
            "a server wrote to the store although it is retired, so this export has no last line"
            " and cannot be imported. Stop that server, and export again"
        )
    out.write(lines.encode_lines([lines.Last(records)]))
    out.flush()
    return Exported(records, overtaken)
