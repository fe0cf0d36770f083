"""The master of a standalone Redis, or of one that Sentinels watch."""

import asyncio

from redis.exceptions import ResponseError

from semel_server.core.errors import StoreError
from semel_server.core.timings import Timings
from semel_server.stores.redis.node import MisconfiguredError, Node, most_telling
from semel_server.stores.redis.url import Address, Location


class Master:
    """Tracks which node is the master.

    `node` is where `locate` last found it. Do not use it before `locate` succeeds.
    """

    def __init__(self, location: Location, timings: Timings) -> None:
        self._timings = timings
        self._location = location
        self._sentinels: list[Node] = []
        self._found = location.topology != "sentinel"
        self.node = Node(location.addresses[0], location.options)
        if not self._found:
            # Sentinels have logins of their own, and no databases.
            options = location.sentinel_options
            self._sentinels = [Node(address, options, "Sentinel") for address in location.addresses]

    async def locate(self) -> None:
        """Follow the Sentinel with the highest epoch. If none answers, keep the last master.

        Ask often: after a failover the old master can go on taking writes for many seconds.
        """
        if not self._sentinels:
            return
        answers = await asyncio.gather(*map(self._ask, self._sentinels))
        known = [answer for answer in answers if not isinstance(answer, StoreError)]
        if not known:
            if self._found:
                return
            raise most_telling(answer for answer in answers if isinstance(answer, StoreError))
        _, address = max(known)
        self._found = True
        if address != self.node.address:
            old, self.node = self.node, Node(address, self._location.options)
            await old.disconnect()

    async def close(self) -> None:
        for node in (self.node, *self._sentinels):
            await node.disconnect()

    async def _ask(self, sentinel: Node) -> tuple[int, Address] | StoreError:
        """The epoch of a Sentinel's configuration, and the master in it."""
        name = self._location.master_name
        questions = [("SENTINEL", "MASTER", name), ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)]
        try:
            state, address = await sentinel.call(questions, self._timings.sentinel_call)
        except StoreError as error:
            return error
        if address is None:
            return MisconfiguredError(f"{sentinel.name}: it watches no master named {name!r}")
        for reply in (state, address):
            if isinstance(reply, ResponseError):
                return sentinel.failure(reply)
        epoch = state[state.index(b"config-epoch") + 1]
        return int(epoch), (address[0].decode(), int(address[1]))
