"""Rewrites a store's rows with the first of `encryption_keys`, while servers go on using it."""

import asyncio
from collections.abc import Callable

from semel_server.app.transfer.rows import TransferError, estimate_rows, pages, write_of
from semel_server.core import codec
from semel_server.core.limits import FOREVER
from semel_server.core.timings import Timings
from semel_server.stores.base import Page, Store
from semel_server.stores.sealed import Keyring
from semel_server.stores.sealed.keyring import key_id_of
from semel_server.stores.sealed.store import IN_USE, KEY_NOTE, RETIRING, keys_in, lacking_keys

# How often, and how many seconds apart, rows that servers keep changing are tried.
_TRIES = 100
_PAUSE = 0.05


async def rekey_store(
    store: Store,
    keyring: Keyring,
    timings: Timings,
    progress: Callable[[int, int], None],
    shards: int = 1,
) -> int:
    """Seal every row with the first key, so that the store needs no other. Returns the count.

    The store is one of this many `shards`.
    """
    _, notes = await store.notes()
    if problem := lacking_keys(notes, keyring):
        raise TransferError(problem)
    if notes.get(KEY_NOTE + keyring.writing) != IN_USE:
        raise TransferError(
            f"no server's encryption_keys starts with the key whose id is {keyring.writing}, so"
            " nothing was changed. Check the key for a typo, restart every server with it first,"
            " and run this again"
        )
    others = [key_id for key_id in keys_in(notes) if key_id != keyring.writing]
    for key_id in others:
        await store.put_note(KEY_NOTE + key_id, RETIRING, notes[KEY_NOTE + key_id])
    if others:
        # Time for a server that writes with one of them to say so, or to land its last write.
        await asyncio.sleep(2 * timings.heartbeat + timings.settling)
        _, notes = await store.notes()
        _refuse_if_in_use([it for it in others if notes[KEY_NOTE + it] != RETIRING])
    about = await estimate_rows(store, shards=shards)
    read = rewritten = 0
    async for page in pages(store):
        rewritten += await _rewrite(store, keyring, page)
        read += len(page.rows)
        progress(read, about)
    _refuse_if_in_use(
        [it for it in others if not await store.put_note(KEY_NOTE + it, "", RETIRING)]
    )
    return rewritten


async def _rewrite(store: Store, keyring: Keyring, page: Page) -> int:
    """Reseal one page of rows, and return how many were rewritten.

    A row is replaced only at the version that was read, so a server's change always wins.
    """
    rewritten = 0
    now, rows, _ = page
    for _ in range(_TRIES):
        writes = []
        for record_id, (version, stored) in sorted(rows.items()):
            if not keyring.is_current(stored):
                body = keyring.open(record_id, stored)
                if body.startswith(codec.SEALED):
                    raise TransferError(
                        f"the row {record_id.hex()} is sealed with the key whose id is"
                        f" {key_id_of(body)}, which is not among encryption_keys"
                    )
                record = codec.decode_record(record_id, body)
                body = keyring.seal_row(record_id, body)
                writes.append(write_of(record_id, version, body, record))
        if not writes:
            return rewritten
        version = max(now, max(write.expected for write in writes) + 1)
        now, lost = await store.write(writes, version, FOREVER)
        rewritten += len(writes) - len(lost)
        rows = {}
        if lost:
            await asyncio.sleep(_PAUSE)
        while lost and (found := (await store.read(sorted(lost))).rows):
            rows |= found
            lost -= found.keys()
    raise TransferError("some rows stayed locked; run it again")


def _refuse_if_in_use(key_ids: list[str]) -> None:
    if key_ids:
        raise TransferError(
            f"a server's encryption_keys still starts with the key whose id is {key_ids[0]}."
            " Restart every server with the same first key as here, and run it again"
        )
