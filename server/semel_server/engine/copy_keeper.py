"""Keeps the copies in Redis from expiring while they may be all that is left of their records."""

import asyncio
import logging
from collections.abc import Sequence
from typing import NamedTuple

from semel_server.core import codec
from semel_server.core.errors import StoreError
from semel_server.core.limits import DAY, MILLISECOND, SECOND
from semel_server.core.record import ID_BYTES
from semel_server.core.timings import Timings
from semel_server.engine.store_link import StoreLink
from semel_server.stores.redis.front import RedisFront

log = logging.getLogger(__name__)

# No older copy is prolonged, or a forgotten server would keep results in Redis for ever.
_LONGEST = 7 * DAY
# Where a copy's Redis key has its store's identity.
_IDENTITY = slice(len("semel:"), len("semel:") + 32)


class _Trouble(NamedTuple):
    """An outage or a loss of one store."""

    link: StoreLink
    # The store's time when this server met it. Later copies come from a store that works.
    began: int


class CopyKeeper:
    """Prolongs a store's copies while it is down or has lost writes, for `write_back` to find.

    It changes only their lifetimes in Redis. A copy stops replaying at the time that it carries.
    """

    def __init__(self, front: RedisFront, links: Sequence[StoreLink], timings: Timings) -> None:
        self._front = front
        self._links = links
        self._timings = timings
        # By the identity of the store whose copies they are.
        self._troubles: dict[str, _Trouble] = {}

    async def run(self) -> None:
        timings, monotonic = self._timings, asyncio.get_running_loop().time
        prolonged: dict[str, _Trouble] = {}
        due = 0.0
        while True:
            await asyncio.sleep(timings.heartbeat)
            serious = self._serious_troubles()
            is_done = serious.items() <= prolonged.items() and monotonic() < due
            if is_done or not (serious and self._front.up):
                continue
            started = monotonic()
            try:
                await self._prolong(serious)
            except StoreError as error:
                log.warning("copies_not_prolonged", extra={"cause": str(error)})
                await asyncio.sleep(timings.long_outage)
            else:
                prolonged, due = serious, started + timings.prolonged_copy / 3

    def _serious_troubles(self) -> dict[str, _Trouble]:
        """Each loss, and each outage that has outlasted a usual failover."""
        self._troubles = {
            identity: self._troubles.get(identity) or _Trouble(link, link.now())
            for link in self._links
            if (identity := _identity_at_risk(link))
        }
        long_outage = self._timings.long_outage * SECOND
        return {
            identity: it
            for identity, it in self._troubles.items()
            if it.link.finding or it.link.now() - it.began >= long_outage
        }

    async def _prolong(self, troubles: dict[str, _Trouble]) -> None:
        """One walk through Redis, however many stores are in trouble."""
        lifetime = int(self._timings.prolonged_copy * SECOND)
        start = next(iter(troubles)) if len(troubles) == 1 else "[0-9a-f]"
        async for values in self._front.walk(f"semel:{start}*".encode()):
            ending = [
                key
                for key, value in values.items()
                # A name with "/" holds another region's records.
                if b"/" not in key[:-ID_BYTES]
                and (trouble := troubles.get(key[_IDENTITY].decode("latin-1")))
                and (copy := codec.decode_copy(key, value))
                and (now := trouble.link.now()) < copy.record.forget_at
                and now - _LONGEST < copy.copied_at <= trouble.began
                and copy.valid_until < now + lifetime
            ]
            await self._front.prolong(ending, lifetime // MILLISECOND)


def _identity_at_risk(link: StoreLink) -> str:
    """The identity of the store whose records may be gone, or "" if the link's store is sound."""
    if link.finding:
        return link.finding.identity
    return "" if link.up else link.identity or link.trust.copies.name.partition(".")[0]
