"""Reads the settings and state of a Postgres that bear on what it keeps."""

import asyncio
import contextlib
import time
from importlib.resources import files
from typing import NamedTuple

import psycopg

from semel_server.core.errors import StoreError
from semel_server.core.timings import Timings
from semel_server.stores.postgres import schema
from semel_server.stores.postgres.connect import Hosts, describe

_TIMEOUT = 10.0


class Facts(NamedTuple):
    is_standby: bool
    read_only: bool
    fsync: bool
    full_page_writes: bool
    autovacuum: bool
    standby_names: str
    synchronous_standbys: int
    hidden_standbys: int
    # In seconds.
    standby_clock_ahead: float
    # How many more transactions the cluster can run before it must have frozen its oldest rows.
    transactions_left: int
    # Neon and Aurora keep the log in a storage service, and turn the local safeguards off.
    storage_is_remote: bool
    now: float


class Checkup(NamedTuple):
    facts: Facts
    # This machine's time of day before and after the facts were read.
    sent: float
    received: float
    pending_migrations: int
    lacking_rights: str
    primaries: int
    table_fault: str = ""
    # The IP address that was reached, unless TLS vouched for it. Empty for a Unix socket.
    unverified_address: str = ""


def facts_query() -> str:
    return (files("semel_server.stores.postgres") / "checkup.sql").read_text("utf-8")


async def check_up(url: str, timings: Timings) -> Checkup:
    """Prefers the primary among several hosts, but takes a standby so as to say that it is one."""
    hosts = Hosts(url, timings)
    sql = facts_query().encode()
    try:
        connection = await hosts.connect()
    except StoreError:
        connection = await hosts.connect(standby_too=True)
    try:
        async with connection, asyncio.timeout(_TIMEOUT):
            sent = time.time()
            (row,) = await (await connection.execute(sql)).fetchall()
            received = time.time()
            pending = await schema.pending(connection)
            lacking = await schema.lacking_rights(connection)
            fault = await schema.table_fault(connection)
            sslmode = connection.info.get_parameters().get("sslmode", "")
            address = "" if sslmode.startswith("verify-") else connection.info.hostaddr
        primaries = await _count_primaries(hosts)
        facts = Facts(*row)
        return Checkup(facts, sent, received, len(pending), lacking, primaries, fault, address)
    except psycopg.Error as error:
        raise StoreError(f"Postgres: {describe(error)}") from None
    except TimeoutError:
        raise StoreError(f"Postgres gave no answer in {_TIMEOUT:g} s") from None


async def _count_primaries(hosts: Hosts) -> int:
    """Two hosts may be poolers for one server, so servers are told apart by when they started."""
    starts = set()
    for host in range(len(hosts)):
        hosts.pass_over(host)
        with contextlib.suppress(StoreError):
            async with await hosts.connect() as connection, asyncio.timeout(_TIMEOUT):
                cursor = await connection.execute("SELECT pg_postmaster_start_time()")
                starts.add(await cursor.fetchone())
    return len(starts)
