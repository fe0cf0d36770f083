"""Calls parked until the attempt that holds their key has ended or lapsed."""

import asyncio
import contextlib
from itertools import islice

from semel_server.core import codec
from semel_server.core.commands import Answer
from semel_server.core.errors import StoreError
from semel_server.core.limits import SECOND
from semel_server.core.record import Record, Status
from semel_server.engine.store_link import StoreLink

# Changes made by other servers are found by polling: unlike NOTIFY or pub/sub it costs writers
# nothing, cannot miss one, and works behind a pooler and without Redis.
POLL_INTERVAL = 0.025
KEYS_PER_POLL = 250


class _Watch:
    """The waiters on one key, and what is known of its record."""

    __slots__ = ("by_token", "lease_ends_at", "version")

    def __init__(self) -> None:
        # By the token of the attempt that they wait for, in the order of their coming.
        self.by_token: dict[str, dict[asyncio.Future[None], None]] = {}
        self.lease_ends_at = 0
        # The version of the row that every waiter has been checked against, if any.
        self.version: int | None = None


class Waiters:
    """The dispatcher parks calls here. A Renew wakes nobody: it only puts the lapse off."""

    def __init__(self, link: StoreLink) -> None:
        self.released = False
        self._link = link
        self._watches: dict[bytes, _Watch] = {}
        self._any = asyncio.Event()

    def __len__(self) -> int:
        return sum(len(group) for w in self._watches.values() for group in w.by_token.values())

    async def park(
        self, record_id: bytes, answer: Answer, woken: asyncio.Future[None], seconds: float
    ) -> None:
        """Return when `answer` may no longer hold, after `seconds`, or once `woken` is set."""
        assert answer.record is not None
        token, lease_ends_at = answer.record.token, answer.record.lease_ends_at
        loop = woken.get_loop()
        until = loop.time() + seconds
        watch = self._watches.setdefault(record_id, _Watch())
        watch.by_token.setdefault(token, {})[woken] = None
        watch.version = None
        self._any.set()
        timer: asyncio.TimerHandle

        def wake_after(microseconds: int) -> asyncio.TimerHandle:
            lapse = loop.time() + microseconds / SECOND + 0.001
            return loop.call_at(lapse, check) if lapse < until else loop.call_at(until, wake, woken)

        def check() -> None:
            nonlocal lease_ends_at, timer
            if watch.lease_ends_at > lease_ends_at:
                lease_ends_at = watch.lease_ends_at
                timer = wake_after(lease_ends_at - self._link.now())
            else:
                wake(woken)

        timer = wake_after(answer.pending_for)
        try:
            await woken
        finally:
            timer.cancel()
            del watch.by_token[token][woken]
            if not watch.by_token[token]:
                del watch.by_token[token]
            if not watch.by_token:
                del self._watches[record_id]

    def changed(self, record_id: bytes, record: Record | None) -> None:
        """Wake those whose attempt is not the one running in `record`."""
        watch = self._watches.get(record_id)
        if watch is None:
            return
        running = None
        if record is not None and record.status is Status.STARTED:
            running, watch.lease_ends_at = record.token, record.lease_ends_at
        for token, group in watch.by_token.items():
            if token != running:
                for woken in group:
                    wake(woken)

    def release(self) -> None:
        """Wake everyone, for good."""
        self.released = True
        for record_id in self._watches:
            self.changed(record_id, None)

    async def poll(self) -> None:
        while True:
            await self._any.wait()
            await asyncio.sleep(POLL_INTERVAL)
            if not self._watches:
                self._any.clear()
                continue
            with contextlib.suppress(StoreError):
                await self._check(sorted(islice(self._watches, KEYS_PER_POLL)))

    async def _check(self, ids: list[bytes]) -> None:
        _, rows, cut = await self._link.read(ids)
        for record_id in ids[: ids.index(max(rows)) + 1] if cut else ids:
            if watch := self._watches.pop(record_id, None):
                self._watches[record_id] = watch  # to the back of the line
                version, body = rows.get(record_id, (0, b""))
                if version != watch.version:
                    watch.version = version
                    record = codec.decode_record(record_id, body) if version else None
                    self.changed(record_id, record)


def wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)
