# mypy: disable-error-code="import-not-found"
"""Restate's HTTP ingress, with the key in its Idempotency-Key header."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from benchmarks.drivers import AMOUNT, Driver
from semel_server.loadgen import Ledger


@asynccontextmanager
async def tasks(address: str, ledger: Ledger) -> AsyncIterator[Driver]:
    async with aiohttp.ClientSession(
        f"http://{address}", connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
    ) as session:

        async def step() -> None:
            key, _ = ledger.pick()
            order, headers = {"key": key, "amount": AMOUNT}, {"Idempotency-Key": key}
            async with session.post("/Payments/charge", json=order, headers=headers) as response:
                ledger.check(key, await response.text())

        async def runs() -> int:
            async with session.get("/Payments/runs") as response:
                return int(await response.text())

        yield Driver(step, runs=runs)
