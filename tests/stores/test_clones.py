"""A copy of a database has its original's identity, and must not replay its later results."""

from urllib.parse import urlsplit

from tests.service.core.harness import Key, SteeredServer
from tests.support.waiting import eventually


def test_a_clone_that_shares_a_redis_has_copies_of_its_own(postgres, database, make_redis, closing):
    redis = make_redis()
    with SteeredServer(database, redis.url):
        pass
    original = urlsplit(database).path[1:]
    postgres.sql(f"CREATE DATABASE {original}_clone TEMPLATE {original}")
    production = closing(SteeredServer(database, redis.url))
    staging = closing(SteeredServer(postgres.url(f"{original}_clone"), redis.url))
    assert staging.engine.link.identity == production.engine.link.identity

    key = Key(production.stub)
    key.finish(b"production")
    eventually(lambda: key.replay() and redis.client.dbsize())
    twin = key.via(staging.stub)
    twin.finish(b"staging")
    assert (key.replay(), twin.replay()) == (b"production", b"staging")
