"""Records sealed at rest: what a dump shows, missing keys, and rotation under load."""

import contextlib
import json
import sqlite3
from contextlib import ExitStack
from pathlib import Path

import psycopg
import pytest
from redis import Redis

from semel.v1 import idempotency_pb2 as pb
from semel_server.core.errors import ConfigError
from tests.conftest import BACKENDS
from tests.ops.helpers import metric, refusal, serve
from tests.ops.howto import blocks, shell
from tests.ops.steady_load import SteadyLoad
from tests.support.waiting import eventually

OLD, NEW = "0a" * 32, "0b" * 32
MARKERS = {b"KEYMARK", b"SCOPEMARK", b"RESULTMARK", b"STEPMARK", b"MESSAGEMARK", b"REASONMARK"}
MARKERS.add(b"LABELMARK")


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/semel.db"


def dump(url):
    """Every byte that the store or Redis holds."""
    if url.startswith("sqlite"):
        file = Path(url.removeprefix("sqlite:///"))
        return b"".join(path.read_bytes() for path in file.parent.glob(f"{file.name}*"))
    if url.startswith("redis"):
        with Redis.from_url(url) as client:
            client.config_set("rdbcompression", "no")
            return b"".join(name + (client.dump(name) or b"") for name in client.scan_iter())
    with psycopg.connect(url) as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        copy = "COPY {} TO STDOUT (FORMAT binary)"
        data = b""
        for (table,) in tables.fetchall():
            with connection.cursor().copy(copy.format(table)) as rows:
                data += b"".join(rows)
        return data


def rows_and_notes(url):
    with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        return list(db.iterdump())


@pytest.mark.parametrize("keys", [[], [NEW]], ids=["unsealed", "sealed"])
@pytest.mark.parametrize("kind", ["sqlite", "postgres+redis", "redis-store"])
def test_a_dump_shows_markers_only_without_a_key(request, kind, keys, make_redis, closing, connect):
    storage = BACKENDS[kind](request.getfixturevalue) | {"redis": make_redis().url}
    server = closing(serve(**storage, encryption_keys=keys))
    api = connect(server)
    api.finish("KEYMARK", b"RESULTMARK", "SCOPEMARK")
    token = api.start(key="open", labels={"order": "LABELMARK"})
    api.renew(key="open", token=token, checkpoint={"data": b"STEPMARK"})
    api.fail(key="open", token=token, kind=pb.FAILURE_KIND_UNKNOWN, message="MESSAGEMARK")
    api.resolve(key="open", attempt=1, not_run=True, reason="REASONMARK")

    def redis_has_replayed():
        replay = api.claim(key="KEYMARK", scope="SCOPEMARK", fingerprint="f")
        assert replay.result.body == b"RESULTMARK"
        return metric(server.server.ops_address, "idempotency_cache_hit_total", tier="redis")

    eventually(redis_has_replayed)
    stored, copied = dump(storage["store"]), dump(storage["redis"])
    assert {marker for marker in MARKERS if marker in stored} == (set() if keys else MARKERS)
    assert {marker for marker in MARKERS if marker in copied} == (
        set() if keys else {b"RESULTMARK", b"SCOPEMARK"}
    )


@pytest.mark.parametrize("keys", [[], [NEW], ["none"]])
def test_a_server_without_the_key_does_not_start(store, connect, keys):
    with serve(store=store, encryption_keys=[OLD]) as server:
        connect(server).finish("k")
    with (
        pytest.raises(ConfigError, match="sealed with the key whose id is"),
        serve(store=store, encryption_keys=keys),
    ):
        pass


def test_a_running_server_refuses_only_what_it_cannot_open(store, closing, connect):
    behind = connect(closing(serve(store=store, encryption_keys=[OLD])))
    ahead = connect(closing(serve(store=store, encryption_keys=[NEW, OLD])))
    ahead.finish("new")
    error = refusal(behind.claim, key="new", fingerprint="f")
    assert (error.reason, "encryption_keys" in str(error)) == ("STORE_UNAVAILABLE", True)
    assert "encryption_keys" in str(refusal(behind.lookup, key="new"))
    behind.finish("old")
    assert ahead.claim(key="old", fingerprint="f").result.body == b"done"


