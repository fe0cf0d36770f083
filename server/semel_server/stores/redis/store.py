"""The store interface on Redis. It is only as durable as that Redis."""

import logging
import secrets
from collections.abc import Sequence
from typing import Any

from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.timings import Timings
from semel_server.stores import migrations
from semel_server.stores.base import PAGE_BYTES, Page, Row, Write
from semel_server.stores.redis.master import Master
from semel_server.stores.redis.node import script
from semel_server.stores.redis.url import parse

log = logging.getLogger(__name__)

FORMAT = 1

_KEYS = tuple(f"semel:store:{name}" for name in ("notes", "records", "ids", "open", "due"))
_FORMAT_KEY = "semel:store:format"
_OPEN = script("store_open")
_READ, _WRITE, _SCAN, _DUE, _NOTES, _PUT_NOTE = (
    script("store_prelude", f"store_{name}")
    for name in ("read", "write", "scan", "due", "notes", "put_note")
)


class RedisStore:
    """Each call is one script, which first checks that the store is still the one opened."""

    def __init__(self, url: str, timings: Timings) -> None:
        self._timings = timings
        location = parse(url, "store")
        if location.topology == "cluster":
            raise ConfigError(
                "store: Redis Cluster cannot be a store, because a write and its indexes must be"
                " on one node; use redis:// or redis+sentinel://, or the Cluster as --redis"
            )
        self._master = Master(location, timings)
        self._identity = b""

    async def open(self) -> None:
        try:
            info = await self._inspect()
            keys = (_FORMAT_KEY, _KEYS[0], _KEYS[1])
            command = ("EVAL", _OPEN, len(keys), *keys, FORMAT, secrets.token_hex(16))
            ((version, self._identity),) = await self._master.node.ask(
                [command], self._timings.store_call
            )
            migrations.require_known(int(version), FORMAT)
        except (StoreError, ConfigError) as error:
            await self.close()
            raise ConfigError(f"store: {str(error).removeprefix('store: ')}") from None
        if info.get("aof_enabled") == "0":
            cause = (
                "appendonly is off, so a restart of Redis forgets keys and their work runs again"
            )
            log.warning("store_not_durable", extra={"cause": cause})

    async def is_empty(self) -> bool:
        """In place of `open`, and creating nothing. Raises StoreError if Redis is unfit."""
        try:
            await self._inspect()
            return await self._master.node.ask(
                [("EXISTS", _KEYS[0])], self._timings.store_call
            ) == [0]
        finally:
            await self.close()

    async def close(self) -> None:
        await self._master.close()

    async def read(self, ids: Sequence[bytes]) -> Page:
        return _page(await self._run(_READ, PAGE_BYTES, *ids))

    async def write(
        self, writes: Sequence[Write], version: int, deadline: int
    ) -> tuple[int, set[bytes]]:
        stamp = version.to_bytes(8)
        args: list[bytes | int] = []
        for write in writes:
            expected = write.expected.to_bytes(8) if write.expected else b""
            row = b"" if write.body is None else stamp + write.body
            args += (write.id, expected, row, write.reap_at, int(write.open))
        now, *lost = await self._run(_WRITE, deadline, *args)
        return now, set(lost)

    async def scan(self, after: bytes, before: bytes, limit: int, *, open_only: bool) -> Page:
        return _page(await self._run(_SCAN, PAGE_BYTES, after, before, limit, int(open_only)))

    async def due(self, limit: int) -> Page:
        return _page(await self._run(_DUE, PAGE_BYTES, limit))

    async def notes(self) -> tuple[int, dict[str, str]]:
        """The server's heartbeat calls this, so it also follows a failover."""
        await self._inspect()
        now, flat = await self._run(_NOTES)
        texts = [text.decode() for text in flat]
        return now, dict(zip(texts[::2], texts[1::2], strict=True))

    async def put_note(self, name: str, value: str, expected: str | None) -> bool:
        guard = () if expected is None else (expected,)
        return bool(await self._run(_PUT_NOTE, name, value, *guard))

    async def _run(self, lua: bytes, *args: bytes | int | str) -> Any:
        command = (b"EVAL", lua, len(_KEYS), *_KEYS, self._identity, *args)
        return (await self._master.node.ask([command], self._timings.store_call))[0]

    async def _inspect(self) -> dict[str, str]:
        """Find the master, and make sure that it is one and that it keeps what it is given."""
        await self._master.locate()
        node = self._master.node
        (text,) = await node.ask([("INFO",)], self._timings.store_call)
        pairs = (line.partition(":") for line in text.decode(errors="replace").splitlines())
        info = {name: value for name, _, value in pairs}
        if info.get("cluster_enabled") == "1":
            raise StoreError(f"{node.name}: it is a Cluster node, which cannot be a store")
        if info.get("role") != "master":
            await node.disconnect()  # its name may lead to the new master by now
            raise StoreError(f"{node.name}: it is not a master")
        if (policy := info.get("maxmemory_policy")) != "noeviction":
            raise StoreError(
                f"{node.name}: its maxmemory-policy is {policy}, and an evicted key would run"
                " again; set it to noeviction"
            )
        return info


def _page(reply: list[Any]) -> Page:
    rows = {
        record_id: Row(int.from_bytes(row[:8]), row[8:])
        for record_id, row in zip(reply[1::2], reply[2::2], strict=True)
    }
    return Page(reply[0], rows, sum([len(row.body) for row in rows.values()]) > PAGE_BYTES)
