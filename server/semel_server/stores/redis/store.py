"""The store interface on Redis. It is only as durable as that Redis."""

import logging
import secrets
from collections.abc import Sequence
from typing import Any

from msgspec import json

from semel_server.core.errors import ConfigError, StoreError
from semel_server.core.timings import Timings
from semel_server.stores import migrations
from semel_server.stores import sieve as sieves
from semel_server.stores.base import (
    IDENTITY,
    INCARNATION,
    PAGE_BYTES,
    GoneError,
    Mark,
    Opened,
    OutageError,
    Page,
    Proof,
    ProofError,
    Row,
    Write,
)
from semel_server.stores.redis.master import Master
from semel_server.stores.redis.node import MisconfiguredError, script
from semel_server.stores.redis.url import parse
from semel_server.stores.sieve import Found, Sieve

log = logging.getLogger(__name__)

FORMAT = 1

_KEYS = tuple(f"semel:store:{name}" for name in ("notes", "records", "ids", "open", "due", "marks"))
_FORMAT_KEY = "semel:store:format"
_OPEN = script("store_open")
_NOTES = script("store_prelude", "store_notes")
_READ, _WRITE, _SCAN, _DUE, _PUT_NOTE, _LACKING, _MARKS, _FORGET_MARKS = (
    script("store_prelude", "store_same", f"store_{name}")
    for name in ("read", "write", "scan", "due", "put_note", "lacking", "marks", "forget_marks")
)
_SEARCH = script("store_prelude", "store_same", "store_search")
# Every caller waits while a script runs.
_ROWS_PER_SEARCH = 2000


class RedisStore:
    """A store in Redis. Each call is one script, which first checks the store's identity."""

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
        self._expected = ""

    async def open(self) -> Opened:
        drawn = secrets.token_hex(16).encode()
        try:
            info = await self._inspect()
            keys = (_FORMAT_KEY, _KEYS[0], _KEYS[1])
            command = ("EVAL", _OPEN, len(keys), *keys, FORMAT, drawn)
            ((version, self._identity),) = await self._master.node.ask(
                [command], self._timings.store_call
            )
            migrations.require_known(int(version), FORMAT)
        except (StoreError, ConfigError) as error:
            await self.close()
            kind = (
                ConfigError if isinstance(error, (MisconfiguredError, ConfigError)) else OutageError
            )
            raise kind(f"store: {str(error).removeprefix('store: ')}") from None
        if info.get("aof_enabled") == "0":
            cause = (
                "appendonly is off, so a restart of Redis forgets keys and their work runs again"
            )
            log.warning("store_not_durable", extra={"cause": cause})
        return Opened(created=self._identity == drawn)

    async def is_empty(self) -> bool:
        """Whether Redis holds no store. Use it in place of `open`, to create nothing.

        Raises StoreError if this Redis is unfit to be a store.
        """
        try:
            await self._inspect()
            return await self._master.node.ask(
                [("EXISTS", _KEYS[0])], self._timings.store_call
            ) == [0]
        finally:
            await self.close()

    async def close(self) -> None:
        await self._master.close()

    def expect(self, incarnation: str) -> None:
        self._expected = incarnation

    async def read(self, ids: Sequence[bytes]) -> Page:
        if reply := await self._run(_READ, PAGE_BYTES, self._expected, *ids):
            return _page(reply)
        raise ProofError

    async def write(
        self, writes: Sequence[Write], version: int, deadline: int, proof: Proof | None = None
    ) -> tuple[int, set[bytes]]:
        stamp = version.to_bytes(8)
        args: list[bytes | int] = []
        for write in writes:
            expected = write.expected.to_bytes(8) if write.expected else b""
            row = b"" if write.body is None else stamp + write.body
            args += (write.id, expected, row, write.reap_at, int(write.open))
        reply = await self._run(_WRITE, deadline, _encode(proof) if proof else b"", *args)
        if not reply:
            raise ProofError
        return reply[0], set(reply[1:])

    async def mark(self, proof: Proof) -> None:
        await self.write([], 0, 0, proof)

    async def lacking(self, marks: Sequence[Mark]) -> list[Mark]:
        return [marks[position - 1] for position in await self._run(_LACKING, *_pairs(marks))]

    async def latest_marks(self, before: int, limit: int) -> list[Mark]:
        flat = await self._run(_MARKS)
        pairs = zip(flat[::2], flat[1::2], strict=True)
        marks = [Mark(int(writer), *map(int, mark.split())) for writer, mark in pairs]
        return sorted([it for it in marks if 0 < it.at < before], key=lambda it: -it.at)[:limit]

    async def forget_marks(self, below: int) -> None:
        await self._run(_FORGET_MARKS, below)

    async def scan(self, after: bytes, before: bytes, limit: int, *, open_only: bool) -> Page:
        return _page(await self._run(_SCAN, PAGE_BYTES, after, before, limit, int(open_only)))

    async def search(self, after: bytes, before: bytes, limit: int, sieve: Sieve) -> Found:
        lists = [item for it in (sieve.endings, sieve.seals, sieve.tags) for item in (len(it), *it)]
        bounds = limit, min(sieves.ROWS_PER_SEARCH, _ROWS_PER_SEARCH), PAGE_BYTES
        reached, *ids = await self._run(_SEARCH, after, before, *bounds, sieve.scope_at, *lists)
        return Found(ids, reached or None)

    async def due(self, limit: int) -> Page:
        return _page(await self._run(_DUE, PAGE_BYTES, limit))

    async def notes(self) -> tuple[int, dict[str, str]]:
        """Read the time and the notes. The heartbeat calls this, so it also follows a failover."""
        await self._inspect()
        now, incarnation, flat = await self._run(_NOTES)
        texts = [text.decode() for text in flat]
        notes = dict(zip(texts[::2], texts[1::2], strict=True))
        if IDENTITY not in notes:
            raise GoneError(f"{self._master.node.name}: it holds no store")
        self._identity = notes[IDENTITY].encode()
        return now, notes | {INCARNATION: incarnation.decode()}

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
            raise MisconfiguredError(f"{node.name}: it is a Cluster node, which cannot be a store")
        if info.get("role") != "master":
            await node.disconnect()  # its name may lead to the new master by now
            raise StoreError(f"{node.name}: it is not a master")
        if (policy := info.get("maxmemory_policy")) != "noeviction":
            raise MisconfiguredError(
                f"{node.name}: its maxmemory-policy is {policy}, and an evicted key would run"
                " again; set it to noeviction"
            )
        return info


def _encode(proof: Proof) -> bytes:
    """Encode a proof for Lua. All is text, since Lua's numbers cannot hold a writer."""
    writer, sequence, at = proof.mark
    mark = (str(writer), f"{sequence} {at}")
    return json.encode([proof.incarnation, proof.standing, *mark, *_pairs(proof.held)])


def _pairs(marks: Sequence[Mark]) -> list[str]:
    return [str(number) for mark in marks for number in mark[:2]]


def _page(reply: list[Any]) -> Page:
    rows = {
        record_id: Row(int.from_bytes(row[:8]), row[8:])
        for record_id, row in zip(reply[1::2], reply[2::2], strict=True)
    }
    return Page(reply[0], rows, sum([len(row.body) for row in rows.values()]) > PAGE_BYTES)
