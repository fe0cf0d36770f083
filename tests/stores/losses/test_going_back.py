"""A store that has lost acknowledged writes grants nothing until an operator has decided."""

import asyncio
import json
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import UTC, datetime

import psycopg
import pytest

from tests.service.core.harness import HOUR, Key, Operations, SteeredServer, begin
from tests.stores.losses.deployment import LOST, UNAVAILABLE, await_witness
from tests.support import losses
from tests.support.patient import patient_timings
from tests.support.pgbouncer import PgBouncer
from tests.support.programs import ROOT
from tests.support.waiting import eventually

KEYS = [f"lost {n}" for n in range(20)]
POOLED = pytest.param("pooled", marks=pytest.mark.extended)


@pytest.fixture
def fallible(request, postgres, make_redis, tmp_path, closing):
    return {
        "standby": lambda: losses.StaleStandby(closing(ExitStack())),
        "restored": lambda: losses.RestoredDump(postgres),
        "renamed": lambda: losses.RenamedDump(postgres),
        "redis": lambda: losses.RedisSnapshot(make_redis()),
        "sqlite": lambda: losses.SqliteBackup(tmp_path / "semel.db"),
    }[request.param]()


def now():
    return datetime.now(UTC).timestamp() * 1e6


@pytest.mark.parametrize(
    "fallible", ["standby", "restored", "renamed", "redis", "sqlite"], indirect=True
)
def test_a_survivor_stops_every_server_until_the_loss_is_accepted(fallible, deploy):
    deployment = deploy(fallible.url)
    survivor = deployment.serve()
    survivor.finish("kept")
    token = survivor.start("running", lease=HOUR)
    go_back = fallible.save()
    saved = now()
    for key in KEYS:
        survivor.finish(key)
    lost_token = survivor.start("lost grant")
    written = now()
    go_back()

    survivor.await_stop(*KEYS, "new")
    assert survivor.claim("kept") == b"done"
    survivor.complete("running", token)
    assert survivor.send(Operations(key="lost grant").complete(lost_token)).error.reason == LOST
    assert survivor.send(Operations(key=KEYS[0]).lookup()).error.reason == LOST
    assert survivor.gauge("semel_store_lost_writes") == 1
    assert survivor.process.get("/readyz") == (200, "ready\nstore main has lost writes\n")
    eventually(lambda: survivor.process.events("store_lost_writes"))

    survivor.process.kill()
    newcomer = deployment.serve()
    assert newcomer.claim(KEYS[0]) == LOST
    shown = deployment.semel("recover", "--json")
    finding = json.loads(shown.stdout)["main"]["finding"]
    assert (shown.returncode, finding["kind"]) == (1, "lost_writes")
    assert finding["lost_from"] < saved < written < finding["found_at"]

    deployment.decide("--accept-loss")
    newcomer.finish(KEYS[0], b"again")
    assert newcomer.claim("running") == b"done"
    shown = deployment.semel("recover")
    assert shown.returncode == 0
    assert "--accept-loss by ops: checked by hand" in shown.stdout


def test_without_the_check_a_lost_key_is_granted_again(postgres, deploy):
    mutant = (
        "from tests.support.losses import no_check_for_lost_writes; no_check_for_lost_writes();"
        "from semel_server.__main__ import main; main()"
    )
    store = losses.RestoredDump(postgres)
    server = deploy(store.url).serve(
        launcher=["env", f"PYTHONPATH={ROOT}", sys.executable, "-c", mutant]
    )
    go_back = store.save()
    server.finish("lost")
    go_back()
    eventually(lambda: server.claim("lost") == "ACQUIRED")


def test_the_write_itself_notices_with_no_heartbeat_and_no_other_sign(postgres, database, deploy):
    server = deploy(database).serve(heartbeat=3600)
    server.finish("kept")
    postgres.sql("CREATE TABLE saved AS TABLE semel_marks", url=database)
    server.finish("lost")
    postgres.sql(
        "DELETE FROM semel_records; DELETE FROM semel_marks; INSERT INTO semel_marks TABLE saved",
        url=database,
    )
    assert server.claim("lost") == LOST


