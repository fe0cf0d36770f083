"""Bounds the memory of requests that are still arriving, whose size admission cannot know yet."""

import asyncio
from collections import Counter

from semel_server.core.errors import Refusal
from semel_server.rpc.status import Context
from semel_server.service.admission import OVERLOADED

# Past this many requests arriving at once, each connection sends its others one at a time. So a
# connection that stalls in the middle of a request holds up only itself.
MOST_READING = 32
# gRPC takes in only the first flow-control window of a request that waits for its turn.
MOST_WAITING = 1024


class Intake:
    def __init__(self) -> None:
        self.reading = 0
        self.waiting = 0
        # By connection: the turn that its surplus requests take, and how many want it.
        self._turns: dict[str, asyncio.Lock] = {}
        self._wanted: Counter[str] = Counter()

    async def read(self, context: Context) -> bytes:
        """The call's request. The call ends as cancelled if none comes."""
        if self.reading < MOST_READING:
            self.reading += 1
            try:
                data = await context.read()
            finally:
                self.reading -= 1
        else:
            data = await self._read_in_turn(context)
        if not isinstance(data, bytes):
            raise asyncio.CancelledError
        return data

    async def _read_in_turn(self, context: Context) -> bytes:
        peer = context.peer()
        if self.waiting >= MOST_WAITING and peer in self._turns:
            raise Refusal(OVERLOADED.reason, OVERLOADED.message)
        self.waiting += 1
        self._wanted[peer] += 1
        try:
            async with self._turns.setdefault(peer, asyncio.Lock()):
                return await context.read()
        finally:
            self.waiting -= 1
            self._wanted[peer] -= 1
            if not self._wanted[peer]:
                del self._wanted[peer], self._turns[peer]
