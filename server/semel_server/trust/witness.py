"""The witness: servers' reports about a store, kept in Redis for the servers that start later."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import NamedTuple

from msgspec import DecodeError, Struct, json

from semel_server.core.limits import DAY, MILLISECOND
from semel_server.core.machine import Machine
from semel_server.stores.base import Mark
from semel_server.stores.redis.front import Entry, RedisFront

# The number of Redis keys, or places, for a store's testimonies. Each server draws one at
# random. Two that share one lose only the moments between their reports, because a store that holds
# a later mark holds the earlier ones.
_PLACES = 16
_LIFETIME_MS = 90 * DAY // MILLISECOND


class Testimony(Struct, frozen=True):
    """One server's report to the witness: its marks, and what it knew of its store.

    This is a stored format.
    """

    marks: list[Mark]
    # The standing's `accepted_at`.
    accepted_at: int
    # The notes that void copies. A store that has gone back may have lost those too.
    voids: dict[str, int] = {}
    # Version 0.2 leaves the rest out.
    identity: str = ""
    replaces: tuple[str, ...] = ()
    address: str = ""
    branch: str = ""
    # The name of the store's copies, and the branches whose copies the server believes.
    copies: str = ""
    branches: dict[str, int] = {}
    # The store's time. It shows that an idle server is still at work.
    at: int = 0


class Heard(NamedTuple):
    """The witness's testimonies about one store identity and one address."""

    testimonies: list[Testimony]
    # The latest testimony from that address, whichever store it was about.
    resident: Testimony | None
    # Whether this machine has reached that same store at that address.
    reached_from_here: bool


def latest_voids(
    stored: Mapping[str, int], testimonies: Iterable[Testimony], *known: Mapping[str, int]
) -> dict[str, int]:
    """The latest time that any of these gives for each note that voids copies."""
    latest = dict(stored)
    for voids in (*known, *[testimony.voids for testimony in testimonies]):
        for name, until in voids.items():
            latest[name] = max(until, latest.get(name, 0))
    return latest


def digest(*texts: str) -> str:
    return sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:16]


class Witness:
    """Reads and writes testimonies. Redis may lose them, or bring older ones back."""

    def __init__(self, front: RedisFront, address: str, machine: Machine) -> None:
        self.front = front
        self._place = int(machine.random_fraction() * _PLACES)
        self._at = f"semel:witness:at:{digest(address)}".encode()
        self._from = f"semel:witness:from:{digest(address, machine.name())}".encode()

    async def hear(self, identity: str) -> Heard | None:
        """Read the testimonies about a store. Returns None if Redis could not be asked."""
        places = [_key(identity, place) for place in range(_PLACES)]
        values = await self.front.recall([self._at, self._from, *places])
        if values is None:
            return None
        resident, here, *rest = [_decode(value) if value else None for value in values]
        testimonies = [it for it in rest if it]
        if resident and resident.identity == identity:
            testimonies.append(resident)
        return Heard(
            testimonies, resident, bool(resident and here and resident.branch == here.branch)
        )

    async def testify(self, testimony: Testimony) -> None:
        value, keys = json.encode(testimony), (_key(testimony.identity, self._place), self._at)
        await self.front.remember(
            [Entry(k, value, _LIFETIME_MS, True) for k in (*keys, self._from)]
        )


def _key(identity: str, place: int) -> bytes:
    """The Redis key of one place. The braces keep a store's places on one node of a Cluster."""
    return f"semel:witness:{{{identity}}}:{place}".encode()


_testimonies = json.Decoder(Testimony)


def _decode(value: bytes) -> Testimony | None:
    try:
        return _testimonies.decode(value)
    except (DecodeError, UnicodeDecodeError):
        return None
