"""The same payment, through each database library that receipts support."""

import asyncio
from contextlib import contextmanager

import django
import psycopg
import sqlalchemy
from django.conf import settings
from django.db import connections
from django.db.backends.postgresql.base import DatabaseWrapper
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import semel


def insert(payment):
    return f"INSERT INTO ledger (payment) VALUES ('{payment}') RETURNING id"


def alchemy_url(url):
    return url.replace("postgresql://", "postgresql+psycopg://")


class Ledger:
    """`pay` writes one row on a new connection, then calls `then`, inside the transaction."""

    def __init__(self, url, address, **options):
        self.url = url
        self.address = address
        self.options = {"key": lambda payment: payment, "ignore": ["then"], **options}

    def pay(self, payment, then=lambda: None, amount=1):
        with semel.Client(self.address, timeout=3) as client, self.connect() as handle:

            @client.idempotent("pay", receipt="db", **self.options)
            def pay(db, payment: str, amount: int, then) -> int:
                row = self.execute(db, insert(payment))
                then()
                return row

            return pay(handle, payment, amount, then)


class Psycopg(Ledger):
    def connect(self):
        return psycopg.connect(self.url, autocommit=True, row_factory=psycopg.rows.dict_row)

    def execute(self, db, statement):
        return db.execute(statement).fetchone()["id"]


class PsycopgAfterARead(Psycopg):
    @contextmanager
    def connect(self):
        connection = psycopg.connect(self.url, row_factory=psycopg.rows.dict_row)
        connection.execute("SELECT 1")
        try:
            yield connection
        finally:
            connection.close()  # Without a commit.


class AlchemySession(Ledger):
    def engine(self):
        return sqlalchemy.create_engine(alchemy_url(self.url), poolclass=sqlalchemy.NullPool)

    def connect(self):
        return Session(self.engine())

    def execute(self, db, statement):
        return db.scalar(sqlalchemy.text(statement))


class AlchemySessionAfterARead(AlchemySession):
    def connect(self):
        session = Session(self.engine())
        self.execute(session, "SELECT 1")
        return session


class AlchemyConnection(AlchemySession):
    def connect(self):
        return self.engine().connect()


class Django(Ledger):
    @contextmanager
    def connect(self):
        """A connection under an alias of its own, whatever settings other tests have made."""
        if not settings.configured:
            settings.configure()
            django.setup()
        parts = psycopg.conninfo.conninfo_to_dict(self.url)
        database = {name.upper().removeprefix("DB"): value for name, value in parts.items()}
        complete = connections.configure_settings({"default": {"ENGINE": "any", **database}})
        connections["ledger"] = connection = DatabaseWrapper(complete["default"], "ledger")
        try:
            yield connection
        finally:
            connection.close()
            del connections["ledger"]

    def execute(self, db, statement):
        with db.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchone()[0]


class AsyncLedger(Ledger):
    def pay(self, payment, then=lambda: None, amount=1):
        async def run():
            async with (
                semel.AsyncClient(self.address, timeout=3) as client,
                await self.connect() as handle,
            ):

                @client.idempotent("pay", receipt="db", **self.options)
                async def pay(db, payment: str, amount: int, then) -> int:
                    row = await self.execute(db, insert(payment))
                    await asyncio.to_thread(then)
                    return row

                return await pay(handle, payment, amount, then)

        return asyncio.run(run())


class AsyncPsycopg(AsyncLedger):
    async def connect(self):
        return await psycopg.AsyncConnection.connect(self.url)

    async def execute(self, db, statement):
        return (await (await db.execute(statement)).fetchone())[0]


class AsyncAlchemySession(AsyncLedger):
    def engine(self):
        return create_async_engine(alchemy_url(self.url), poolclass=sqlalchemy.NullPool)

    async def connect(self):
        return AsyncSession(self.engine())

    async def execute(self, db, statement):
        return await db.scalar(sqlalchemy.text(statement))


class AsyncAlchemyConnection(AsyncAlchemySession):
    async def connect(self):
        return self.engine().connect()


LEDGERS = [
    Psycopg,
    PsycopgAfterARead,
    AsyncPsycopg,
    AlchemySession,
    AlchemySessionAfterARead,
    AlchemyConnection,
    AsyncAlchemySession,
    AsyncAlchemyConnection,
    Django,
]
