"""Closes a store to its servers, so that two stores never grant the same keys."""

import asyncio
import secrets

from semel_server.core.timings import Timings
from semel_server.stores.base import STANDING, Store
from semel_server.trust.notes import CLOSED
from semel_server.trust.recovery import set_note

# Servers treat a closed store as down, and give one of these as the cause.
RETIRED = "the store was retired by `semel retire`"
EXPORTED = f"{RETIRED}, and exported"
IMPORTING = "an import into the store has not finished"
ABANDONED = "the move to the store was undone by `semel retire --undo`"

# The note that tells one retirement of a store from the next.
RETIREMENT = "retirement"


async def why_closed(store: Store) -> str:
    """The reason that the store is closed to servers, or "" if it is open."""
    return (await store.notes())[1].get(CLOSED, "")


async def set_closed(store: Store, why: str) -> None:
    """Close the store to servers for this reason."""
    await set_note(store, CLOSED, why)
    # Every write quotes the standing. So adding a space to its JSON makes even a server that was
    # frozen until now read the notes again before it writes.
    while True:
        standing = (await store.notes())[1].get(STANDING)
        if await store.put_note(STANDING, f"{standing or '{}'} ", standing):
            return


async def change_reason(store: Store, old: str, new: str) -> bool:
    """Give a store that is closed for the `old` reason the `new` one, which if empty opens it.

    Returns False if another command has given it a third meanwhile.
    """
    return await store.put_note(CLOSED, new, old) or await why_closed(store) == new


async def retire_stores(stores: list[Store], timings: Timings) -> None:
    """Close those that are open. Returns once no server can write to any of them."""
    for store in stores:
        if not await why_closed(store):
            await set_note(store, RETIREMENT, secrets.token_hex(8))
            await set_closed(store, RETIRED)
    # Time for every server to read the note, and for its last writes to land or be void.
    await asyncio.sleep(2 * timings.heartbeat + timings.settling)
