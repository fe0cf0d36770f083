# mypy: disable-error-code="import-not-found, untyped-decorator"
"""DBOS on Postgres: a workflow whose id is the key. A step inside it would cost another write."""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from dbos import DBOS, SetWorkflowID

from benchmarks.drivers import AMOUNT, Driver
from benchmarks.rows import CALLERS
from semel_server.loadgen import Ledger


@asynccontextmanager
async def threads(url: str, ledger: Ledger) -> AsyncIterator[Driver]:
    @DBOS.workflow()
    def charge(key: str, amount: int) -> str:
        return ledger.work(key)

    def step() -> None:
        key, _ = ledger.pick()
        with SetWorkflowID(key):
            ledger.check(key, charge(key, AMOUNT))

    with _launched(url):
        yield Driver(step)


@asynccontextmanager
async def tasks(url: str, ledger: Ledger) -> AsyncIterator[Driver]:
    @DBOS.workflow()
    async def charge(key: str, amount: int) -> str:
        return ledger.work(key)

    async def step() -> None:
        key, _ = ledger.pick()
        with SetWorkflowID(key):
            ledger.check(key, await charge(key, AMOUNT))

    with _launched(url):
        yield Driver(step)


@contextmanager
def _launched(url: str) -> Iterator[None]:
    # Without a Conductor key, and with OTLP off, it connects to Postgres alone.
    DBOS(
        config={
            "name": "bench",
            # A process that starts takes over the running workflows of any with the same id.
            "executor_id": str(os.getpid()),
            "system_database_url": url,
            "sys_db_pool_size": CALLERS,
            "enable_otlp": False,
            "log_level": "WARNING",
        }
    )
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()
