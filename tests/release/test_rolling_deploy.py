"""What the released client wrote replays after the upgrade, and the other way round."""

import itertools
import sqlite3
import uuid
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.support import release
from tests.support.server import SemelServer

pytestmark = pytest.mark.extended

GROUPS = ["functions", "http", "rpcs"]
VERSIONS = ["released", "current"]
# A client and its server. Servers are upgraded first, since today's client needs their stream.
PAIRS = [("released", "released"), ("released", "current"), ("current", "current")]


@pytest.fixture(scope="module")
def rollout(shops, postgres, redis):
    """The release writes alone. Then today's server starts on its stores, and both go on."""
    stores = postgres.create_database(), redis.url
    with SemelServer(*stores, launcher=release.FIRST.launcher()) as released:
        before = {group: shops.released(group, "before", via=released) for group in GROUPS}
        with SemelServer(*stores) as current:
            yield SimpleNamespace(released=released, current=current, before=before)


def assert_replays(shop, group, key, first, via=None):
    assert "mismatch" not in first.values()
    assert len(set(first.values())) == len(first)
    assert shop(group, key, 2, via=via) == dict.fromkeys(first, "mismatch")
    assert shop(group, key, via=via) == first


@pytest.mark.parametrize("group", GROUPS)
def test_records_from_before_the_upgrade_replay(shops, rollout, group):
    assert_replays(shops.current, group, "before", rollout.before[group], rollout.current)


@pytest.mark.parametrize(("client", "server"), PAIRS)
def test_every_client_and_server_replays_what_any_pair_wrote(shops, rollout, client, server):
    key, write, via = uuid.uuid4().hex, getattr(shops, client), getattr(rollout, server)
    written = {group: write(group, key, via=via) for group in GROUPS}
    assert write("without_results", key, via=via) == {"held": "done", "consumer": "done"}
    for other_client, other_server in PAIRS:
        read, via = getattr(shops, other_client), getattr(rollout, other_server)
        for group, first in written.items():
            assert_replays(read, group, key, first, via)
        assert read("without_results", key, via=via) == {"held": "held", "consumer": "duplicate"}


@pytest.mark.parametrize("table", ["as the release made it", "after today's create_table"])
@pytest.mark.parametrize(("writer", "reader"), [VERSIONS, VERSIONS[::-1]])
def test_receipts_settle_a_key_that_semel_has_forgotten(
    shops, rollout, forgetful, postgres, books, table, writer, reader
):
    if "today" in table:
        shops.current("set_up")
    key = uuid.uuid4().hex
    first = getattr(shops, writer)("receipts", key, via=rollout.current)
    read = getattr(shops, reader)
    if reader == "current":  # The release ties a forgotten key to the payload that it refused.
        assert_replays(read, "receipts", key, first, forgetful)
    assert read("receipts", key, via=forgetful) == first
    assert len(postgres.sql("SELECT 1 FROM ledger WHERE key = %s", [key], url=books)) == 1


def test_both_clients_share_a_journal_that_the_release_made(shops):
    for writer, reader in itertools.permutations([shops.released, shops.current]):
        key = uuid.uuid4().hex
        first = writer("journal", key)
        assert_replays(reader, "journal", key, first)
        reader("release_entries")
        assert set(reader("journal", key, 2).values()).isdisjoint([*first.values(), "mismatch"])
    shops.released("release_entries")
    with closing(sqlite3.connect(shops.directory / "shared.journal")) as db:
        assert db.execute("SELECT * FROM strict_fingerprints").fetchall() == []
