"""Decides when Postgres and SQLite scan a whole table in one pass, to find a rare account."""

import time
from collections.abc import Awaitable, Callable

from semel_server.stores.sieve import Found

# A sweep may take this many seconds, which leaves the console's call time to be answered.
SWEEP_SECONDS = 12.0
# After a sweep has run out of time, none is tried for this many seconds.
_PAUSE = 600.0
# A walk that finds this many rows will soon fill a page, so it goes on.
_FEW = 10


class Sweeps:
    """Switches a search from a walk in id order to a sweep, which is a sequential table scan.

    A walk visits the table's pages at random, and a sweep reads them as they lie. That is many
    times faster, but it cannot stop halfway: a row that changed between two parts could move from
    the unread one to the other. So it is one statement, used where a walk has found few. A table
    that is too large for it is walked to the end.
    """

    def __init__(self) -> None:
        self._paused_until = 0.0

    async def finish(
        self, walked: Found, limit: int, sweep: Callable[[], Awaitable[Found | None]]
    ) -> Found:
        """Return what the walk found, or sweep if that was little.

        `sweep` searches the whole range, and gives None if it ran out of time.
        """
        rare = walked.reached is not None and len(walked.ids) < min(limit, _FEW)
        if not rare or time.monotonic() < self._paused_until:
            return walked
        if (swept := await sweep()) is None:
            self._paused_until = time.monotonic() + _PAUSE
        return swept or walked
