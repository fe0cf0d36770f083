"""A copy of a store has its original's identity, and must never share its results."""

import pytest

from tests.stores.losses.deployment import LOST, TIMINGS, UNAVAILABLE, await_witness
from tests.support import patient
from tests.support.postgres import Postgres
from tests.support.waiting import eventually


def copies_in(redis):
    return {key: redis.client.get(key) for key in redis.copy_names()}


@pytest.mark.parametrize("how", ["snapshot", "dump"])
def test_a_clone_that_shares_a_redis_stops_until_it_has_an_identity(
    how, make_postgres, make_redis, closing, deploy
):
    postgres, redis = make_postgres(), make_redis()
    production = deploy(postgres.url(), redis.url).serve()
    production.finish("old")
    if how == "snapshot":
        snapshot = closing(postgres.standby(synchronous=False))
        snapshot.promote()
        url = snapshot.url()
    else:
        url = postgres.create_database()
        postgres.restore(postgres.dump(postgres.url()), url)

    production.finish("later")
    await_witness(redis)
    clone = deploy(url, redis.url)
    staging = clone.serve(settling=60)
    assert staging.claim("order") == LOST
    production.finish("order", b"production")
    eventually(lambda: len(copies_in(redis)) == 3)
    before = copies_in(redis)
    assert (staging.claim("order"), staging.claim("old")) == (LOST, b"done")
    assert copies_in(redis) == before

    # The wrong answer changes nothing while the original lives.
    refused = clone.semel("recover", "--accept-loss", "--reason", "a mistake")
    assert (refused.returncode, "use --as-new-store" in refused.stderr) == (1, True)
    assert staging.claim("order") in (LOST, UNAVAILABLE)
    clone.decide("--as-new-store")
    clone.serve().finish("first")
    staging.finish("order", b"staging")
    staging.finish("twin", b"staging")
    production.finish("twin", b"production")
    for key in ("order", "twin"):
        assert (production.claim(key), staging.claim(key)) == (b"production", b"staging")
    production.assert_no_alarm()


def test_a_clone_that_starts_while_redis_is_away_neither_stops_production_nor_replays_to_it(
    make_postgres, make_redis, closing, deploy
):
    postgres, redis = make_postgres(), make_redis()
    deployment = deploy(postgres.url(), redis.url)
    production = deployment.serve()
    production.finish("old")
    snapshot = closing(postgres.standby(synchronous=False))
    snapshot.promote()
    redis.kill()
    staging = deploy(snapshot.url(), redis.url).serve()
    staging.finish("order", b"staging")
    production.process.kill()
    redis.start()
    eventually(lambda: staging.claim("order") and copies_in(redis))
    await_witness(redis)

    postgres.crash()
    postgres.start()
    production = deployment.serve()
    production.finish("order", b"production")
    assert production.claim("order") == b"production"
    production.assert_no_alarm()


@pytest.mark.parametrize("differ_by", ["PGDATABASE", "a pooler"])
def test_two_deployments_with_one_url_share_a_redis(
    differ_by, postgres, make_redis, make_proxy, closing, deploy
):
    redis, proxy = make_redis(), make_proxy(postgres.address)
    if differ_by == "PGDATABASE":
        url = f"postgresql://postgres@{proxy.address}"
        first, second = (
            ("env", f"PGDATABASE={name.rpartition('/')[2]}", *patient.launcher(**TIMINGS))
            for name in (postgres.create_database(), postgres.create_database())
        )
    else:
        url, first, second = postgres.create_database(), None, None
        other = closing(Postgres({"fsync": "off"}))
        other.sql(f"CREATE DATABASE {url.rpartition('/')[2]}")
        url = proxy.reroute(url)
    resident = deploy(url, redis.url).serve(launcher=first)
    resident.finish("order", b"first")
    await_witness(redis)
    if differ_by == "a pooler":
        resident.process.stop()  # or the one proxy would lead it to the other store too
        proxy.target = other.address
    apart = deploy(url).serve(launcher=second)
    apart.finish("order", b"second")
    apart.process.stop()

    joined = deploy(url, redis.url).serve(launcher=second)
    joined.finish("new")
    assert joined.claim("order") == b"second"
    if differ_by == "PGDATABASE":
        assert resident.claim("order") == b"first"
    joined.assert_no_alarm()


def test_a_server_that_has_not_reached_its_store_replays_only_where_another_has(
    postgres, make_redis, make_proxy, deploy
):
    """One URL leads to two databases here, since it leaves their names to PGDATABASE."""
    redis, proxy = make_redis(), make_proxy(postgres.address)
    deployment = deploy(f"postgresql://postgres@{proxy.address}", redis.url)
    first, second = (
        ("env", f"PGDATABASE={name.rpartition('/')[2]}", *patient.launcher(**TIMINGS))
        for name in (postgres.create_database(), postgres.create_database())
    )
    deployment.serve(launcher=first).finish("order", b"first")
    eventually(lambda: copies_in(redis))
    await_witness(redis)
    proxy.cut()
    assert deployment.serve(launcher=first).claim("order") == b"first"
    assert deployment.serve(launcher=second).claim("order") == UNAVAILABLE
