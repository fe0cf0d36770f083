"""`semel export`, `import` and `retire`."""

import json
import sqlite3
from contextlib import closing as closed
from dataclasses import replace
from itertools import pairwise

import grpc
import pytest

from semel.v1 import idempotency_pb2 as pb
from semel_server.app.background import BackgroundServer
from semel_server.app.transfer import exporting, importing, reopening
from semel_server.config import Config
from semel_server.core.record import record_id
from semel_server.trust.notes import Finding, LossKind, Standing
from tests.ops.helpers import refusal, serve
from tests.ops.howto import blocks, shell
from tests.ops.steady_load import SteadyLoad
from tests.support import release
from tests.support.waiting import eventually

KEY = "0a" * 32
ODD = 'clé "😀" \u2028'


@pytest.fixture
def new_store(tmp_path):
    return lambda name: f"sqlite:///{tmp_path}/{name}.db"


def rows(url):
    with closed(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        return db.execute(
            "SELECT id, reap_at, open, body FROM semel_records ORDER BY id"
        ).fetchall()


def fill(api):
    """Records of every kind. Returns the token of one that is in progress."""
    api.finish(ODD, b"\0\xff" * 300_000, scope="charge:ana")
    api.hold("held", message="timed out", labels={"order": ODD})
    api.fail(key="failed", token=api.start(key="failed"), kind=pb.FAILURE_KIND_RETRYABLE)
    token = api.start(key="running", lease={"seconds": 3600})
    api.renew(key="running", token=token, checkpoint={"data": b"step"})
    return token


@pytest.fixture
def source(new_store, connect):
    with serve(store=new_store("source")) as server:
        fill(connect(server))
    return new_store("source")


@pytest.fixture
def export(semel, tmp_path):
    def run(store, name="export"):
        done = semel("export", "--store", store)
        assert done.status == 0, done.err
        (tmp_path / name).write_text(done.out)
        return tmp_path / name

    return run


def test_rows_come_back_unchanged_through_every_store(
    new_store, database, make_redis, connect, semel, export
):
    with serve(store=new_store("first")) as server:
        api = connect(server)
        token = fill(api)
        api.finish_many([f"k{number}" for number in range(6000)])
        api.finish("damaged")
    with closed(sqlite3.connect(new_store("first").removeprefix("sqlite:///"))) as db, db:
        damage = (
            "UPDATE semel_records SET body = x'01ff', reap_at = 253402300799000000 WHERE id = ?"
        )
        db.execute(damage, [record_id("default", "", "damaged")])
    stores = [new_store("first"), database, make_redis().url, new_store("last")]
    for old, new in pairwise(stores):
        file = export(old)
        assert "Added 6,005 records" in semel("import", "--store", new, file).out
        assert "Already there: 6,005." in semel("import", "--store", new, file).out
    assert rows(stores[-1]) == rows(stores[0])
    with serve(store=database) as server:
        api = connect(server)
        api.complete(key="running", token=token)
        (held,) = api.list(held=True).entries
        assert (held.key, held.record.labels) == ("held", {"order": ODD})
        assert refusal(api.claim, key="damaged", fingerprint="f").reason == "CORRUPT_RECORD"


def test_import_runs_again_and_never_overwrites(source, new_store, connect, semel, export):
    file, target = export(source), new_store("target")
    with serve(store=target) as server:
        api = connect(server)
        api.finish("held", b"the target's own")
        first = semel("import", "--store", target, file)
        again = semel("import", "--store", target, file)
        assert api.claim(key="held", fingerprint="f").result.body == b"the target's own"
    assert (first.status, again.status) == (1, 1)
    assert first.out.startswith("Added 3 records. Already there: 0. In conflict")
    assert again.out.startswith("Added 0 records. Already there: 3. In conflict")
    lines = [json.loads(line) for line in file.read_bytes().splitlines()]
    number = next(n for n, line in enumerate(lines, 1) if line.get("key") == "held")
    assert f"Line {number}: the store has another record" in first.err


def replacing(old, new):
    return lambda lines: [*lines[:2], lines[2].replace(old, new, 1), *lines[3:]]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (replacing(b'"body":"A', b'"body":"B'), "line 3 is damaged"),
        (replacing(b'"id":"3', b'"id":"4'), "line 3 is damaged"),
        (replacing(b'"id":"3', b'"id":"z'), "line 3 is damaged"),
        (replacing(b'"key":"', b'"key":"x'), "line 3 is damaged"),
        (replacing(b'"key":"', b'"key":"\xff'), "line 3 is damaged"),
        (replacing(b"}", b""), "line 3 is damaged"),
        (lambda lines: lines[:4], "cut short after line 4"),
        (lambda lines: lines[:2] + lines[3:], "has 4 records, but 3 came"),
        (lambda lines: lines + lines, "line 6 is out of place"),
        (lambda lines: lines[1:], "line 1 is not the first line"),
        (lambda lines: [], "line 1 is not the first line"),
    ],
)
def test_a_damaged_export_is_refused_and_a_whole_one_then_imports(
    source, new_store, semel, export, monkeypatch, damage, complaint
):
    monkeypatch.setattr(importing, "BATCH_ROWS", 1)
    whole, damaged, target = export(source), export(source, "damaged"), new_store("target")
    damaged.write_bytes(b"".join(damage(whole.read_bytes().splitlines(keepends=True))))
    done = semel("import", "--store", target, damaged)
    assert (done.status, complaint in done.err) == (1, True), done.err
    assert semel("import", "--store", target, whole).status == 0
    assert rows(target) == rows(source)


