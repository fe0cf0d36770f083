"""The Redis front: a cache of opaque values in which every failure is a miss."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from typing import Any

from msgspec import Struct
from redis.exceptions import AskError, NoPermissionError, OutOfMemoryError, ResponseError

from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.limits import RESULT_BYTES
from semel_server.core.timings import Timings
from semel_server.stores.base import PAGE_BYTES
from semel_server.stores.redis.cluster import Cluster
from semel_server.stores.redis.master import Master
from semel_server.stores.redis.node import Command, MisconfiguredError, Node, script
from semel_server.stores.redis.url import parse

log = logging.getLogger(__name__)

_GET = script("front_get")
_PUT = script("front_put")
# No probe leaves anything behind. A replica refuses these two, and so does a login that may not.
_WRITE_PROBE: Command = ("SET", "semel:probe", "", "XX")
_DELETE_PROBE: Command = ("DEL", "semel:probe")
_SCRIPT_PROBE: Command = ("EVAL", _GET, 2, "semel:probe", "semel:probe2", 0)
# Keys of many slots. A proxy reaches them all, and a Cluster node redirects some.
_SLOTS_PROBE: list[Command] = [("GETRANGE", f"semel:probe{n}", 0, 0) for n in range(16)]
# A walk is an operator's, and no caller waits for it. Each value may take a megabyte.
_WALK_SECONDS = 30.0
_WALK_VALUES = 100


class Entry(Struct, frozen=True, gc=False):
    key: bytes
    value: bytes
    lifetime_ms: int
    overwrite: bool


class RedisFront:
    """`up` says whether Redis is being asked: in a Cluster, whether any master is."""

    def __init__(self, url: str, timings: Timings) -> None:
        self._timings = timings
        location = parse(url, "redis")
        kind = Cluster if location.topology == "cluster" else Master
        self._redis: Cluster | Master = kind(location, timings)
        self.up = False
        # No script can span slots in a Cluster, nor behind some proxies.
        self._key_by_key = isinstance(self._redis, Cluster)
        self._healthy: set[Node] = set()
        # The names of the nodes whose loss has been logged. "" stands for finding any node at all.
        self._reported: set[str] = set()
        self._suspect = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Start without Redis if it is down, but not if it turns the URL or the login away."""
        failures = await self._check()
        for error in failures.values():
            if isinstance(error, MisconfiguredError):
                await self._redis.close()
                raise ConfigError(f"redis: {error}")
        self._report(failures)
        self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        self._set_healthy(set())
        await self._redis.close()

    async def get(self, keys: Sequence[bytes]) -> list[bytes]:
        """A value for each key, empty for a miss. Past about PAGE_BYTES in all, the rest miss."""
        if self._key_by_key or isinstance(self._redis, Cluster):
            return await self._get_key_by_key(keys)
        if len(keys) == 1:
            (value,) = await self._call(self._redis.node, [(b"GET", keys[0])])
            return [value if isinstance(value, bytes) else b""]
        command: Command = (b"EVAL", _GET, len(keys), *keys, PAGE_BYTES)
        (reply,) = await self._call(self._redis.node, [command])
        values = reply if isinstance(reply, list) else []
        return values + [b""] * (len(keys) - len(values))

    async def put(self, entries: Sequence[Entry]) -> None:
        if self._key_by_key or isinstance(self._redis, Cluster):
            await self.remember(entries)
        elif len(entries) == 1:
            await self._call(self._redis.node, [_set(entries[0])])
        else:
            keys = [entry.key for entry in entries]
            args = [a for e in entries for a in (e.value, e.lifetime_ms, int(e.overwrite))]
            await self._call(self._redis.node, [(b"EVAL", _PUT, len(keys), *keys, *args)])

    async def recall(self, keys: Sequence[bytes]) -> list[bytes] | None:
        """Like `get` for a few small values, but it gives None if Redis could not say."""
        values = await self._spread([(key, (b"GET", key)) for key in keys])
        if not self._healthy.issuperset(map(self._owner, keys)):
            return None
        if any(isinstance(value, ResponseError) for value in values):
            return None
        return [value or b"" for value in values]

    async def remember(self, entries: Sequence[Entry]) -> bool:
        """Like `put` for a few values, and says whether Redis took them all."""
        replies = await self._spread([(entry.key, _set(entry)) for entry in entries])
        return all(reply == b"OK" for reply in replies)

    async def walk(self, pattern: bytes) -> AsyncIterator[dict[bytes, bytes]]:
        """Every value whose key matches, a few at a time. Unlike the rest, it raises StoreError."""
        await self._redis.locate()
        redis = self._redis
        for node in list(redis.masters.values()) if isinstance(redis, Cluster) else [redis.node]:
            cursor = b"0"
            while True:
                scan: Command = (b"SCAN", cursor, b"MATCH", pattern, b"COUNT", 1000)
                ((cursor, keys),) = await node.ask([scan], _WALK_SECONDS)
                for start in range(0, len(keys), _WALK_VALUES):
                    some = keys[start : start + _WALK_VALUES]
                    values = await node.ask([(b"GET", key) for key in some], _WALK_SECONDS)
                    yield {key: value for key, value in zip(some, values, strict=True) if value}
                if cursor == b"0":
                    break

    async def prolong(self, keys: Sequence[bytes], lifetime_ms: int) -> None:
        """Give those of the keys that exist this lifetime from now. It may raise StoreError."""
        for reply in await self._spread([(key, (b"PEXPIRE", key, lifetime_ms)) for key in keys]):
            if not isinstance(reply, int):
                raise StoreError(f"Redis: {reply or 'no answer'}")

    def _owner(self, key: bytes) -> Node | None:
        return self._redis.owner(key) if isinstance(self._redis, Cluster) else self._redis.node

    async def _get_key_by_key(self, keys: Sequence[bytes]) -> list[bytes]:
        """With no script to count bytes, each key gets a share of the page, and a few get more."""
        share = PAGE_BYTES // max(len(keys), 1)
        starts = await self._spread([(k, (b"GETRANGE", k, 0, share - 1)) for k in keys])
        values = [start if isinstance(start, bytes) else b"" for start in starts]
        if cut := [i for i, value in enumerate(values) if len(value) == share]:
            again = cut[: PAGE_BYTES // RESULT_BYTES]
            wholes = await self._spread([(keys[i], (b"GET", keys[i])) for i in again])
            for i in cut:
                values[i] = b""
            for i, whole in zip(again, wholes, strict=True):
                values[i] = whole if isinstance(whole, bytes) else b""
        return values

    async def _spread(self, commands: list[tuple[bytes, Command]]) -> list[Any]:
        """Send each key's command to its master, and follow one MOVED or ASK."""
        replies = await self._pipeline([(self._owner(key), command) for key, command in commands])
        moved = [i for i, reply in enumerate(replies) if isinstance(reply, AskError)]
        if moved and isinstance(self._redis, Cluster):
            self._suspect.set()
            redirected: list[tuple[Node | None, Command]] = []
            for i in moved:
                node = self._redis.masters.get(replies[i].node_addr)
                redirected += [(node, (b"ASKING",)), (node, commands[i][1])]
            for i, reply in zip(moved, (await self._pipeline(redirected))[1::2], strict=True):
                replies[i] = reply
        return replies

    async def _pipeline(self, commands: list[tuple[Node | None, Command]]) -> list[Any]:
        positions: dict[Node, list[int]] = {}
        for i, (node, _) in enumerate(commands):
            if node is not None:
                positions.setdefault(node, []).append(i)
        calls = [self._call(node, [commands[i][1] for i in at]) for node, at in positions.items()]
        batches = [await calls[0]] if len(calls) == 1 else await asyncio.gather(*calls)
        replies: list[Any] = [None] * len(commands)
        for at, batch in zip(positions.values(), batches, strict=True):
            for i, reply in zip(at, batch, strict=True):
                replies[i] = reply
        return replies

    async def _call(self, node: Node, commands: list[Command]) -> list[Any]:
        """An error reply does not make a node down: a full Redis still serves what it holds."""
        if node in self._healthy:
            try:
                return await node.call(commands, self._timings.redis_call)
            except StoreError as error:
                self._set_healthy(self._healthy - {node})
                self._report_loss(node.name, error)
                self._suspect.set()
        return [None] * len(commands)

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._timings.redis_probe_interval):
                    await self._suspect.wait()
            self._suspect.clear()
            try:
                self._report(await self._check())
            except Exception:
                log.exception("redis_probe_failed")
            await asyncio.sleep(self._timings.redis_probe_interval if self.up else 0)

    async def _check(self) -> dict[str, StoreError]:
        """Find the masters and probe them. Returns what is wrong, by node."""
        try:
            await self._redis.locate()
        except StoreError as error:
            return {"": error}
        if isinstance(self._redis, Cluster):
            nodes, probe = list(self._redis.masters.values()), self._probe_cluster_node
        else:
            nodes, probe = [self._redis.node], self._probe_master
        self._set_healthy(self._healthy.intersection(nodes))
        failures = {}

        async def check(node: Node) -> None:
            try:
                await probe(node)
                self._set_healthy(self._healthy | {node})
            except StoreError as error:
                self._set_healthy(self._healthy - {node})
                failures[node.name] = error

        await asyncio.gather(*map(check, nodes))
        return failures

    async def _probe_master(self, node: Node) -> None:
        seconds = self._timings.redis_probe
        await node.ask([_DELETE_PROBE], seconds)
        written, scripted = await node.call([_WRITE_PROBE, _SCRIPT_PROBE], seconds)
        if isinstance(written, ResponseError) and not isinstance(written, OutOfMemoryError):
            raise node.failure(written)
        if isinstance(scripted, NoPermissionError):
            raise node.failure(scripted)
        if isinstance(scripted, ResponseError):
            await node.ask(_SLOTS_PROBE, seconds)
        self._key_by_key = isinstance(scripted, ResponseError)

    async def _probe_cluster_node(self, node: Node) -> None:
        await node.ask([("PING",)], self._timings.redis_probe)
        # Rights are checked before slots, so any other error is only a redirection.
        for reply in await node.call([_WRITE_PROBE, _SLOTS_PROBE[0]], self._timings.redis_probe):
            if isinstance(reply, NoPermissionError):
                raise node.failure(reply)

    def _set_healthy(self, nodes: set[Node]) -> None:
        self._healthy = nodes
        self.up = bool(nodes)

    def _report(self, failures: dict[str, StoreError]) -> None:
        for name, error in failures.items():
            self._report_loss(name, error)
        if self._reported and not failures:
            self._reported.clear()
            log.info("redis_up")

    def _report_loss(self, name: str, error: StoreError) -> None:
        if name not in self._reported:
            self._reported.add(name)
            log.warning("redis_down", extra={"cause": str(error)})


def _set(entry: Entry) -> Command:
    command = (b"SET", entry.key, entry.value, b"PX", entry.lifetime_ms)
    return command if entry.overwrite else (*command, b"NX")
