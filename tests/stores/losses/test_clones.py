"""A copy of a store has its original's identity, and must never share its results."""

import pytest

from tests.stores.losses.deployment import LOST, TIMINGS, UNAVAILABLE, await_witness
from tests.support import patient
from tests.support.waiting import eventually

NOBODY = b'{"identity":"","copies":""}'
OTHER = b'{"identity":"the other deployment","copies":"its copies"}'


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

    # Production has no callers meanwhile, so the clone lacks none of its records.
    clone = deploy(url, redis.url)
    staging = clone.serve(settling=60)
    assert staging.claim("order") == LOST
    production.finish("order", b"production")
    eventually(lambda: len(copies_in(redis)) == 2)
    before = copies_in(redis)
    assert (staging.claim("order"), staging.claim("old")) == (LOST, b"done")
    assert copies_in(redis) == before

    # The wrong answer changes nothing while the original lives.
    clone.decide("--accept-loss")
    eventually(lambda: clone.semel("recover").returncode == 1)
    assert staging.claim("order") in (LOST, UNAVAILABLE)
    clone.decide("--as-new-store")
    clone.serve().finish("first")
    staging.finish("order", b"staging")
    staging.finish("twin", b"staging")
    production.finish("twin", b"production")
    for key in ("order", "twin"):
        assert (production.claim(key), staging.claim(key)) == (b"production", b"staging")
    production.assert_no_alarm()


def test_two_deployments_with_one_url_and_one_redis_are_told_apart(
    postgres, make_redis, make_proxy, deploy
):
    """As when each reaches its own database through a pooler on localhost."""
    redis, proxy = make_redis(), make_proxy(postgres.address)
    url = postgres.create_database()
    deployment = deploy(url.replace(postgres.address, proxy.address), redis.url)
    first = deployment.serve()
    first.finish("order", b"first")
    (name,) = eventually(lambda: redis.client.keys("semel:witness:at:*"))

    def the_other_deployment_gives_up_the_url():
        resident = redis.client.get(name)
        if resident not in (NOBODY, OTHER):
            redis.client.set(name, OTHER)
        return resident == NOBODY

    eventually(the_other_deployment_gives_up_the_url)

    second = deployment.serve()
    second.finish("new")
    second.assert_no_alarm()
    proxy.close()
    assert deployment.serve().claim("order") == UNAVAILABLE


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
