"""Nothing that keeps every acknowledged write is taken for a loss."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.service.core.harness import Operations, batch
from tests.stores.losses.deployment import await_witness
from tests.support import release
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


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["postgres", "sqlite", "redis"])
def test_the_release_shares_a_store_through_a_rollout(kind, postgres, make_redis, tmp_path, deploy):
    url = {
        "postgres": postgres.create_database,
        "sqlite": lambda: f"sqlite:///{tmp_path}/semel.db",
        "redis": lambda: make_redis().url,
    }[kind]()
    deployment = deploy(url, make_redis().url)
    old = deployment.serve(launcher=release.FIRST.launcher())
    old.finish("by the release", b"old")
    token = old.start("across")

    with under_load(old):
        new = deployment.serve()
        new.finish("by this version", b"new")
        new.complete("across", token)
    old.process.stop()
    restarted = deployment.serve(launcher=release.FIRST.launcher())
    restarted.finish("after a restart")
    for server in (restarted, new):
        for key, body in {"by the release": b"old", "by this version": b"new"}.items():
            eventually(lambda s=server, k=key, b=body: s.claim(k) == b)
        assert server.claim("across") == b"done"
    new.assert_no_alarm()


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
