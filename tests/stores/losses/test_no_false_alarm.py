"""Nothing that keeps every acknowledged write is taken for a loss."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
from msgspec import structs

from tests.service.core.harness import HOUR, Operations, SteeredServer, batch
from tests.stores.losses.deployment import await_witness
from tests.support import release
from tests.support.daemon import run
from tests.support.losses import RenamedDump, StaleStandby
from tests.support.patient import patient_timings
from tests.support.postgres import Postgres
from tests.support.waiting import eventually


@contextmanager
def under_load(*servers):
    """Keeps several groups in flight on each server."""
    done = threading.Event()

    def load(server):
        while not done.is_set():
            replies = batch(server.stub, *[Operations().claim() for _ in range(20)])
            done.wait(0.05 if replies[0].HasField("error") else 0.005)

    with ThreadPoolExecutor(8) as pool:
        loads = [pool.submit(load, server) for server in servers * 3]
        try:
            yield
        finally:
            done.set()
    for ended in loads:
        ended.result()


def test_crashes_and_a_synchronous_failover(make_postgres, make_redis, closing, deploy):
    primary = make_postgres()
    standby = closing(primary.standby())
    url = f"postgresql://postgres@{primary.address},{standby.address}/postgres"
    deployment = deploy(url, make_redis().url)
    servers = deployment.serve(), deployment.serve()
    names = map(str, itertools.count())

    def each_grants():
        for server in servers:
            server.finish(next(names))

    with under_load(*servers):
        each_grants()
        primary.crash()
        primary.start()
        each_grants()
        primary.crash()
        standby.promote()
        each_grants()
    for server in servers:
        server.assert_no_alarm()


def test_a_crash_of_a_redis_store_that_keeps_everything(make_redis, deploy):
    redis = make_redis({"appendonly": "yes", "appendfsync": "no"})
    server = deploy(redis.url).serve()
    with under_load(server):
        server.finish("before")
        redis.kill()
        redis.start()
        server.finish("after")
    server.assert_no_alarm()


def test_a_dump_into_another_cluster_and_a_stale_redis(
    postgres, make_redis, make_proxy, closing, deploy
):
    """As in an upgrade of Postgres, nothing stays but the rows: no id, log position or timeline."""
    redis, proxy = make_redis(), make_proxy(postgres.address)
    url = postgres.create_database()
    deployment = deploy(url.replace(postgres.address, proxy.address), redis.url)
    server = deployment.serve()
    server.finish("first")
    await_witness(redis)
    redis.client.save()
    server.finish("second")
    server.process.stop()

    upgraded = closing(Postgres({"fsync": "off"}))
    upgraded.sql(f"CREATE DATABASE {url.rpartition('/')[2]}")
    upgraded.restore(postgres.dump(url), url)
    proxy.target = upgraded.address
    moved = deployment.serve()
    moved.finish("third")
    await_witness(redis)
    redis.kill()
    redis.start()
    later = deployment.serve()
    later.finish("fourth")
    assert later.claim("second") == b"done"
    for server in (moved, later):
        server.assert_no_alarm()


@pytest.mark.parametrize("how", [StaleStandby, RenamedDump])
def test_an_idle_store_is_taken_over_by_a_copy_that_is_seconds_old(
    how, postgres, make_redis, closing, deploy
):
    store, redis = how(closing(ExitStack()) if how is StaleStandby else postgres), make_redis()
    deployment = deploy(store.url, redis.url)
    servers = deployment.serve(), deployment.serve()
    servers[0].finish("before")
    go_back = store.save()
    for _ in range(3):
        await_witness(redis)
    go_back()
    for number, server in enumerate(servers):
        server.finish(f"after {number}")
        server.assert_no_alarm()


def test_a_lone_server_does_not_wait_for_others(make_postgres, deploy):
    postgres = make_postgres()
    with SteeredServer(postgres.url(), timings=replace(patient_timings(), heartbeat=0.1)) as server:
        # It has been alone for longer than it would now have to wait.
        server.timings.settling, link = 3600, server.engine.link
        eventually(lambda: link.trust.alone_for)
        server.run(lambda: setattr(link, "trust", structs.replace(link.trust, alone_for=3600)))
        for _ in range(2):
            postgres.crash()
            postgres.start()
            eventually(lambda: batch(server.stub, Operations().claim())[0].claim.token)


def new_store(kind, postgres, make_redis, tmp_path):
    if kind == "sqlite":
        return f"sqlite:///{tmp_path}/semel.db"
    return postgres.create_database() if kind == "postgres" else make_redis().url


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["postgres", "sqlite", "redis"])
def test_the_release_shares_a_store_through_a_rollout(kind, postgres, make_redis, tmp_path, deploy):
    deployment = deploy(new_store(kind, postgres, make_redis, tmp_path), make_redis().url)
    old = deployment.serve(launcher=release.SECOND.launcher())
    old.finish("by the release", b"old")
    token = old.start("across")

    with under_load(old):
        new = deployment.serve()
        new.finish("by this version", b"new")
        new.complete("across", token)
    old.process.stop()
    restarted = deployment.serve(launcher=release.SECOND.launcher())
    restarted.finish("after a restart")
    for server in (restarted, new):
        for key, body in {"by the release": b"old", "by this version": b"new"}.items():
            eventually(lambda s=server, k=key, b=body: s.claim(k) == b)
        assert server.claim("across") == b"done"
    for server in (old, restarted, new):
        server.assert_no_alarm()


@pytest.mark.extended
@pytest.mark.parametrize("earlier", [release.FIRST, release.SECOND], ids=lambda it: it.version)
@pytest.mark.parametrize("kind", ["postgres", "sqlite", "redis"])
def test_what_a_release_stored_or_exported_opens_whole(
    kind, earlier, postgres, make_redis, tmp_path, deploy
):
    deployment = deploy(new_store(kind, postgres, make_redis, tmp_path), make_redis().url)
    old = deployment.serve(launcher=earlier.launcher())
    old.finish("finished", b"old")
    token = old.start("running", lease=HOUR)
    old.process.stop()
    deployments = [deployment]
    if earlier is release.SECOND:  # the first to export
        export = run(*earlier.launcher(), "export", "--store", deployment.store)
        (tmp_path / "export").write_text(export)
        deployments.append(deploy(f"sqlite:///{tmp_path}/imported.db"))
        assert deployments[1].semel("import", tmp_path / "export").returncode == 0
    for each in deployments:
        server = each.serve()
        server.finish("new")
        server.complete("running", token)
        assert server.claim("finished") == b"old"
        server.assert_no_alarm()


@pytest.mark.extended
def test_a_role_with_the_rights_that_the_release_needed_still_serves(postgres, database, deploy):
    deploy(database).serve(launcher=release.FIRST.launcher()).process.stop()
    role = database.rpartition("/")[2]
    postgres.sql(
        f"CREATE ROLE {role} LOGIN; GRANT SELECT ON semel_migrations TO {role};"
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON semel_records, semel_notes TO {role}",
        url=database,
    )
    assert deploy(database).semel("migrate").returncode == 0
    deploy(database.replace("postgres@", f"{role}@")).serve().finish("new")
