"""What the Redis front remembers of a store, for the servers that start later."""

import secrets
from hashlib import pbkdf2_hmac
from typing import TypeVar

from msgspec import DecodeError, Struct, json

from semel_server.core.limits import DAY, MILLISECOND
from semel_server.stores import address_of, vantage
from semel_server.stores.base import Mark
from semel_server.stores.redis.front import Entry, RedisFront

T = TypeVar("T")

# Servers draw their places from these. Two that share one lose only the moments between their
# reports, because a store that holds a later mark holds the earlier ones.
_PLACES = 16
_LIFETIME_MS = 90 * DAY // MILLISECOND


class Testimony(Struct, frozen=True):
    """One server's marks, and what it knew when it left them."""

    marks: list[Mark]
    # The standing's `accepted_at`.
    accepted_at: int
    # The notes that void copies. A store that has gone back may have lost those too.
    voids: dict[str, int] = {}


class Resident(Struct, frozen=True):
    """The store that was last seen at a URL. It is empty if several deployments use that URL."""

    identity: str = ""
    copies: str = ""


class Witness:
    """Reads and writes these for `Guard`. Redis may lose them or bring older ones back.

    A store's resident is kept under its URL, and again under that URL as seen from this machine.
    """

    def __init__(self, front: RedisFront, url: str) -> None:
        self._front = front
        self._place = secrets.randbelow(_PLACES)
        self._resident_key = b"semel:witness:at:" + _digest(address_of(url))
        self._seen_here_key = b"semel:witness:from:" + _digest(f"{address_of(url)} {vantage()}")

    async def testimonies(self, identity: str) -> list[Testimony] | None:
        """None if Redis could not be asked."""
        values = await self._front.recall([_key(identity, place) for place in range(_PLACES)])
        if values is None:
            return None
        return [found for value in values if (found := _decode(value, Testimony))]

    async def testify(self, identity: str, testimony: Testimony) -> None:
        await self._set(testimony, _key(identity, self._place))

    async def resident(self) -> Resident | None:
        values = await self._front.recall([self._resident_key])
        return _decode(values[0], Resident) if values else None

    async def resident_seen_from_here(self) -> Resident | None:
        """The resident, if this machine has reached it. For another, it may be a stranger."""
        values = await self._front.recall([self._resident_key, self._seen_here_key])
        return _decode(values[0], Resident) if values and values[0] == values[1] else None

    async def name_resident(self, resident: Resident) -> None:
        await self._set(resident, self._resident_key, self._seen_here_key)

    async def _set(self, value: Struct, *keys: bytes) -> None:
        encoded = json.encode(value)
        await self._front.remember([Entry(key, encoded, _LIFETIME_MS, True) for key in keys])


def _digest(text: str) -> bytes:
    """A slow hash, because the text may hold a password."""
    return (
        pbkdf2_hmac("sha256", text.encode(errors="replace"), b"semel", 20_000)[:16].hex().encode()
    )


def _key(identity: str, place: int) -> bytes:
    """The braces keep a store's places on one node of a Cluster."""
    return f"semel:witness:{{{identity}}}:{place}".encode()


def _decode(value: bytes, kind: type[T]) -> T | None:
    try:
        return json.decode(value, type=kind) if value else None
    except (DecodeError, UnicodeDecodeError):
        return None
