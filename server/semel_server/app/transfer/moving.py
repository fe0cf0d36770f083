"""Moves a namespace to the stores that its export is imported into, as with a new shard count."""

from collections.abc import Mapping, Sequence

from semel_server.app.transfer import lines
from semel_server.app.transfer.closing import RETIREMENT
from semel_server.app.transfer.reopening import REOPENED
from semel_server.app.transfer.rows import TransferError
from semel_server.service.regions.moves import noted_count, notes_for_stores
from semel_server.stores.base import IDENTITY, Store
from semel_server.trust.recovery import set_note


async def require_movable(main: Store, first: lines.First, count: int) -> None:
    """Raise TransferError if the import would change the count and leave some keys behind."""
    _, notes = await main.notes()
    before = noted_count(notes, first.namespace)
    if before not in (None, count) and not _is_last_state(notes, first):
        raise TransferError(
            f"namespace {first.namespace} is to go from {before} to {count} shards, but servers"
            " may have used keys that this export lacks. With the old settings, run `semel retire"
            f" --namespace {first.namespace}`, and export it again"
        )


async def move(main: Store, first: lines.First, stores: Sequence[Store]) -> bool:
    """After a whole import, send servers to these stores. Returns whether the export allows it."""
    if not _is_last_state((await main.notes())[1], first):
        return False
    identities = [(await store.notes())[1][IDENTITY] for store in stores]
    for name, value in notes_for_stores(first.namespace, identities).items():
        await set_note(main, name, value)
    return True


def _is_last_state(notes: Mapping[str, str], first: lines.First) -> bool:
    """Whether the export is of retired stores, in which the main store says the namespace is."""
    sources = [source.identity for source in first.sources]
    reopened = any(REOPENED + it.notes.get(RETIREMENT, "") in notes for it in first.sources)
    is_there = notes_for_stores(first.namespace, sources).items() <= notes.items()
    return first.retired and is_there and not reopened
