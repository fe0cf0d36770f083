from contextlib import AsyncExitStack

import pytest

from semel_server.stores import store_for
from semel_server.stores.redis.front import RedisFront
from tests.simulation.memory import store_of
from tests.support.pgbouncer import PgBouncer


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with PgBouncer(postgres) as pooler:
        yield pooler


@pytest.fixture
async def _opened():
    async with AsyncExitStack() as stack:

        async def opened(resource):
            await resource.open()
            stack.push_async_callback(resource.close)
            return resource

        yield opened


@pytest.fixture
def open_store(_opened, timings):
    """It takes a URL, or the simulator's database."""
    return lambda at: _opened(store_for(at, timings) if isinstance(at, str) else store_of(at))


@pytest.fixture
def open_front(_opened, timings):
    return lambda url: _opened(RedisFront(url, timings))
