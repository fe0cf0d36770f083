"""A namespace in shards, as callers and operators meet it."""

import json
import uuid
from collections import Counter

import pytest
from grpc import RpcError

from semel.v1 import idempotency_pb2 as pb
from semel_server.config import load
from semel_server.core.errors import ConfigError
from semel_server.core.record import record_id
from semel_server.stores.postgres.shard_pool import CONNECTIONS
from semel_server.stores.shards import digests_of, shard_of, shard_urls
from tests.ops.helpers import metric, refusal, serve
from tests.support.citus import Citus
from tests.support.server import http_get
from tests.support.waiting import eventually

KEYS = [f"key {number}" for number in range(60)]
NEW_KEY = "c2hhcmRzIGFyZSBzZWFsZWQgd2l0aCB0aGlzIGtleS4="


def shard(key, count):
    return shard_of(record_id("events", "", key), count)


def replays(api, keys):
    claims = [{"claim": {"namespace": "events", "key": key, "fingerprint": "f"}} for key in keys]
    replies = api.batch(operations=claims).replies
    return all(reply.claim.outcome == pb.OUTCOME_REPLAY for reply in replies)


@pytest.fixture
def settings(tmp_path, database):
    """Writes a settings file that gives `events` this many shards."""

    def write(shards, store=database, more=""):
        path = tmp_path / f"{uuid.uuid4().hex}.toml"
        path.write_text(f'store = "{store}"\n{more}\n[namespaces.events]\nshards = {shards}\n')
        return path

    return write


def serving(path):
    config = load({"config": path}, {})
    given = {name: getattr(config, name) for name in config.model_fields_set}
    return serve(**given)


@pytest.mark.fast
def test_the_mapping_and_the_names_are_a_stored_format():
    assert [shard(key, 16) for key in ("order-42", "a", "é", "key 1")] == [3, 12, 4, 2]
    assert [shard(key, 3) for key in ("order-42", "a", "é", "key 1")] == [0, 2, 0, 0]
    assert shard_urls("postgresql://db/semel", "events", 1) == ["postgresql://db/semel"]
    assert shard_urls("postgresql://db/semel?port=1", "EU.pay-outs", 2) == [
        f"postgresql://db/semel?port=1&semel_schema=semel_eu_pay_outs_{n}_of_2" for n in (0, 1)
    ]
    assert len({shard_of(record_id("events", scope, "key"), 256) for scope in "abcdef"}) == 1


@pytest.mark.fast
@pytest.mark.parametrize("count", [2, 3, 7, 16, 255, 256])
def test_each_shard_is_one_range_of_ids(count):
    ranges = [digests_of(number, count) for number in range(count)]
    assert [it.start for it in ranges] == [0, *[it.stop for it in ranges[:-1]]]
    assert ranges[-1].stop == 2**32
    for number, digests in enumerate(ranges):
        ends = [bytes(4) + digests[end].to_bytes(4) for end in (0, -1)]
        assert [shard_of(it, count) for it in ends] == [number, number]


@pytest.mark.fast
def test_keys_that_count_up_spread_within_five_percent():
    counts = Counter(shard(f"order-{number}", 16) for number in range(160_000))
    assert len(counts) == 16
    assert all(9500 < count < 10_500 for count in counts.values())


@pytest.mark.fast
def test_only_postgres_has_shards(tmp_path):
    store, namespaces = f"sqlite:///{tmp_path}/semel.db", {"events": {"shards": 2}}
    with (
        pytest.raises(ConfigError, match=r"namespaces\.events\.shards: only .* Postgres"),
        serve(store=store, namespaces=namespaces),
    ):
        pass


