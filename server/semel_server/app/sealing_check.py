"""Says for `semel doctor` whether a store's records are sealed."""

from typing import Literal

from semel_server.app.transfer.rows import pages
from semel_server.stores.base import Store
from semel_server.stores.sealed import Keyring
from semel_server.stores.sealed.keyring import NO_KEY, key_id_of
from semel_server.stores.sealed.store import keys_in, lacking_keys


async def check_sealing(
    store: Store, keyring: Keyring
) -> tuple[Literal["ok", "warning", "failure"], str, str, str]:
    """Check which keys a store's records are sealed with. Returns the fields of a `Check`.

    It reads the notes and the first rows, so the store must not be wrapped by `sealed`.
    """
    _, notes = await store.notes()
    if problem := lacking_keys(notes, keyring):
        return "failure", "sealing", problem, "Add the key. A server will not start without it."
    page = await anext(pages(store), None)
    rows = list(page.rows.values()) if page else []
    behind = sum(key_id_of(row.body) != keyring.writing for row in rows)
    others = [key_id for key_id in keys_in(notes) if key_id not in (keyring.writing, NO_KEY)]
    rekey = "Once every server has these encryption_keys, run `semel rekey`."
    if behind:
        aim = "unsealed" if keyring.writing == NO_KEY else f"sealed with key {keyring.writing}"
        return "warning", "sealing", f"{behind} of {len(rows)} sampled records are not {aim}", rekey
    if others:
        return "warning", "sealing", f"records may still need key {', '.join(others)}", rekey
    if keyring.writing == NO_KEY:
        return "ok", "sealing", "records are not sealed; encryption_keys turns that on", ""
    return "ok", "sealing", f"records are sealed with key {keyring.writing}", ""