@pytest.mark.parametrize(
    "renewal", ["TRUNCATE {0}", "DROP TABLE {0}; CREATE TABLE {0} (LIKE old_{0} INCLUDING ALL)"]
)
def test_a_read_that_waits_for_a_restore_does_not_find_its_key_absent(
    postgres, database, deploy, renewal
):
    """Tables that were loaded after a statement began look empty to it."""
    server = deploy(database).serve(heartbeat=3600)
    server.finish("kept")
    waiting = "SELECT pid FROM pg_locks WHERE NOT granted AND relation = %s"
    [(records,)] = postgres.sql("SELECT 'semel_records'::regclass::oid", url=database)
    with ThreadPoolExecutor(1) as pool, psycopg.connect(database) as restore:
        for table in ("semel_records", "semel_marks"):
            restore.execute(f"CREATE TABLE old_{table} (LIKE {table} INCLUDING ALL)")
            restore.execute(f"INSERT INTO old_{table} TABLE {table}")
            restore.execute(f"{renewal.format(table)}; INSERT INTO {table} TABLE old_{table}")
        lookup = pool.submit(server.send, Operations(key="kept").lookup())
        eventually(lambda: lookup.done() or postgres.sql(waiting, [records], url=database))
    reply = lookup.result()
    assert reply.lookup.result.body == b"done" or reply.error.reason == UNAVAILABLE


def test_no_other_group_grants_while_a_loss_is_being_looked_into(tmp_path):
    timings = replace(patient_timings(), heartbeat=3600)
    with SteeredServer(f"sqlite:///{tmp_path}/semel.db", timings=timings) as server:
        lost = [Key(server.stub), Key(server.stub)]
        for key in lost:
            key.finish()
        looking, go_on = asyncio.Event(), asyncio.Event()

        async def latest_marks(*_):
            looking.set()
            await go_on.wait()
            return []

        server.store.latest_marks = latest_marks
        with closing(sqlite3.connect(tmp_path / "semel.db")) as db:
            db.executescript("DELETE FROM semel_records; DELETE FROM semel_marks")
        first = begin(server.stub, lost[0].op.claim())
        eventually(looking.is_set)
        second = begin(server.stub, lost[1].op.claim())
        eventually(lambda: server.store.writes.count([lost[1].id]) == 3)
        server.run(go_on.set)
        assert first.details().startswith(LOST)
        assert second.details().startswith(LOST)


def test_a_server_whose_writes_survived_waits_for_the_others(postgres, deploy):
    store = losses.RenamedDump(postgres)
    deployment = deploy(store.url)
    busy = deployment.serve()
    idle = deployment.serve(heartbeat=3600, settling=3600)
    idle.finish("kept")
    busy.finish("also kept")
    go_back = store.save()
    busy.finish("lost")
    busy.process.freeze()
    go_back()

    eventually(lambda: idle.claim("kept") == b"done")
    assert idle.claim("lost") == UNAVAILABLE
    assert idle.process.get("/readyz") == (200, "ready\nstore main is being checked\n")
    busy.process.thaw()
    idle.await_stop("lost")


def test_an_idle_survivor_notices_the_loss_of_a_dead_servers_writes(postgres, deploy):
    store = losses.RestoredDump(postgres)
    deployment = deploy(store.url)
    idle, busy = deployment.serve(), deployment.serve()
    go_back = store.save()
    busy.finish("lost")
    busy.process.kill()
    looks = 'semel_store_call_duration_seconds_count{call="notes"'
    before = idle.gauge(looks)
    eventually(lambda: idle.gauge(looks) > before + 2)
    go_back()
    idle.await_stop("lost")


@pytest.mark.parametrize("fallible", ["restored", "sqlite"], indirect=True)
def test_redis_tells_a_server_that_starts_after_a_restore(fallible, make_redis, deploy):
    redis = make_redis()
    deployment = deploy(fallible.url, redis.url)
    server = deployment.serve()
    go_back = fallible.save()
    server.finish("lost")
    server.start("lost grant")
    server.process.stop()
    go_back()

    doctor = deployment.semel("doctor").stdout
    assert "FAILURE  store main, lost writes" in doctor
    server = deployment.serve()
    assert server.claim("lost") == server.claim("lost grant") == LOST
    assert "--as-new-store" in deployment.semel("recover").stdout
    deployment.decide("--accept-loss")
    server.finish("new")
    server.process.stop()
    deployment.serve().finish("after a restart")


def test_copies_go_on_replaying_but_never_a_voided_one(postgres, make_redis, deploy):
    store, redis = losses.RestoredDump(postgres), make_redis()
    deployment = deploy(store.url, redis.url)
    config = "[namespaces.private]"
    survivor = deployment.serve(config)
    go_back = store.save()
    survivor.finish("lost")
    survivor.finish("erased", b"secret", "private")
    eventually(lambda: len(redis.copy_names()) == 2)
    copies = {key: redis.client.get(key) for key in redis.copy_names()}
    erase = ["erased", "--namespace", "private", "--reason", "asked"]
    assert deployment.semel("redact", *erase, "--address", survivor.process.address).returncode == 0
    await_witness(redis)
    redis.client.mset(copies)
    go_back()

    survivor.await_stop("new")
    survivor.process.kill()
    newcomer = deployment.serve(config)
    assert (newcomer.claim("lost"), newcomer.claim("erased", "private")) == (b"done", LOST)