def test_a_namespace_moves_into_shards_and_to_another_count(
    postgres, database, settings, connect, semel, tmp_path
):
    def move(old, new):
        with (
            pytest.raises(ConfigError, match="To change the count, run `semel retire"),
            serving(new),
        ):
            pass
        file, export = (
            tmp_path / "events.jsonl",
            ("export", "--namespace", "events", "--config", old),
        )
        file.write_text(semel(*export).out)
        early = semel("import", file, "--config", new)
        assert (early.status, "may have used keys that this export lacks" in early.err) == (1, True)
        assert semel("retire", "--namespace", "events", "--config", old).status == 0
        file.write_text(semel(*export).out)
        done = semel("import", file, "--config", new)
        assert f"Added {len(KEYS)} records" in done.out
        assert "has moved" in done.out

    def schemas():
        names = "SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'semel%'"
        return postgres.sql(names, url=database)[0][0]

    one, two, three = settings(1), settings(2), settings(3)
    with serving(one) as server:
        connect(server, "events").finish_many(KEYS)
        connect(server).finish("stays")
    move(one, two)
    assert schemas() == 2
    assert semel("retire", "--undo", "--config", one).status == 0
    move(two, three)

    for number in range(3):
        rows = postgres.sql(
            f"SELECT id FROM semel_events_{number}_of_3.semel_records", url=database
        )
        wanted = [record_id("events", "", key) for key in KEYS if shard(key, 3) == number]
        assert sorted(row_id for (row_id,) in rows) == sorted(wanted)
    with serving(three) as server:
        assert replays(connect(server, "events"), KEYS)
        assert connect(server).lookup(key="stays").result.body == b"done"
    with pytest.raises(ConfigError, match="made with 3, not 1"), serving(one):
        pass


@pytest.mark.extended
@pytest.mark.parametrize(("count", "undone"), [(1, ()), (3, ("--namespace", "events"))])
def test_an_export_is_refused_once_its_store_has_been_opened_again(
    count, undone, settings, semel, tmp_path
):
    old, file = settings(count), tmp_path / "events.jsonl"
    with serving(old):
        pass
    semel("retire", "--namespace", "events", "--config", old)
    file.write_text(semel("export", "--namespace", "events", "--config", old).out)
    semel("retire", "--undo", *undone, "--config", old)
    assert "this export lacks" in semel("import", file, "--config", settings(2)).err
    semel("retire", "--namespace", "events", "--config", old)
    assert "this export lacks" in semel("import", file, "--config", settings(2)).err


@pytest.mark.extended
def test_a_main_stores_export_does_not_let_its_namespace_start_on_empty_shards(
    postgres, settings, connect, semel, tmp_path
):
    one, file = settings(1), tmp_path / "main.jsonl"
    with serving(one) as server:
        connect(server, "events").finish("used")
    file.write_text(semel("export", "--config", one).out)
    elsewhere = settings(2, postgres.create_database())
    assert semel("import", file, "--config", elsewhere).status == 0
    with pytest.raises(ConfigError, match="made with 1, not 2"), serving(elsewhere):
        pass


@pytest.mark.extended
def test_an_old_export_of_shards_is_noticed_like_any_restore(
    postgres, settings, make_redis, connect, semel, tmp_path
):
    front, file = f'redis = "{make_redis().url}"', tmp_path / "events.jsonl"
    first, restored = settings(2, more=front), settings(2, postgres.create_database(), front)
    later = [key for key in KEYS if shard(key, 2) == 1]
    with serving(first) as server:
        connect(server, "events").finish("kept")
        file.write_text(semel("export", "--namespace", "events", "--config", first).out)
        connect(server, "events").finish_many(later)
    assert semel("import", file, "--config", restored).status == 0
    report = json.loads(semel("recover", "--json", "--config", restored).out)
    assert [name for name, it in report.items() if it["finding"]] == ["events/1"]


def test_a_shard_in_trouble_stops_only_its_own_keys(
    postgres, database, settings, make_redis, connect, semel, closing
):
    path = settings(2, more=f'redis = "{make_redis().url}"')
    server = closing(serving(path))
    api, ops = connect(server, "events"), server.server.ops_address
    sound, broken = ([key for key in KEYS if shard(key, 2) == n] for n in (1, 0))
    api.finish(broken[0])

    def serves():
        api.finish(sound.pop())

    postgres.sql("ALTER SCHEMA semel_events_0_of_2 RENAME TO away", url=database)
    eventually(lambda: "store events/0 is down" in http_get(ops, "/readyz")[1])
    serves()
    assert refusal(api.claim, key=broken[1], fingerprint="f").reason == "STORE_UNAVAILABLE"
    assert [metric(ops, "semel_store_up", store=f"events/{n}") for n in (0, 1)] == [0, 1]
    (health,) = [it.store for it in api.namespaces().namespaces if it.name == "events"]
    assert (health.name, health.up) == ("events/0", False)

    postgres.sql(
        "DELETE FROM away.semel_records; DELETE FROM away.semel_marks;"
        "ALTER SCHEMA away RENAME TO semel_events_0_of_2",
        url=database,
    )
    eventually(lambda: "store events/0 has lost writes" in http_get(ops, "/readyz")[1])
    serves()
    assert refusal(api.claim, key=broken[1], fingerprint="f").reason == "STORE_LOST_WRITES"
    eventually(lambda: semel("recover", "--config", path).status == 1)
    assert "FAILURE  store events/0, lost writes" in semel("doctor", "--config", path).out
    done = semel("recover", "--accept-loss", "--only", "events", "--reason", "x", "--config", path)
    assert (done.status, done.out.count("Done."), "Wrote 1 " in done.out) == (0, 1, True)
    eventually(lambda: http_get(ops, "/readyz")[1] == "ready\n")
    assert api.history(key=broken[0]).events
    api.finish(broken[1])


