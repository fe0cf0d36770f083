"""Sticky and global namespaces that have shards."""

import pytest
from grpc import RpcError, StatusCode

from semel.v1 import idempotency_pb2 as pb
from tests.ops.helpers import Api
from tests.ops.test_shards import KEYS, shard
from tests.regions.world import refusal
from tests.support.daemon import run
from tests.support.patient import LAUNCHER
from tests.support.waiting import eventually

pytestmark = pytest.mark.extended

FIRST, SECOND = ([key for key in KEYS if shard(key, 2) == n] for n in (0, 1))
UNAVAILABLE = (StatusCode.UNAVAILABLE, "STORE_UNAVAILABLE")
# To its servers, a closed store is one that does not answer.
CLOSE = "INSERT INTO semel_events_0_of_2.semel_notes VALUES ('closed', 'down')"
OPEN = "DELETE FROM semel_events_0_of_2.semel_notes WHERE name = 'closed'"


def events(placement, shards=2):
    return f"[namespaces.events]\n{placement}\nshards = {shards}\n"


def claim(region, key):
    """Waits for the key's shard to open."""
    return eventually(lambda: region.claim("events", key), ignoring=RpcError)


def finish(region, key):
    region.complete("events", key, claim(region, key), b"done")


def test_a_home_with_a_shard_down_agrees_and_serves_the_others(make_regions, make_redis, postgres):
    front = make_redis()
    us, eu = make_regions(events('home = "eu"'), redises=(front.url, None))
    eu.server.start().stop()
    postgres.sql(CLOSE, url=eu.server.store)
    eu.server.start()
    us.server.start()
    finish(us, SECOND[0])
    assert refusal(us.claim, "events", FIRST[0]) == UNAVAILABLE

    eventually(lambda: claim(us, SECOND[0]).result.body and front.copy_names())
    with eu.channel() as channel:
        Api(channel, "events").redact(key=SECOND[0], reason="asked")
    eventually(lambda: claim(us, SECOND[0]).result.omitted)
    postgres.sql(OPEN, url=eu.server.store)
    assert claim(us, FIRST[0]).outcome == pb.OUTCOME_ACQUIRED


def test_a_region_starts_while_a_shared_shard_is_down(start_regions, postgres, database):
    us, eu = start_regions(events(f'store = "{database}"'))
    finish(us, FIRST[0])
    assert claim(eu, FIRST[0]).outcome == pb.OUTCOME_REPLAY
    stored = "SELECT 1 FROM semel_notes WHERE name = 'view/eu/events'"
    eventually(lambda: postgres.sql(stored, url=us.server.store))
    eu.server.stop()
    us.server.stop()
    postgres.sql(CLOSE, url=database)
    us.server.start()
    finish(us, SECOND[0])
    assert refusal(us.claim, "events", FIRST[1]) == UNAVAILABLE

    # What comes back is a copy of the shard, which the other region may not be using.
    postgres.sql(
        "CREATE OR REPLACE FUNCTION semel_events_0_of_2.semel_instance() RETURNS text"
        f" LANGUAGE sql AS $$ SELECT '.1.1' $$; {OPEN}",
        url=database,
    )

    def regions_disagree():
        answer = refusal(us.claim, "events", FIRST[1])
        assert answer is not None
        return answer[1] == "PLACEMENT_CONFLICT"

    eventually(regions_disagree)


def test_a_global_namespace_moves_into_shards(start_regions, database, tmp_path):
    old, new = (events(f'store = "{database}"', count) for count in (1, 2))
    us, eu = regions = start_regions(old)
    for key in (FIRST[0], SECOND[0]):
        finish(us, key)

    def semel(region, *arguments):
        path = tmp_path / "semel.toml"
        path.write_text(f'store = "{region.server.store}"\n{region.server.config}')
        return run(*LAUNCHER, *arguments, "--config", path, "--region", region.name)

    semel(us, "retire", "--namespace", "events")
    file = tmp_path / "events.jsonl"
    file.write_text(semel(us, "export", "--namespace", "events"))
    for region in regions:
        region.server.stop()
        region.server.config = region.server.config.replace(old, new)
        assert "has moved" in semel(region, "import", file)
        region.server.start()
    assert {claim(it, key[0]).outcome for it in (us, eu) for key in (FIRST, SECOND)} == {
        pb.OUTCOME_REPLAY
    }
