"""The Redis front: a cache of opaque values in which every failure is a miss."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from importlib.resources import files
from typing import NamedTuple, TypeVar

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import OutOfMemoryError, RedisError

from semel_server.errors import ConfigError
from semel_server.stores.base import PAGE_BYTES

log = logging.getLogger(__name__)

T = TypeVar("T")

# In seconds. One call waits this out; then the front is skipped until a probe gets through.
TIMEOUT = 0.25
PROBE_INTERVAL = 0.5


class Entry(NamedTuple):
    key: bytes
    value: bytes
    lifetime_ms: int
    overwrite: bool


def _script(name: str) -> str:
    return (files("semel_server.stores.redis") / "lua" / f"{name}.lua").read_text("utf-8")


class RedisFront:
    def __init__(self, url: str) -> None:
        try:
            self._redis = Redis.from_url(url, retry=Retry(NoBackoff(), 1), socket_timeout=None)
        except ValueError:
            raise ConfigError("redis: not a valid redis:// or rediss:// URL") from None
        self.up = True
        self._get = self._redis.register_script(_script("front_get"))
        self._put = self._redis.register_script(_script("front_put"))
        self._probe: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Start without Redis if it is down: losing it must never stop a server."""
        await self.get([b"semel:probe"])

    async def close(self) -> None:
        if self._probe is not None:
            self._probe.cancel()
        await self._redis.aclose()

    async def get(self, keys: Sequence[bytes]) -> list[bytes]:
        """A value for each key, empty for a miss."""
        values: list[bytes] = await self._call(lambda: self._get(keys, [PAGE_BYTES])) or []
        return values + [b""] * (len(keys) - len(values))

    async def put(self, entries: Sequence[Entry]) -> None:
        args = [a for e in entries for a in (e.value, e.lifetime_ms, int(e.overwrite))]
        await self._call(lambda: self._put([entry.key for entry in entries], args))

    async def _call(self, command: Callable[[], Awaitable[T]]) -> T | None:
        if not self.up:
            return None
        try:
            async with asyncio.timeout(TIMEOUT):
                return await command()
        except OutOfMemoryError:
            return None  # a full Redis still serves what it holds
        except (RedisError, OSError) as error:
            if self.up:
                self.up = False
                log.warning("redis_down", extra={"cause": type(error).__name__})
                self._probe = asyncio.create_task(self._await_recovery())
            return None

    async def _await_recovery(self) -> None:
        while not self.up:
            try:
                async with asyncio.timeout(PROBE_INTERVAL):
                    await self._get([b"semel:probe"], [0])
                self.up = True
            except (RedisError, OSError):
                await asyncio.sleep(PROBE_INTERVAL)
        log.info("redis_up")
