"""The last release's server beside this one, on one database and one Redis, as in a rollout."""

from types import SimpleNamespace

import pytest

from semel._transport.endpoint import Endpoint
from semel.v1 import idempotency_pb2 as pb
from semel.v1 import peer_pb2, peer_pb2_grpc
from tests.ops.helpers import Api, metric, new_key
from tests.support import release
from tests.support.patient import LAUNCHER
from tests.support.ports import HOST, free_port
from tests.support.server import SemelServer
from tests.support.waiting import eventually

pytestmark = pytest.mark.extended

USD = {"fingerprint": "basic-digest", "strict_fingerprint": "strict-usd"}
EUR = {"fingerprint": "basic-digest", "strict_fingerprint": "strict-eur"}
RECEIPT = {"on_unknown": pb.ON_UNKNOWN_RECONCILE, "has_receipt": True}


@pytest.fixture(scope="module")
def both(postgres, new_redis):
    storage = postgres.create_database(), new_redis()
    with (
        SemelServer(storage[0], storage[1].url, launcher=release.SECOND.launcher()) as old,
        SemelServer(storage[0], storage[1].url, launcher=LAUNCHER) as new,
        Endpoint(old.address).open() as to_old,
        Endpoint(new.address).open() as to_new,
    ):
        yield SimpleNamespace(old=Api(to_old), new=Api(to_new), redis=storage[1])


def test_the_release_reads_all_that_ordinary_traffic_writes(both):
    key = new_key()
    token = both.new.start(key=key, **USD, **RECEIPT, http=True)
    both.new.fail(key=key, token=token, kind=pb.FAILURE_KIND_RETRYABLE, unbind=True)
    token = both.new.start(key=key, **USD, **RECEIPT, http=True)
    both.new.complete(key=key, token=token, result=pb.Result(body=b"paid"))
    assert both.old.claim(key=key, fingerprint=USD["fingerprint"]).result.body == b"paid"
    assert len(both.old.history(key=key).events) == 4


def test_an_attempt_may_move_between_them(both):
    for first, second in ((both.new, both.old), (both.old, both.new)):
        key = new_key()
        second.complete(key=key, token=first.start(key=key, **USD), result=pb.Result(body=b"paid"))
        assert {api.claim(key=key, **USD).result.body for api in (first, second)} == {b"paid"}


def test_labels_and_counts_outlast_the_releases_rewrites(both):
    key = new_key()
    both.new.doubt(key, labels={"order": "42"}, observed=True)
    for api in [both.new] * 20 + [both.old] * 3:
        api.fail(key=key, token=api.start(key=key), kind=pb.FAILURE_KIND_RETRYABLE)
    both.old.finish(key)
    entry = both.new.history(key=key).entry
    assert entry.record.labels == {"order": "42"}
    assert (entry.runs.not_run, entry.runs.at_most, entry.runs.observed) == (23, 2, True)


def test_the_release_never_replays_what_was_corrected(both):
    key = new_key()
    both.old.finish(key, b"wrong")
    both.new.correct(key=key, result=pb.Result(body=b"right"), reason="a mistake")
    assert both.old.claim(key=key, fingerprint="f").result.body == b"right"


@pytest.mark.parametrize("released", ["home", "away", None])
def test_regions_replay_and_pass_on_no_fingerprint(released, postgres, redis, closing, connect):
    addresses = {name: f"{HOST}:{free_port()}" for name in ("home", "away")}
    config = '[namespaces.pay]\nhome = "home"\n' + "".join(
        f'[regions.{name}]\naddress = "{address}"\n' for name, address in addresses.items()
    )
    servers = {}
    for name, address in addresses.items():
        server = servers[name] = SemelServer(
            postgres.create_database(),
            redis.url,
            config=config,
            flags=["--region", name],
            launcher=release.SECOND.launcher() if name == released else LAUNCHER,
        )
        server.address = address
        closing(server)
    home, away = (connect(server, "pay") for server in servers.values())
    token = eventually(lambda: away.start(key="k", **USD, labels={"a": "b"}), ignoring=Exception)
    away.complete(key="k", token=token, result=pb.Result(body=b"paid"))
    for _ in range(3):
        assert away.claim(key="k", **USD).result.body == b"paid"
        assert b"digest" not in away.lookup(key="k").SerializeToString()
    assert away.claim(key="k", **EUR).outcome == pb.OUTCOME_MISMATCH
    lookup = {"lookup": {"namespace": "pay", "key": "k"}}
    request = peer_pb2.ForwardRequest(operations=[lookup], region="away")
    reply = peer_pb2_grpc.PeerServiceStub(home.channel).Forward(request, timeout=60)
    assert reply.replies[0].lookup.result.body == b"paid"
    assert not any(word in reply.SerializeToString() for word in (b"digest", b"strict"))
    if released is None:
        assert away.lookup(key="k").labels == {"a": "b"}
        assert metric(servers["away"].ops_address, "idempotency_cache_hit_total", tier="redis")
