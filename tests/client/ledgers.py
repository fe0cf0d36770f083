"""The same payment, through each database library that receipts support."""

import asyncio
from contextlib import contextmanager

import django
import psycopg
import pymysql
import sqlalchemy
from django.conf import settings
from django.db import connections
from django.db.utils import load_backend
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import semel


def insert(payment):
    return f"INSERT INTO ledger (payment) VALUES ('{payment}') RETURNING id"


def alchemy_url(url, is_async=False):
    drivers = {
        "postgresql": "psycopg",
        "mysql": "aiomysql" if is_async else "pymysql",
        "sqlite": "aiosqlite" if is_async else "pysqlite",
    }
    database, _, rest = url.partition("://")
    return f"{database}+{drivers[database]}://{rest}" + "?timeout=60" * (database == "sqlite")


def django_connection(url, alias):
    """A connection under an alias of its own, whatever settings other tests have made."""
    if not settings.configured:
        settings.configure()
        django.setup()
    pymysql.install_as_MySQLdb()
    parts = sqlalchemy.make_url(url)
    engine = "django.db.backends." + parts.drivername.replace("sqlite", "sqlite3")
    database = {
        "ENGINE": engine,
        "NAME": parts.database,
        "USER": parts.username or "",
        "PASSWORD": parts.password or "",
        "HOST": parts.host or "",
        "PORT": parts.port or "",
        "OPTIONS": {"timeout": 60} if "sqlite" in engine else {},
    }
    complete = connections.configure_settings({"default": database})["default"]
    return load_backend(engine).DatabaseWrapper(complete, alias)


class Ledger:
    """`pay` writes one row on a new connection, then calls `then`, inside the transaction."""

    def __init__(self, url, address, timeout=60, **options):
        self.url = url
        self.address = address
        self.timeout = timeout
        self.options = {"scope": "", "key": lambda payment: payment, "ignore": ["then"], **options}

    def pay(self, payment, then=lambda: None, amount=1):
        with (
            semel.Client(self.address, timeout=self.timeout, record_timeout=self.timeout) as client,
            self.connect() as handle,
        ):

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
        connections["ledger"] = connection = django_connection(self.url, "ledger")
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
                semel.AsyncClient(
                    self.address, timeout=self.timeout, record_timeout=self.timeout
                ) as client,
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
        return create_async_engine(alchemy_url(self.url, True), poolclass=sqlalchemy.NullPool)

    async def connect(self):
        return AsyncSession(self.engine())

    async def execute(self, db, statement):
        return await db.scalar(sqlalchemy.text(statement))


class AsyncAlchemyConnection(AsyncAlchemySession):
    async def connect(self):
        return self.engine().connect()


def committed(url, query):
    """Runs a statement on a connection of its own, and returns its rows."""
    with AlchemySession(url, None).engine().begin() as connection:
        result = connection.execute(sqlalchemy.text(query))
        return [tuple(row) for row in result] if result.returns_rows else []


def open_books(url, kind=AlchemySession):
    """Gives an empty database a ledger and the table of receipts."""
    number = "integer" if url.startswith("sqlite") else "serial"
    committed(url, f"CREATE TABLE ledger (id {number} PRIMARY KEY, payment text NOT NULL)")
    with kind(url, None).connect() as handle:
        semel.receipts.create_table(handle)
    return url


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