def test_an_export_that_an_editor_saved_still_imports(source, new_store, semel, export):
    file = export(source)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert semel("import", "--store", new_store("target"), file).status == 0


def test_no_server_grants_from_a_half_imported_store(source, new_store, semel, export, connect):
    target, cut = new_store("target"), export(source, "cut")
    cut.write_bytes(cut.read_bytes().splitlines()[0])
    assert semel("import", "--store", target, cut).status == 1
    assert "import" in semel("export", "--store", target).err
    with serve(store=target) as server:
        api = connect(server)
        assert refusal(api.claim, key="held", fingerprint="f").reason == "STORE_UNAVAILABLE"
        assert semel("import", "--store", target, export(source)).status == 0
        answer = eventually(lambda: api.claim(key="held", fingerprint="f"), ignoring=grpc.RpcError)
        assert answer.outcome == pb.OUTCOME_HELD


def test_a_server_that_has_not_heard_of_the_retirement_cannot_write(
    source, timings, closing, connect, semel
):
    config = Config(listen="127.0.0.1:0", ops_listen="127.0.0.1:0", store=source)
    api = connect(closing(BackgroundServer(config, timings=replace(timings, heartbeat=3600))))
    api.finish("before")
    assert semel("retire", "--store", source).status == 0
    assert refusal(api.claim, key="after", fingerprint="f").reason == "STORE_UNAVAILABLE"


@pytest.fixture
def moved(source, new_store, semel, export):
    """The store that `source` has been moved to. No server has used it."""
    assert semel("retire", "--store", source).status == 0
    assert semel("import", "--store", new_store("new"), export(source)).status == 0
    return new_store("new")


def grants(connect, store, key):
    with serve(store=store) as server:
        claim = {"claim": {"key": key, "fingerprint": "f"}}
        return bool(connect(server).batch(operations=[claim]).replies[0].claim.token)


@pytest.mark.extended
def test_a_move_is_not_undone_once_the_new_store_has_granted(source, moved, semel, connect):
    undo = ("retire", "--undo", "--store", source)
    assert grants(connect, moved, "once")
    for flags, complaint in [
        ((), "has been exported"),
        (("--new-store", moved), "servers have written to the new store"),
        (("--new-store", source), "the same store"),
    ]:
        done = semel(*undo, *flags)
        assert (done.status, complaint in done.err) == (1, True), done.err
    assert not grants(connect, source, "once")
    assert grants(connect, moved, "another")


@pytest.mark.extended
def test_undoing_a_move_closes_the_new_store_for_good(
    source, moved, new_store, semel, closing, connect
):
    early, undo = connect(closing(serve(store=moved))), ("retire", "--undo", "--store")
    assert early.claim(key="held", fingerprint="f").outcome == pb.OUTCOME_HELD
    semel("migrate", "--store", new_store("other"))
    assert "not made from" in semel(*undo, source, "--new-store", new_store("other")).err
    assert semel(*undo, source, "--new-store", moved).status == 0
    assert refusal(early.claim, key="once", fingerprint="f").reason == "STORE_UNAVAILABLE"
    assert "was undone" in semel(*undo, moved).err
    assert "was undone" in semel("export", "--store", moved).err
    assert "no move to undo" in semel(*undo, moved, "--new-store", source).err
    assert grants(connect, source, "once")


@pytest.mark.extended
def test_a_write_that_lands_as_the_new_store_closes_keeps_the_move(
    source, moved, semel, closing, connect, monkeypatch
):
    api, retire_stores = connect(closing(serve(store=moved))), reopening.retire_stores

    async def write_first(*arguments):
        api.finish("late")
        await retire_stores(*arguments)

    monkeypatch.setattr(reopening, "retire_stores", write_first)
    assert "have written" in semel("retire", "--undo", "--store", source, "--new-store", moved).err
    assert not grants(connect, source, "late")
    assert grants(connect, moved, "another")


