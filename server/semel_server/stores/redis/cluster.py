"""Which master of a Redis Cluster holds each key."""

import random
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from semel_server.core.errors import StoreError
from semel_server.core.timings import Timings
from semel_server.stores.redis.node import Node, most_telling
from semel_server.stores.redis.url import Address, Location


class Cluster:
    """The nodes of a Redis Cluster, and its map from hash slots to masters."""

    def __init__(self, location: Location, timings: Timings) -> None:
        self._timings = timings
        self.masters: dict[Address, Node] = {}
        self._location = location
        # Replicas too: the Cluster is still found after every node in the URL has been replaced.
        self._nodes = {address: Node(address, location.options) for address in location.addresses}
        self._slots: list[Node | None] = [None] * REDIS_CLUSTER_HASH_SLOTS

    def owner(self, key: bytes) -> Node | None:
        return self._slots[key_slot(key)]

    async def locate(self) -> None:
        """Read the map of slots, from a node drawn at random so that no cut-off node misleads."""
        errors = []
        for node in random.sample(list(self._nodes.values()), len(self._nodes)):
            try:
                (ranges,) = await node.ask([("CLUSTER", "SLOTS")], self._timings.cluster_map)
            except StoreError as error:
                errors.append(error)
                continue
            if ranges:
                return await self._adopt(ranges, node.address[0])
            errors.append(StoreError(f"{node.name}: no slots are assigned"))
        if not self.masters:
            raise most_telling(errors)

    async def close(self) -> None:
        for node in list(self._nodes.values()):
            await node.disconnect()

    async def _adopt(self, ranges: list[Any], asked_host: str) -> None:
        old = self._nodes
        nodes = {address: old[address] for address in self._location.addresses}
        self.masters = {}
        self._slots = [None] * REDIS_CLUSTER_HASH_SLOTS
        for first, last, *servers in ranges:
            # A node that does not know a host's name means the one that it was reached by.
            addresses = [
                (host.decode() if host else asked_host, port) for host, port, *_ in servers
            ]
            for address in addresses:
                if address not in nodes:
                    nodes[address] = old.get(address) or Node(address, self._location.options)
            master = self.masters[addresses[0]] = nodes[addresses[0]]
            self._slots[first : last + 1] = [master] * (last + 1 - first)
        self._nodes = nodes
        for address in old.keys() - nodes.keys():
            await old[address].disconnect()