@pytest.mark.parametrize("route", ["direct", POOLED])
def test_an_empty_database_is_renamed_into_place(postgres, database, deploy, closing, route):
    other = postgres.create_database()
    assert deploy(other).semel("migrate").returncode == 0
    url = closing(PgBouncer(postgres)).reroute(database) if route == "pooled" else database
    deployment = deploy(url)
    survivor = deployment.serve(heartbeat=3600)
    for key in KEYS:
        survivor.finish(key)
    postgres.rename_into_place(other, database)
    survivor.await_stop(*KEYS)
    newcomer = deployment.serve()
    assert newcomer.claim(KEYS[0]) == LOST

    deployment.decide("--accept-loss")
    survivor.finish("new")
    assert newcomer.claim("new") == b"done"


@pytest.mark.parametrize("first_call", ["lookup", "complete"])
def test_a_read_that_comes_first_does_not_take_a_lost_key_for_absent(postgres, deploy, first_call):
    store = losses.RestoredDump(postgres)
    deployment = deploy(store.url)
    granter, reader = deployment.serve(), deployment.serve(heartbeat=3600, settling=3600)
    go_back = store.save()
    token = granter.start("lost")
    granter.process.kill()
    go_back()
    key = Operations(key="lost")
    reply = reader.send(key.lookup() if first_call == "lookup" else key.complete(token))
    assert reply.error.reason in (UNAVAILABLE, LOST)


def test_redis_knows_which_store_was_at_a_url(postgres, database, make_redis, deploy):
    redis = make_redis()
    deployment = deploy(database, redis.url)
    server = deployment.serve()
    server.finish("lost")
    eventually(redis.copy_names)
    await_witness(redis)
    server.process.kill()
    postgres.rename_into_place(postgres.create_database(), database)
    server = deployment.serve()
    assert server.claim("lost") == LOST
    deployment.decide("--accept-loss")
    server.finish("new")
    redis.flush()
    assert server.claim("lost") == b"done"


def test_a_deleted_sqlite_file(tmp_path, deploy):
    deployment = deploy(f"sqlite:///{tmp_path}/semel.db")
    first = deployment.serve()
    first.finish("lost")
    for file in tmp_path.glob("semel.db*"):
        file.unlink()
    first.await_stop("lost")
    assert list(tmp_path.iterdir()) == []
    assert deployment.serve(settling=60, settling_when_new=60).claim("lost") == LOST

    deployment.decide("--accept-loss")
    first.finish("lost", b"again")
    with closing(sqlite3.connect(tmp_path / "semel.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_server_resumes_by_itself_when_its_store_is_put_back(tmp_path, deploy):
    path = tmp_path / "semel.db"
    server = deploy(f"sqlite:///{path}").serve()
    server.finish("kept")
    path.rename(tmp_path / "elsewhere")
    server.await_stop("kept")
    (tmp_path / "elsewhere").rename(path)
    server.finish("new")
    assert server.claim("kept") == b"done"


@pytest.mark.parametrize("fault", ["snapshot", "flush"])
def test_a_deployment_that_prefers_availability_alerts_and_goes_on(make_redis, deploy, fault):
    redis = make_redis()
    deployment = deploy(redis.url)
    server = deployment.serve('on_store_loss = "continue"')
    go_back = losses.RedisSnapshot(redis).save() if fault == "snapshot" else redis.flush
    server.finish("lost")
    go_back()
    server.finish("lost", b"again")
    assert server.gauge("semel_store_lost_writes") == 1
    deployment.decide("--accept-loss")
    eventually(lambda: server.gauge("semel_store_lost_writes") == 0)
    assert server.claim("lost") == b"again"


def test_recover_refuses_what_makes_no_sense(tmp_path, deploy):
    deployment = deploy(f"sqlite:///{tmp_path}/semel.db")
    accept = ["recover", "--accept-loss", "--reason", "why"]
    assert "no store at" in deployment.semel(*accept).stderr
    assert list(tmp_path.iterdir()) == []
    deployment.semel("migrate")
    assert "nothing for --accept-loss" in deployment.semel(*accept).stderr
    assert "needs --reason" in deployment.semel(*accept[:3], " ").stderr
    assert "exclude each other" in deployment.semel(*accept, "--as-new-store").stderr
