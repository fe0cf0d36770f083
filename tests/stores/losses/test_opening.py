"""A store that stops answering while it is being opened is down, and holds up no start."""

import asyncio
import contextlib
import sqlite3
from dataclasses import replace

import psycopg
import pytest

from semel_server.core.errors import ConfigError
from semel_server.stores import store_for
from semel_server.stores.base import OutageError
from semel_server.stores.sealed import Keyring, sealed
from tests.support.patient import patient_timings
from tests.support.waiting import eventually, eventually_async

WAITING = "SELECT 1 FROM pg_stat_activity WHERE datname = %s AND wait_event_type = 'Lock'"


def impatient(url, seconds):
    return store_for(url, replace(patient_timings(), store_call=seconds))


async def test_postgres_freezes_in_the_middle(postgres, database, make_proxy):
    proxy = make_proxy(postgres.address)
    url, name = proxy.reroute(database) + "?connect_timeout=60", database.rpartition("/")[2]

    async def opening_waits():
        return postgres.sql(WAITING, [name])

    with psycopg.connect(database) as other:
        other.execute("SELECT pg_advisory_xact_lock(495622645100)")
        opening = asyncio.create_task(impatient(url, 2).open())
        await eventually_async(opening_waits)
        proxy.stall()
        with pytest.raises(OutageError, match="no answer in"):
            await asyncio.wait_for(opening, 90)
        # Each attempt would otherwise leave a backend behind.
        eventually(lambda: not postgres.sql(WAITING, [name]))
    proxy.heal()
    store = store_for(url, patient_timings())
    assert (await store.open()).created
    await store.close()


async def test_another_program_keeps_sqlite_locked(tmp_path):
    store = impatient(f"sqlite:///{tmp_path}/semel.db", 0.2)
    with contextlib.closing(sqlite3.connect(tmp_path / "semel.db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(OutageError, match="locked"):
            await store.open()
    await store.open()
    await store.close()


async def test_a_store_that_refused_its_keys_can_be_tried_again(tmp_path):
    """A server that started during an outage goes on trying, and closes the store as it stops."""
    store = store_for(f"sqlite:///{tmp_path}/semel.db", patient_timings())
    await store.open()
    await store.put_note("sealed/0a0b0c0d", "in use", None)
    for _ in range(2):
        with pytest.raises(ConfigError, match="sealed with the key"):
            await sealed(store, Keyring([])).open()
    await store.close()
