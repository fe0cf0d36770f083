"""The timers of a store's background loops, which all of a namespace's shards share."""

import asyncio
import contextlib
from dataclasses import dataclass, field


class Timer:
    """Wakes all of its sleepers at once, so that an idle server wakes once for all its shards.

    The first sleeper sets it, and later ones join, so none sleeps longer than it asked. A shard
    whose call hangs is not asleep, and nobody waits for it.
    """

    def __init__(self) -> None:
        self._sleepers: list[asyncio.Timeout] = []
        self._handle: asyncio.TimerHandle

    async def sleep(self, seconds: float, *, unless: asyncio.Event | None = None) -> None:
        """Returns when the timer rings, or for this sleeper alone once `unless` is set."""
        if not self._sleepers:
            self._handle = asyncio.get_running_loop().call_later(seconds, self._ring)
        sleepers, handle = self._sleepers, self._handle
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as sleeper:
                sleepers.append(sleeper)
                try:
                    await (unless or asyncio.Event()).wait()
                finally:
                    sleepers.remove(sleeper)
                    if not sleepers:
                        handle.cancel()

    def _ring(self) -> None:
        sleepers, self._sleepers = self._sleepers, []
        for sleeper in sleepers:
            sleeper.reschedule(0)


@dataclass(frozen=True, slots=True)
class Timers:
    """`Routing` makes one set for each sharded namespace, and one for each other store."""

    heartbeat: Timer = field(default_factory=Timer)
    heartbeat_while_down: Timer = field(default_factory=Timer)
    reaper: Timer = field(default_factory=Timer)
