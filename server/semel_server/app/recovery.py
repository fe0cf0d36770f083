"""Reaches a store and its witness without a server, for `semel recover` and `doctor`."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from semel_server.config import Config
from semel_server.core.timings import Timings
from semel_server.engine.witness import Witness
from semel_server.stores import store_for
from semel_server.stores.base import Store
from semel_server.stores.redis.front import RedisFront


@asynccontextmanager
async def reach(
    config: Config, url: str, timings: Timings
) -> AsyncIterator[tuple[Store, Witness | None]]:
    """The store is not opened, so nothing is created or migrated."""
    async with AsyncExitStack() as stack:
        store, witness = store_for(url, timings), None
        stack.push_async_callback(store.close)
        if config.redis:
            front = RedisFront(config.redis, timings)
            stack.push_async_callback(front.close)
            await front.open()
            witness = Witness(front, url)
        yield store, witness
