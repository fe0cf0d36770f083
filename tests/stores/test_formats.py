"""Stores as the first release wrote them must open in every later one. Never change this data."""

import sqlite3
from contextlib import closing
from hashlib import sha256
from importlib.resources import files

import pytest

import semel
from semel_server.app.background import BackgroundServer
from semel_server.config import Config
from semel_server.core.errors import ConfigError
from semel_server.core.timings import Timings
from semel_server.stores import store_for
from tests.stores.rows import HIGHEST, LOWEST, insert, rid, write

# The key "paid" in the scope "charge", completed and kept for ever.
ID = bytes.fromhex("37A8EEC1268AD70EB5BC473764AB129A7BB884A36AC46167D6B96EFD6EF43612")
VERSION, REAP_AT = 1798691260624281, 253402300799000000
BODY = bytes.fromhex(
    "01BCAE2B42DC0015A764656661756C74A6636861726765A470616964A1660201CF000663E671A631E5CF0006"
    "63E671A66D99CF0384440CCC641DC0CF0384440CCC641DC0D920373136663861306332623638383138643231"
    "6566373331383334633662393965A0CE01C9C38000C2C295CCC99192A86C6F636174696F6EAA2F6368617267"
    "65732F31C40772656365697074C2C2C0A0909296CF000663E671A631E50101A9616E6F6E796D6F7573A2766D"
    "A096CF000663E671A66D990301A9616E6F6E796D6F7573A2766DA0"
)
FIRST_MIGRATIONS = {"postgres": "970193a216fe694d", "sqlite": "18f181d0f6b83d0d"}


def first_migration(kind):
    script = files(f"semel_server.stores.{kind}") / "migrations" / "0001_records.sql"
    sql = script.read_text("utf-8")
    digest = sha256(sql.encode()).hexdigest()
    assert digest.startswith(FIRST_MIGRATIONS[kind]), "add a migration rather than edit one"
    return sql


def old_postgres(get, version):
    postgres, url = get("postgres"), get("database")
    postgres.sql(first_migration("postgres"), url=url)
    postgres.sql(
        "CREATE TABLE semel_migrations"
        " (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());"
        f"INSERT INTO semel_migrations VALUES ({version})",
        url=url,
    )
    row = [VERSION, REAP_AT, ID, BODY]
    postgres.sql("INSERT INTO semel_records VALUES (%s, %s, false, %s, %s)", row, url=url)
    return url


def old_sqlite(get, version):
    path = get("tmp_path") / "old.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript(f"{first_migration('sqlite')} PRAGMA user_version = {version}")
        db.execute("INSERT INTO semel_records VALUES (?, ?, ?, 0, ?)", (ID, VERSION, REAP_AT, BODY))
    return f"sqlite:///{path}"


def old_redis(get, version):
    server = get("make_redis")()
    server.client.set("semel:store:format", version)
    server.client.hset("semel:store:notes", "identity", "0123456789abcdef" * 2)
    server.client.hset("semel:store:records", ID, VERSION.to_bytes(8) + BODY)
    server.client.zadd("semel:store:ids", {ID: 0})
    server.client.zadd("semel:store:due", {ID: REAP_AT})
    return server.url


@pytest.fixture(params=[old_postgres, old_sqlite, old_redis])
def old_store(request):
    return lambda version: request.param(request.getfixturevalue, version)


async def test_the_first_format_opens_and_replays(old_store, open_store):
    url = old_store(1)
    config = Config(listen="127.0.0.1:0", ops_listen="127.0.0.1:0", store=url)
    with BackgroundServer(config) as server, semel.Client(server.address) as client:
        result = client.claim("paid", scope="charge", fingerprint="f").result
    assert (result.code, result.body) == (201, b"receipt")
    assert list(result.headers) == [("location", "/charges/1")]
    page = await (await open_store(url)).scan(LOWEST, HIGHEST, 9, open_only=False)
    assert page.rows == {ID: (VERSION, BODY)}


async def test_a_format_from_a_later_release_is_refused(old_store):
    with pytest.raises(ConfigError, match=r"\Astore: its schema is at version 99.*upgrade Semel\Z"):
        await store_for(old_store(99), Timings()).open()


async def test_the_redis_store_writes_the_documented_keys(make_redis, open_store):
    server = make_redis()
    await write(await open_store(server.url), insert(1, b"body", reap_at=7, open=True), version=258)
    assert server.client.get("semel:store:format") == b"1"
    assert server.client.hgetall("semel:store:records") == {rid(1): b"\0\0\0\0\0\0\1\2body"}
    for index, score in {"ids": 0, "open": 0, "due": 7}.items():
        assert server.client.zscore(f"semel:store:{index}", rid(1)) == score
    assert server.client.dbsize() == 6