@pytest.mark.extended
def test_an_export_does_not_end_once_its_store_is_open_again(source, semel, monkeypatch):
    pages = exporting.pages

    async def reopen_first(store, prefix):
        await reopening.reopen(store, store, export_is_unused=False)
        async for page in pages(store, prefix):
            yield page

    semel("retire", "--store", source)
    monkeypatch.setattr(exporting, "pages", reopen_first)
    done = semel("export", "--store", source)
    assert (done.status, "opened again" in done.err, '"end"' in done.out) == (1, True, False)


@pytest.mark.extended
@pytest.mark.parametrize("began", [True, False])
def test_a_move_whose_import_failed_is_undone(began, source, new_store, semel, export, connect):
    semel("retire", "--store", source)
    whole, cut, new = export(source), export(source, "cut"), new_store("new") if began else "none"
    cut.write_bytes(cut.read_bytes().splitlines()[0])
    if began:
        assert semel("import", "--store", new, cut).status == 1
    assert semel("retire", "--undo", "--store", source, "--new-store", new).status == 0
    assert grants(connect, source, "once")
    if began:
        assert "was undone" in semel("import", "--store", new, whole).err


def test_a_store_that_lost_writes_is_not_exported(source, semel):
    finding = Finding(LossKind.LOST_WRITES, 1, "identity")
    with closed(sqlite3.connect(source.removeprefix("sqlite:///"))) as db, db:
        db.execute(
            "REPLACE INTO semel_notes VALUES ('standing', ?)",
            [Standing(finding=finding).as_note({})],
        )
    done = semel("export", "--store", source)
    assert (done.status, done.out) == (1, "")
    assert "semel recover" in done.err


def test_a_mistyped_store_is_not_exported_as_empty(new_store, database, semel, tmp_path):
    for store in (new_store("typo"), database):
        done = semel("export", "--store", store)
        assert (done.status, done.out) == (1, "")
    assert not list(tmp_path.iterdir())


def test_sealed_records_stay_sealed(new_store, connect, semel, export, monkeypatch):
    with serve(store=new_store("source"), encryption_keys=[KEY]) as server:
        connect(server).finish("KEYMARK", b"paid")
    file, target = export(new_store("source")), new_store("target")
    assert "KEYMARK" not in file.read_text()
    assert "line 2 is sealed with the key" in semel("import", "--store", target, file).err
    monkeypatch.setenv("SEMEL_ENCRYPTION_KEYS", KEY)
    assert semel("import", "--store", target, file).status == 0
    assert "Already there: 1." in semel("import", "--store", target, file).out
    assert b"KEYMARK" not in rows(target)[0][3]
    with serve(store=target, encryption_keys=[KEY]) as server:
        assert connect(server).claim(key="KEYMARK", fingerprint="f").result.body == b"paid"


@pytest.mark.extended
def test_the_releases_stores_are_exported(new_store, database, make_server, connect, semel, export):
    for name, store in (("sqlite", new_store("released")), ("postgres", database)):
        with make_server(store, launcher=release.FIRST.launcher()) as server:
            fill(connect(server))
        assert semel("import", "--store", new_store(name), export(store)).status == 0
        with serve(store=new_store(name)) as server:
            assert connect(server).claim(key="held", fingerprint="f").outcome == pb.OUTCOME_HELD
    assert rows(new_store("sqlite")) == rows(new_store("released"))


@pytest.mark.extended
def test_the_how_to_moves_a_live_deployment(new_store, database, redis, closing, connect, tmp_path):
    retire, copy, undo = blocks("move-a-store.md")
    stores = {"OLD_STORE": new_store("old"), "NEW_STORE": database}
    forgotten = connect(closing(serve(store=stores["OLD_STORE"], redis=redis.url)))
    token = forgotten.start(key="running", lease={"seconds": 3600})
    with SteadyLoad(forgotten) as load:
        shell(retire + undo, tmp_path, **stores)
        load.go_on()
        shell(retire + copy, tmp_path, **stores)
        moved = connect(closing(serve(store=database, redis=redis.url)))
        load.apis = [forgotten, moved]
        load.go_on()
    moved.complete(key="running", token=token)
    for key in load.finished:
        assert moved.claim(key=key, fingerprint="f").result.body == key.encode()
    assert refusal(forgotten.claim, key="new", fingerprint="f").reason == "STORE_UNAVAILABLE"
