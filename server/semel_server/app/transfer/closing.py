"""Closes a store to its servers, so that two stores never grant the same keys."""

from semel_server.stores.base import STANDING, Store
from semel_server.trust.notes import CLOSED
from semel_server.trust.recovery import set_note

# Servers treat a closed store as down, and give one of these as the cause.
RETIRED = "the store was retired by `semel retire`"
IMPORTING = "an import into the store has not finished"


async def why_closed(store: Store) -> str:
    """The reason that the store is closed to servers, or "" if it is open."""
    return (await store.notes())[1].get(CLOSED, "")


async def set_closed(store: Store, why: str) -> None:
    """Close the store to servers for this reason. An empty reason opens it."""
    await set_note(store, CLOSED, why)
    # Every write quotes the standing. So adding a space to its JSON makes even a server that was
    # frozen until now read the notes again before it writes.
    while why:
        standing = (await store.notes())[1].get(STANDING)
        if await store.put_note(STANDING, f"{standing or '{}'} ", standing):
            return