def test_rekey_refuses_while_a_server_seals_with_another_key(store, closing, semel, monkeypatch):
    closing(serve(store=store, encryption_keys=[OLD, NEW]))
    closing(serve(store=store, encryption_keys=[NEW, OLD]))
    monkeypatch.setenv("SEMEL_ENCRYPTION_KEYS", f"{NEW}, {OLD}")
    done = eventually(lambda: (done := semel("rekey", "--store", store)).status and done)
    assert "still starts with the key" in done.err


@pytest.mark.parametrize(
    ("served", "typed"),
    [([], [NEW]), (["none", NEW], [NEW]), ([NEW, OLD], ["1" + NEW[1:], NEW, OLD])],
    ids=["no server has a key", "servers only open with it", "mistyped"],
)
def test_rekey_changes_nothing_for_a_key_that_no_server_seals_with(
    store, connect, semel, monkeypatch, served, typed
):
    with serve(store=store, encryption_keys=served) as server:
        connect(server).finish("k")
    before = rows_and_notes(store)
    monkeypatch.setenv("SEMEL_ENCRYPTION_KEYS", ",".join(typed))

    done = semel("rekey", "--store", store)

    assert (done.status, "no server's encryption_keys starts with" in done.err) == (1, True)
    assert rows_and_notes(store) == before
    with serve(store=store, encryption_keys=served) as server:
        assert connect(server).claim(key="k", fingerprint="f").result.body == b"done"


def test_doctor_says_whether_records_are_sealed(store, connect, semel, monkeypatch):
    def finding():
        findings = json.loads(semel("doctor", "--store", store, "--json").out)
        return next((it["status"], it["detail"]) for it in findings if it["check"] == "sealing")

    with serve(store=store) as server:
        connect(server).finish("k")
    assert finding() == ("ok", "records are not sealed; encryption_keys turns that on")
    monkeypatch.setenv("SEMEL_ENCRYPTION_KEYS", NEW)
    assert finding()[0] == "warning"
    with serve(store=store, encryption_keys=[NEW]):
        pass
    assert "Rewrote 1 records" in semel("rekey", "--store", store).out
    assert finding()[1].startswith("records are sealed with key")
    monkeypatch.setenv("SEMEL_ENCRYPTION_KEYS", OLD)
    assert finding()[0] == "failure"
    assert semel("rekey", "--store", store).status == 1


@pytest.mark.extended
@pytest.mark.parametrize(("old", "new"), [("none", None), (OLD, None), (OLD, "none")])
def test_the_how_to_changes_the_key_under_load(old, new, database, redis, connect, tmp_path):
    make_key, new_last, new_first, rekey, new_alone = blocks("encrypt.md")
    variables = {"OLD": old, "NEW": new or shell(make_key, tmp_path).strip(), "STORE": database}
    stacks = [ExitStack(), ExitStack()]

    def start(position, keys):
        server = serve(store=database, redis=redis.url, encryption_keys=keys)
        return connect(stacks[position].enter_context(server))

    def restart_each(step):
        keys = shell(f"{step}\nprintenv SEMEL_ENCRYPTION_KEYS", tmp_path, **variables).strip()
        for position in (0, 1):
            load.apis = [apis[1 - position]]
            load.go_on()
            stacks[position].close()
            apis[position] = start(position, keys)
            load.apis = list(apis)
            load.go_on()

    with stacks[0], stacks[1]:
        apis = [start(position, [] if old == "none" else [old]) for position in (0, 1)]
        with SteadyLoad(*apis) as load:
            restart_each(new_last)
            restart_each(new_first)
            assert "Rewrote" in shell(new_first + rekey, tmp_path, **variables)
            restart_each(new_alone)
        assert not load.failures
        for key in load.finished:
            assert apis[0].history(key=key).entry.record.result.body == key.encode()
    assert (load.finished[0].encode() in dump(database)) == (new == "none")