@pytest.mark.extended
def test_a_shard_that_was_dropped_is_not_taken_for_a_new_one(postgres, database, settings):
    path = settings(2)
    with serving(path):
        pass
    postgres.sql("DROP SCHEMA semel_events_1_of_2 CASCADE", url=database)
    with pytest.raises(ConfigError, match="shard events/1of2 was kept in store"), serving(path):
        pass


@pytest.mark.extended
def test_rekey_doctor_and_migrate_reach_every_shard(settings, connect, semel):
    plain, sealing = settings(3), settings(3, more=f'encryption_keys = ["{NEW_KEY}"]')
    assert "store events, migrations: 3 pending" in semel("doctor", "--config", plain).out
    assert semel("migrate", "--config", plain).out.count("events/") == 3
    assert "all 3 answer" in semel("doctor", "--config", plain).out
    with serving(plain) as server:
        connect(server, "events").finish_many(KEYS)
    with serving(sealing) as server:
        assert semel("rekey", "--config", sealing).status == 0
        assert replays(connect(server, "events"), KEYS)
    exported = semel("export", "--namespace", "events", "--config", sealing).out.splitlines()
    assert [json.loads(line)["status"] for line in exported[1:-1]] == ["sealed"] * len(KEYS)


@pytest.mark.extended
def test_connections_do_not_grow_with_the_number_of_shards(postgres, database, settings, connect):
    sessions = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND query LIKE '%%_of_32%%'"
    )
    with serving(settings(32)) as server:
        for turn in range(5):
            connect(server, "events").finish_many([f"{turn} {number}" for number in range(1000)])
            ((count,),) = postgres.sql(sessions, [database.rpartition("/")[2]])
            assert 0 < count <= CONNECTIONS


@pytest.mark.citus
def test_doctor_checks_each_worker_and_a_server_starts_while_one_is_down(
    closing, settings, connect, semel
):
    cluster = closing(Citus())
    path, (up, down) = settings(4, cluster.url), cluster.workers
    assert semel("migrate", "--config", path).status == 0
    up.sql("ALTER SYSTEM SET default_transaction_isolation = serializable")
    up.restart()
    report = semel("doctor", "--config", path).out
    assert "with 2 workers" in report and "all 4 answer" in report
    assert f"WARNING  store events, worker {up.address}, isolation" in report
    assert f"FAILURE  store events, worker {down.address}, fsync" in report

    urls = shard_urls(cluster.url, "events", 4)
    away = {key for key in KEYS if cluster.worker_of(urls[shard(key, 4)]) is down}
    down.crash()
    assert f"FAILURE  store events, worker {down.address}, connection" in (
        semel("doctor", "--config", path).out
    )
    with serving(path) as server:
        api = connect(server, "events")
        eventually(lambda: api.claim(key=min(set(KEYS) - away), fingerprint="f"), ignoring=RpcError)
        assert refusal(api.claim, key=min(away), fingerprint="f").reason == "STORE_UNAVAILABLE"
        missing = sorted({f"events/{shard(key, 4)}" for key in away})
        eventually(lambda: api.stats().missing_shards == missing)
        assert [entry.key for entry in api.list().entries] == [min(set(KEYS) - away)]
        down.start()
        eventually(lambda: api.claim(key=min(away), fingerprint="f").token, ignoring=RpcError)
