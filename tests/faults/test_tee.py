"""A fault that silently did nothing would make the harness prove nothing."""

import psycopg
from redis import Redis

from tests.faults.tee import tee
from tests.support.waiting import eventually


def test_postgres_runs_a_statement_twice(postgres, database):
    postgres.sql("CREATE TABLE seen (n int)", url=database)
    with tee(postgres.address, lag=0.05) as address:
        url = database.replace(postgres.address, address) + "?sslmode=disable"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("INSERT INTO seen VALUES (1)")
            eventually(lambda: postgres.sql("SELECT n FROM seen", url=database) == [(1,), (1,)])


def test_redis_runs_a_command_twice(redis):
    with tee(redis.address, lag=0.05) as address, Redis.from_url(f"redis://{address}") as client:
        client.incr("doubled")
        eventually(lambda: redis.client.get("doubled") == b"2")
