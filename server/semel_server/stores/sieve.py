"""How a store looks for an account's rows without decoding them.

It needs no index, so it adds nothing to a write and also finds what older releases wrote. A
record's scope lies at a fixed place in its body, and a sealed body has a tag of its account.
"""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import msgpack

from semel_server.core.codec import FORMAT

# How many rows a search examines in id order, in one call.
ROWS_PER_SEARCH = 20_000

# An unsealed body has its format, a checksum, an array's header, the namespace and then the scope.
ARRAY_AT = 5
ARRAY = 0xDC
_NAMESPACE_AT = 8
# A sealed body has its format, its key's id and the start of its salt, and later the tag.
SEAL_BYTES = 9
TAG = slice(17, 19)


class Sieve(NamedTuple):
    """A filter that rules out the rows that clearly belong to other accounts. Any other passes."""

    namespace: str
    # Each spelling of the account, as it follows the first colon of a scope.
    accounts: tuple[str, ...]
    # How the sealed bodies begin whose tags can be judged, and the tags that pass.
    seals: tuple[bytes, ...] = ()
    tags: tuple[bytes, ...] = ()

    @property
    def scope_at(self) -> int:
        """Where the scope's MessagePack header is in an unsealed body."""
        return _NAMESPACE_AT + len(msgpack.encode(self.namespace))

    @property
    def endings(self) -> list[bytes]:
        return [f":{account}".encode() for account in self.accounts]

    def passes(self, body: bytes) -> bool:
        """Whether a row's body passes the filter.

        Each store repeats this rule in its own language, and the contract tests compare them.
        """
        at = self.scope_at
        if len(body) < at + 3:
            return True
        if body[:1] != FORMAT or body[ARRAY_AT] != ARRAY:
            return body[:SEAL_BYTES] not in self.seals or body[TAG] in self.tags
        if 0xA0 <= body[at] <= 0xBF:
            end = at + 1 + body[at] - 0xA0
        elif body[at] == 0xD9:
            end = at + 2 + body[at + 1]
        elif body[at] == 0xDA:
            end = at + 3 + int.from_bytes(body[at + 1 : at + 3])
        else:
            return True
        return any(body[max(end - len(it), 0) : end] == it for it in self.endings)


class Found(NamedTuple):
    """The ids of the rows that passed a sieve, in order."""

    ids: list[bytes]
    # The last id that was examined, or None if no row is left to examine.
    reached: bytes | None


def found(ids: Iterable[bytes], limit: int, edge: bytes | None) -> Found:
    """The outcome of a search that would stop at `limit` ids, or else at the id `edge`."""
    listed = list(ids)
    return Found(listed, listed[-1] if len(listed) == limit else edge)
