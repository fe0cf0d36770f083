"""Each kind of handle that a FastAPI route's `receipt=` takes, as a dependency."""

import inspect
from contextlib import asynccontextmanager

import psycopg
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from tests.client.ledgers import alchemy_url
from tests.client.traced import ObjectProxy

ALCHEMY = ["session", "session that has read", "async session", "connection", "async connection"]
PSYCOPG = ["psycopg", "psycopg that has read", "async psycopg", "autocommit", "traced"]


async def done(value):
    return await value if inspect.isawaitable(value) else value


class Db:
    """One way to write a route for every handle."""

    def __init__(self, handle):
        self.handle = handle
        self._is_psycopg = hasattr(handle, "pgconn")

    async def execute(self, statement):
        await done(self.handle.execute(statement if self._is_psycopg else sa.text(statement)))

    async def write(self, payment):
        await self.execute(f"INSERT INTO ledger (payment) VALUES ('{payment}')")

    async def commit(self):
        await done(self.handle.commit())

    async def rollback(self):
        await done(self.handle.rollback())

    @asynccontextmanager
    async def block(self):
        block = self.handle.transaction() if self._is_psycopg else self.handle.begin()
        if hasattr(block, "__aenter__"):
            async with block:
                yield
        else:
            with block:
                yield


async def _open(kind, url):
    if kind in PSYCOPG:
        if "async" in kind:
            return await psycopg.AsyncConnection.connect(url)
        connection = psycopg.connect(url, autocommit=kind == "autocommit")
        return ObjectProxy(connection) if kind == "traced" else connection
    make = create_async_engine if "async" in kind else sa.create_engine
    engine = make(alchemy_url(url, "async" in kind), poolclass=sa.NullPool)
    if "connection" in kind:
        return await done(engine.connect())
    return AsyncSession(engine) if "async" in kind else Session(engine)


def dependency(kind, url, *, commits=False):
    """It closes the handle with no commit of its own, unless it `commits`."""

    async def get_db():
        handle = await _open(kind, url)
        try:
            if "has read" in kind:
                await Db(handle).execute("SELECT 1")
            yield handle
            if commits:
                await Db(handle).commit()
        finally:
            await done(handle.close())

    return get_db
