"""Reads the settings and state of a Postgres that bear on what it keeps."""

import asyncio
import time
from importlib.resources import files
from typing import NamedTuple

import psycopg
from psycopg.conninfo import make_conninfo

from semel_server.errors import StoreError
from semel_server.stores.postgres import schema
from semel_server.stores.postgres.connect import connect, conninfo, describe

_TIMEOUT = 10.0


class Facts(NamedTuple):
    is_standby: bool
    fsync: bool
    full_page_writes: bool
    autovacuum: bool
    standby_names: str
    synchronous_standbys: int
    hidden_standbys: int
    # In seconds.
    standby_clock_ahead: float
    unlogged: bool
    now: float


class Checkup(NamedTuple):
    facts: Facts
    # This machine's time of day before and after the facts were read.
    sent: float
    received: float
    pending_migrations: int


async def check_up(url: str) -> Checkup:
    """Prefers the primary among several hosts, but takes a standby so as to say that it is one."""
    info = conninfo(url)
    sql = (files("semel_server.stores.postgres") / "checkup.sql").read_bytes()
    try:
        connection = await connect(info)
    except StoreError:
        connection = await connect(make_conninfo(info, target_session_attrs="any"))
    try:
        async with connection, asyncio.timeout(_TIMEOUT):
            sent = time.time()
            (row,) = await (await connection.execute(sql)).fetchall()
            received = time.time()
            return Checkup(Facts(*row), sent, received, len(await schema.pending(connection)))
    except psycopg.Error as error:
        raise StoreError(f"Postgres: {describe(error)}") from None
    except TimeoutError:
        raise StoreError(f"Postgres gave no answer in {_TIMEOUT:g} s") from None
