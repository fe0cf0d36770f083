"""The marks of writers that are long gone are deleted, and nobody takes that for a loss."""

import itertools

import pytest

from semel_server.stores import store_for
from tests.stores.losses.deployment import await_witness
from tests.support.patient import patient_timings
from tests.support.waiting import eventually, eventually_async


@pytest.fixture(params=["postgres", "sqlite", "redis"])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/semel.db"
    if request.param == "redis":
        return request.getfixturevalue("make_redis")().url
    return request.getfixturevalue("database")


async def test_old_marks_go_with_no_alarm(store_url, make_redis, deploy):
    redis = make_redis()
    deployment = deploy(store_url, redis.url)
    frozen = deployment.serve()
    frozen.finish("old")
    await_witness(redis)
    store = store_for(store_url, patient_timings())
    frozen.process.stop() if store_url.startswith("sqlite") else frozen.process.freeze()
    then, _ = await store.notes()
    assert await store.latest_marks(then, 1)

    server = deployment.serve(generation=0.5)

    names = map(str, itertools.count())

    async def forgotten():
        server.finish(next(names))
        return not await store.latest_marks(then, 1)

    await eventually_async(forgotten)
    await store.close()
    servers = [server, deployment.serve()]
    # A process that is frozen may hold SQLite's lock, so there only the witness remembers.
    if not store_url.startswith("sqlite"):
        frozen.process.thaw()
        servers.append(frozen)
    for number, each in enumerate(servers):
        each.finish(f"new {number}")
        each.assert_no_alarm()


def test_a_loss_is_noticed_after_generations_have_passed(postgres, database, deploy):
    server = deploy(database).serve(generation=0.5)
    generation = "SELECT value::json->>'generation' FROM semel_notes WHERE name = 'standing'"

    def passed():
        return int(postgres.sql(generation, url=database)[0][0] or 0)

    for number in range(3):
        server.finish(str(number))
        eventually(lambda number=number: passed() > number)
    # However long the store stays idle, the generation of its last mark is kept.
    began = generation.replace("'generation'", "'generation_began'")
    seen = set()
    eventually(lambda: seen.add(postgres.sql(began, url=database)[0]) or len(seen) > 3)
    postgres.sql("DELETE FROM semel_records; DELETE FROM semel_marks", url=database)
    server.await_stop("2")
