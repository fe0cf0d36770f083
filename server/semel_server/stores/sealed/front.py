"""The Redis front, with its copies sealed."""

from collections.abc import AsyncIterator, Sequence

from semel_server.core.timings import Timings
from semel_server.stores.redis.front import Entry, RedisFront
from semel_server.stores.sealed.keyring import Keyring


class SealedFront(RedisFront):
    """A Redis front that encrypts its copies.

    A copy that cannot be opened reads as corrupt, which is a miss.
    """

    def __init__(self, url: str, timings: Timings, keyring: Keyring) -> None:
        super().__init__(url, timings)
        self._keyring = keyring

    async def get(self, keys: Sequence[bytes]) -> list[bytes]:
        values = await super().get(keys)
        return list(map(self._keyring.open, keys, values)) if self._keyring.ids else values

    async def walk(self, pattern: bytes) -> AsyncIterator[dict[bytes, bytes]]:
        async for values in super().walk(pattern):
            yield {key: self._keyring.open(key, value) for key, value in values.items()}

    async def put(self, entries: Sequence[Entry]) -> None:
        if self._keyring.ids:
            seal = self._keyring.seal
            entries = [
                Entry(e.key, seal(e.key, e.value), e.lifetime_ms, e.overwrite) for e in entries
            ]
        await super().put(entries)
