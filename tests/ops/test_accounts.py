"""Finding and erasing an account's records, without reading everyone else's."""

import json

import pytest

from semel_server.service import survey
from semel_server.stores import sieve, sweeps
from semel_server.stores.postgres import search as postgres_search
from semel_server.stores.sealed import Keyring
from semel_server.stores.sqlite import search as sqlite_search
from tests.conftest import BACKENDS, EVERY_BACKEND, ON_CITUS, SHARDED
from tests.ops.helpers import serve
from tests.support import release

ACCOUNT = "o'brien@example.com"
# As a decorator stores it, and as the gateway does.
SCOPES = (f"charge:{ACCOUNT}", "http:o%27brien@example.com")
OLD, NEW = "0a" * 32, "0b" * 32


def fill(api, batch="a", others=300):
    api.finish_many([f"{batch}-other-{n}" for n in range(others)], f"charge:not-{ACCOUNT}")
    keys = [f"{batch}-{n}" for n in range(6)]
    for number, key in enumerate(keys):
        api.finish(key, scope=SCOPES[number % 2])
    return keys


def listed(api, **wanted):
    """The keys, and how many rows the server read for them."""
    pages = [api.list(**wanted)]
    while token := pages[-1].next_page_token:
        pages.append(api.list(**wanted, page_token=token))
    keys = sorted(entry.key for page in pages for entry in page.entries)
    return keys, sum(page.rows_read for page in pages)


@pytest.mark.parametrize("keys", [[], [NEW]], ids=["unsealed", "sealed"])
@pytest.mark.parametrize("kind", [*(it for it in EVERY_BACKEND if it != "postgres"), ON_CITUS])
def test_only_the_accounts_records_are_read(
    request, kind, keys, closing, connect, semel, monkeypatch
):
    monkeypatch.setattr(sieve, "ROWS_PER_SEARCH", 20)
    monkeypatch.setattr(survey, "ROWS_PER_READ", 2)
    monkeypatch.setattr(survey, "IDS_PER_SEARCH", 3)
    monkeypatch.setattr(survey, "SEARCH_SECONDS", 0)
    store = (BACKENDS | SHARDED)[kind](request.getfixturevalue)["store"]
    namespaces = {"default": {"shards": 3}} if kind in SHARDED else {}
    server = closing(serve(store=store, encryption_keys=keys, namespaces=namespaces))
    api = connect(server)
    ours = fill(api)

    assert listed(api, account=ACCOUNT) == (ours, 6)
    assert listed(api, account=ACCOUNT, page_size=1)[0] == ours
    assert listed(api, scope=SCOPES[0]) == (ours[::2], 3)
    erase = "erase", "--account", ACCOUNT, "--reason", "asked", "--json"
    done = json.loads(semel(*erase, "--address", server.address).out)
    assert (done["matched"], done["erased"]) == (6, 6)
    for number, key in enumerate(ours):
        assert api.lookup(key=key, scope=SCOPES[number % 2]).result.omitted


def test_records_that_fill_several_reads_are_all_found(tmp_path, closing, connect):
    api = connect(closing(serve(store=f"sqlite:///{tmp_path}/semel.db")))
    keys = [f"k{number:02}" for number in range(12)]
    for key in keys:
        api.finish(key, bytes(1_000_000), SCOPES[0])
    assert listed(api, account=ACCOUNT) == (keys, 12)


@pytest.mark.parametrize("kind", ["sqlite", "postgres+redis"])
def test_a_table_that_is_too_large_to_sweep_is_walked(request, kind, closing, connect, monkeypatch):
    monkeypatch.setattr(sieve, "ROWS_PER_SEARCH", 20)
    search = sqlite_search if kind == "sqlite" else postgres_search
    sweep, outcomes = search._sweep, []

    def interrupted_sqlite(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sweeps, "SWEEP_SECONDS", 0)
            patch.setattr(search, "_STEPS", 1)
            outcomes.append(sweep(*arguments))

    async def interrupted_postgres(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sweeps, "SWEEP_SECONDS", 0.5)
            patch.setattr(search, "_rule", lambda *_: "pg_sleep(60) IS NULL")
            outcomes.append(await sweep(*arguments))

    interrupted = interrupted_sqlite if kind == "sqlite" else interrupted_postgres
    monkeypatch.setattr(search, "_sweep", interrupted)
    api = connect(closing(serve(store=BACKENDS[kind](request.getfixturevalue)["store"])))
    ours = fill(api)
    assert listed(api, account=ACCOUNT) == (ours, 6)
    assert outcomes == [None]


def test_a_tag_depends_on_the_key_and_the_namespace():
    def tags(key, namespace):
        return Keyring([key]).for_sealed_rows(sieve.Sieve(namespace, (ACCOUNT,))).tags

    assert len({tags(OLD, "shop"), tags(NEW, "shop"), tags(NEW, "bank")}) == 3


@pytest.mark.extended
@pytest.mark.parametrize("keys", [[], [OLD]], ids=["unsealed", "sealed"])
def test_records_are_found_through_a_rollout_a_rekey_and_a_move(
    keys, database, tmp_path, make_server, connect, semel, monkeypatch
):
    env = {"SEMEL_ENCRYPTION_KEYS": OLD} if keys else {}
    older = make_server(database, env=env, launcher=release.SECOND.launcher())
    old = connect(older)
    ours = fill(old, "a", 20)
    with serve(store=database, encryption_keys=keys) as server:
        new = connect(server)
        ours += fill(new, "b", 20) + fill(old, "c", 20)
        # The older server opens a tagged row, and rewrites it.
        token = new.start(key="d", scope=SCOPES[0])
        old.complete(key="d", scope=SCOPES[0], token=token)
        ours.append("d")
        assert listed(new, account=ACCOUNT) == (ours, 19 + 40 * len(keys))
        older.stop()
        if keys:
            monkeypatch.setenv("SEMEL_ENCRYPTION_KEYS", OLD)
            assert "Rewrote 53 records" in semel("rekey", "--store", database).out
            assert listed(new, account=ACCOUNT) == (ours, 19)

    keys = [NEW, *keys]
    monkeypatch.setenv("SEMEL_ENCRYPTION_KEYS", ",".join(keys))
    moved, file = f"sqlite:///{tmp_path}/moved.db", tmp_path / "records.jsonl"
    file.write_text(semel("export", "--store", database).out)
    assert semel("import", "--store", moved, str(file)).status == 0
    with serve(store=moved, encryption_keys=keys) as server:
        api = connect(server)
        assert listed(api, account=ACCOUNT) == (ours, 19)
        assert semel("rekey", "--store", moved).status == 0
        assert listed(api, account=ACCOUNT) == (ours, 19)
