"""A store whose bodies are sealed on the way in and opened on the way out."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

from semel_server.core.codec import SEALED
from semel_server.core.errors import ConfigError, StoreError
from semel_server.stores.base import Page, Row, Store, Write
from semel_server.stores.sealed.keyring import Keyring
from semel_server.stores.sieve import Found, Sieve

# A note of this name and a key's id says that rows may be sealed with that key. Empty: none is.
KEY_NOTE = "sealed/"
# Each server keeps its first key's note at IN_USE. `semel rekey` sets the others' to RETIRING,
# and so learns whether a server still writes with one.
IN_USE = "in use"
RETIRING = "retiring"


def sealed(store: Store, keyring: Keyring) -> Store:
    """Wrap a store so that its bodies are encrypted.

    Wrap every store, even without keys: the store may hold rows that need them.
    """
    return cast(Store, _SealedStore(store, keyring))


def keys_in(notes: Mapping[str, str]) -> list[str]:
    """The ids of the keys that a store's rows may need."""
    noted = (name for name, value in notes.items() if value and name.startswith(KEY_NOTE))
    return sorted(name.removeprefix(KEY_NOTE) for name in noted)


def lacking_keys(notes: Mapping[str, str], keyring: Keyring) -> str:
    """An error message if the keyring cannot open all of a store's rows, or else ""."""
    if lacking := [key_id for key_id in keys_in(notes) if not keyring.can_open(key_id)]:
        return (
            f"its records are sealed with the key whose id is {' and '.join(lacking)}, and"
            f" encryption_keys has {', '.join(keyring.ids) or 'no key'}"
        )
    return ""


class _SealedStore:
    """Encrypts and decrypts the bodies of another store's rows, and passes other calls on.

    A row that it cannot open stays sealed.
    """

    def __init__(self, store: Store, keyring: Keyring) -> None:
        self._store = store
        self._keyring = keyring
        self._keys_checked = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def open(self) -> Any:
        opened = await self._store.open()
        # If the notes cannot be read now, the first call to `notes` makes the check.
        with contextlib.suppress(StoreError):
            if problem := lacking_keys((await self._store.notes())[1], self._keyring):
                raise ConfigError(f"store: {problem}")
        return opened

    async def notes(self) -> tuple[int, dict[str, str]]:
        now, notes = await self._store.notes()
        # A server that is already running goes on with the records that it can open.
        if not self._keys_checked and (problem := lacking_keys(notes, self._keyring)):
            raise StoreError(problem)
        self._keys_checked = True
        own = KEY_NOTE + self._keyring.writing
        if self._keyring.ids and notes.get(own) != IN_USE:
            # A store that cannot be written still has replays to give.
            with contextlib.suppress(StoreError):
                await self._store.put_note(own, IN_USE, notes.get(own))
        return now, notes

    async def read(self, ids: Sequence[bytes]) -> Page:
        return self._opened(await self._store.read(ids))

    async def scan(self, after: bytes, before: bytes, limit: int, *, open_only: bool) -> Page:
        return self._opened(await self._store.scan(after, before, limit, open_only=open_only))

    async def search(self, after: bytes, before: bytes, limit: int, sieve: Sieve) -> Found:
        return await self._store.search(after, before, limit, self._keyring.for_sealed_rows(sieve))

    async def due(self, limit: int) -> Page:
        """The rows that are due, without those that this server has no key for.

        Those are not corrupt, and are left to a server that has their key.
        """
        now, rows, cut = self._opened(await self._store.due(limit))
        return Page(now, {i: row for i, row in rows.items() if row.body[:1] != SEALED}, cut)

    async def write(self, writes: Sequence[Write], *rest: Any, **named: Any) -> Any:
        if self._keyring.ids:
            seal = self._keyring.seal_row
            writes = [
                Write(w.id, w.expected, w.body and seal(w.id, w.body), w.reap_at, w.open)
                for w in writes
            ]
        return await self._store.write(writes, *rest, **named)

    def _opened(self, page: Page) -> Page:
        if not self._keyring.ids:
            return page
        unseal = self._keyring.open
        rows = {i: Row(row.version, unseal(i, row.body)) for i, row in page.rows.items()}
        return Page(page.now, rows, page.cut)
