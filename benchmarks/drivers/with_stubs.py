"""Python's plain stubs, counted in first calls. Those of Node and Go are beside their clients."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from benchmarks.drivers import Driver, with_semel
from semel_server.loadgen import Ledger


@asynccontextmanager
async def tasks(address: str, ledger: Ledger) -> AsyncIterator[Driver]:
    async with with_semel.stubs(address, ledger) as driver:
        yield replace(driver, units=1)
