"""Postgres as it is met in production: behind poolers, warning, and set up through variables."""

import asyncio
from pathlib import Path

import pytest

from semel_server.app.doctor import examine
from semel_server.config import Config
from semel_server.core.errors import StoreError
from semel_server.stores.postgres.connect import Hosts
from semel_server.stores.postgres.pool import Pool
from tests.stores.rows import insert, read, rid, write
from tests.support.daemon import run
from tests.support.pgbouncer import PgBouncer
from tests.support.programs import program
from tests.support.waiting import eventually_async

WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
PREPARED = b"SELECT count(*) FROM pg_prepared_statements WHERE name <> $1"


@pytest.mark.extended
async def test_a_pooler_for_each_node_follows_a_switchover(make_postgres, closing, open_store):
    primary = make_postgres()
    standby = closing(primary.standby())
    poolers = [closing(PgBouncer(node)) for node in (standby, primary)]
    # The standby's pooler now remembers, for every later login, that its node is a standby.
    store = await open_store(
        f"postgresql://postgres@{','.join(p.address for p in poolers)}/postgres"
    )
    assert await write(store, insert(1)) == set()

    primary.stop()
    poolers[1].stop()
    standby.promote()

    async def written():
        return await write(store, insert(2)) == set()

    await eventually_async(written, 60, ignoring=StoreError)
    assert standby.sql("SELECT count(*) FROM semel_records WHERE id = %s", [rid(2)]) == [(1,)]


@pytest.mark.extended
async def test_a_pooler_whose_node_is_silent_is_passed_over(
    postgres, make_postgres, closing, timings
):
    frozen = make_postgres()
    pooler = closing(PgBouncer(frozen))
    frozen.freeze()
    timings.store_call = 2
    hosts = Hosts(f"postgresql://postgres@{pooler.address},{postgres.address}/postgres", timings)
    connection = await eventually_async(hosts.connect, ignoring=StoreError)
    await connection.close()
    assert hosts.current == 1


@pytest.mark.parametrize(
    ("route", "prepared"), [("direct", 1), pytest.param("pooled", 0, marks=pytest.mark.extended)]
)
async def test_statements_are_prepared_only_without_a_pooler(
    request, database, timings, route, prepared
):
    url = request.getfixturevalue("pgbouncer").reroute(database) if route == "pooled" else database
    pool = Pool(Hosts(url, timings))
    counts = [int.from_bytes((await pool.run(PREPARED, b"")).get_value(0, 0)) for _ in range(3)]
    pool.close()
    assert counts == [prepared] * 3


def come_near_wraparound(server):
    """Moves the next transaction id on. The slot keeps autovacuum from putting that right."""
    server.sql("SELECT pg_create_logical_replication_slot('forgotten', 'pgoutput')")
    server.stop()
    ids_per_segment = 2**20
    segment = (2**31 - 20_000_000) // ids_per_segment
    reset = Path(program("postgres")).resolve().with_name("pg_resetwal")
    run(*server.as_user, reset, "-x", str(segment * ids_per_segment), server.data, cwd="/")
    zeros = server.data / "pg_xact" / f"{segment:04X}"
    run(*server.as_user, "dd", "if=/dev/zero", f"of={zeros}", "bs=8192", "count=32", cwd="/")
    server.start()


async def test_a_warning_of_wraparound_fails_no_write_and_doctor_reports_it(
    make_postgres, open_store, timings
):
    server = make_postgres({"wal_level": "logical"})
    come_near_wraparound(server)
    store = await open_store(server.url())
    warned = server.log().count("must be vacuumed within")
    assert await write(store, insert(1)) == set()
    assert server.log().count("must be vacuumed within") > warned
    assert list(await read(store, 1)) == [1]

    report = await examine(Config(store=server.url()), timings)
    [finding] = [it for it in report["store main"] if it.check == "wraparound"]
    assert finding.status == "failure"
    assert "VACUUM" in finding.advice


async def test_a_cancelled_wait_for_the_standby_is_seen_when_warnings_are_hidden(
    make_postgres, closing, open_store
):
    primary = make_postgres({"client_min_messages": "error"})
    standby = closing(primary.standby())
    store = await open_store(primary.url())
    standby.stop()
    writing = asyncio.create_task(write(store, insert(1)))
    [(backend,)] = await eventually_async(lambda: primary.sql(WAITING))
    primary.sql("SELECT pg_cancel_backend(%s)", [backend])
    with pytest.raises(StoreError, match="synchronous replication"):
        await writing


@pytest.mark.parametrize(
    ("variables", "query", "name", "timeout"),
    [
        ({}, "", "semel", "30"),
        ({"PGAPPNAME": "till", "PGCONNECT_TIMEOUT": "45"}, "", "till", "45"),
        (
            {"PGAPPNAME": "till", "PGCONNECT_TIMEOUT": "45"},
            "?application_name=u&connect_timeout=50",
            "u",
            "50",
        ),
    ],
)
async def test_the_url_outranks_libpqs_variables_and_they_outrank_the_defaults(
    database, monkeypatch, timings, variables, query, name, timeout
):
    for variable in ("PGAPPNAME", "PGCONNECT_TIMEOUT"):
        monkeypatch.delenv(variable, raising=False)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    async with await Hosts(database + query, timings).connect() as connection:
        assert connection.info.parameter_status("application_name") == name
        assert connection.info.get_parameters()["connect_timeout"] == timeout
