"""`semel retire --undo`: opens a store again, unless another has taken its keys over."""

from semel_server.app.transfer.closing import (
    ABANDONED,
    EXPORTED,
    IMPORTING,
    RETIRED,
    RETIREMENT,
    change_reason,
    retire_stores,
)
from semel_server.app.transfer.rows import TransferError, all_marks
from semel_server.core.timings import Timings
from semel_server.stores.base import IDENTITY, INCARNATION, Store
from semel_server.trust.notes import CLOSED
from semel_server.trust.recovery import set_note

# A note of this name and a retirement's, in the main store, says that the retirement has ended.
REOPENED = "reopened/"


async def reopen(store: Store, main: Store, *, export_is_unused: bool) -> None:
    """Open a store to servers. After a whole export, that export must be known to be unused."""
    _, notes = await store.notes()
    why = notes.get(CLOSED, "")
    if why == ABANDONED:
        raise TransferError(f"{why}, so it lacks what the old store has granted since. Delete it")
    if why == EXPORTED and not export_is_unused:
        raise TransferError(
            "the store has been exported, so another may have granted keys since. Name that one"
            " with --new-store URL, which closes it. If no import began, give --new-store none"
        )
    if why:
        # From here on, an export of one of its namespaces is too old to move that namespace.
        await set_note(main, REOPENED + notes.get(RETIREMENT, ""), "yes")
    if not await change_reason(store, why, ""):
        raise TransferError("another command has just changed the store; run this again")


async def abandon(new: Store, old: Store, timings: Timings) -> None:
    """Close for good the store that `old` was moved to, or refuse if it has been used."""
    (_, notes), (_, old_notes) = await new.notes(), await old.notes()
    why = notes.get(CLOSED, "")
    if old_notes.get(CLOSED) not in (RETIRED, EXPORTED):
        raise TransferError("--store is not retired, so there is no move to undo")
    if (why, notes[INCARNATION]) == (old_notes[CLOSED], old_notes[INCARNATION]):
        raise TransferError("--new-store is the same store as --store")
    if why == ABANDONED or (why == IMPORTING and await change_reason(new, IMPORTING, ABANDONED)):
        return
    if why == EXPORTED:
        raise TransferError("--new-store has been exported too; name the last store of the move")
    if notes[IDENTITY] != old_notes[IDENTITY]:
        raise TransferError("--new-store was not made from this store's export")
    # Checked before it is closed too, so that a refusal does not interrupt its servers.
    await _require_unused(new, old)
    await retire_stores([new], timings)
    try:
        await _require_unused(new, old)
    except TransferError:
        if why != RETIRED:
            await change_reason(new, RETIRED, "")
        raise
    if not await change_reason(new, RETIRED, ABANDONED):
        raise TransferError("another command has just changed --new-store; run this again")


async def _require_unused(new: Store, old: Store) -> None:
    marks = await all_marks(new)
    if marks and await old.lacking(marks):
        raise TransferError(
            "servers have written to the new store, so the old one would grant used keys again."
            " To go back, retire the new store, and move its records to an empty one"
        )
