"""AdminService on every backend. Each test has a namespace to itself."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from semel.v1 import admin_pb2
from semel.v1 import idempotency_pb2 as pb
from semel_server.core.record import record_id
from semel_server.service.admin import paging
from semel_server.stores.base import Write
from tests.conftest import EVERY_BACKEND, SHARDED
from tests.ops.helpers import SHORT_LEASE, Api, metric, refusal, serve
from tests.support.waiting import eventually

NAMES = [f"n{number}" for number in range(24)]


@pytest.fixture(scope="module", params=EVERY_BACKEND)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def server_settings(backend):
    # Three shards do not meet where the slices of a scan do.
    each = {"shards": 3} if backend in SHARDED else {}
    return {"namespaces": dict.fromkeys(NAMES, each) | {"brief": each | {"retention": "1s"}}}


@pytest.fixture(scope="module")
def unused(grpc_server):
    return iter(NAMES)


@pytest.fixture
def api(grpc_channel, unused):
    return Api(grpc_channel, next(unused))


def pages(api, **filters):
    token = ""
    while True:
        page = api.list(page_token=token, **filters)
        yield page
        if not (token := page.next_page_token):
            return


def keys(api, **filters):
    return sorted(entry.key for page in pages(api, **filters) for entry in page.entries)


def actions(api, key):
    return [(admin_pb2.Action.Name(e.action)[7:], e.attempt) for e in api.history(key=key).events]


def one_of_each(api):
    api.finish("completed")
    api.start(key="started", lease=timedelta(hours=1))
    api.doubt("unknown")
    api.hold("held")
    api.start(key="lapsed", lease=SHORT_LEASE)
    api.fail(key="final", token=api.start(key="final"), kind=pb.FAILURE_KIND_FINAL)
    api.doubt("still doubtful")
    for key in ("retryable", "still doubtful"):
        api.fail(key=key, token=api.start(key=key), kind=pb.FAILURE_KIND_RETRYABLE)
    eventually(lambda: api.lookup(key="lapsed").state == pb.STATE_UNKNOWN)


def test_list_filters_by_state(api):
    one_of_each(api)
    assert len(keys(api)) == 8
    assert keys(api, state=pb.STATE_COMPLETED) == ["completed"]
    assert keys(api, state=pb.STATE_STARTED) == ["started"]
    assert keys(api, state=pb.STATE_UNKNOWN) == ["held", "lapsed", "unknown"]
    assert keys(api, state=pb.STATE_FAILED) == ["final", "retryable", "still doubtful"]
    assert keys(api, in_doubt=True) == ["held", "lapsed", "still doubtful", "unknown"]
    assert keys(api, held=True) == ["held"]


def test_stats_and_gauges_count_the_same_records(api, grpc_server):
    one_of_each(api)
    stats = api.stats()
    assert (stats.completed, stats.failed, stats.estimated, stats.partial) == (1, 3, False, False)
    assert (stats.in_progress.count, stats.in_doubt.count, stats.held.count) == (1, 4, 1)
    assert stats.held.oldest.ToTimedelta() > timedelta()
    ops = grpc_server.server.ops_address
    where = {"namespace": api.namespace}
    eventually(lambda: metric(ops, "idempotency_open_records", state="in_doubt", **where) == 4)
    assert metric(ops, "idempotency_open_records", state="held", **where) == 1
    assert metric(ops, "idempotency_open_record_age_seconds", state="held", **where) > 0


def test_the_oldest_record_is_the_oldest_whichever_is_read_first(api):
    by_id = sorted(map(str, range(64)), key=lambda key: record_id(api.namespace, "", key))
    api.doubt(by_id[0])
    api.hold(by_id[-1])
    began = {entry.key: entry.since.ToDatetime() for page in pages(api) for entry in page.entries}
    stats = api.stats()
    gap = stats.in_doubt.oldest.ToTimedelta() - stats.held.oldest.ToTimedelta()
    assert gap == began[by_id[-1]] - began[by_id[0]]


def test_age_counts_from_the_grant_and_not_from_a_renewal(api):
    token = api.start(key="long")
    eventually(lambda: keys(api, older_than=timedelta(seconds=0.3)))
    api.renew(key="long", token=token)
    assert keys(api, older_than=timedelta(seconds=0.3), newer_than=timedelta(hours=1)) == ["long"]
    assert keys(api, newer_than=timedelta(seconds=0.3)) == []
    assert keys(api, older_than=timedelta(hours=1)) == []


def test_a_key_is_found_across_scopes_and_by_its_hash(api):
    for key, scope in itertools.product(["k", "other"], ["", "alice", "bob"]):
        api.finish(key, scope=scope)
    page = api.list(key="k")
    assert sorted(entry.scope for entry in page.entries) == ["", "alice", "bob"]
    assert page.rows_read == 3
    assert api.list(key_hash=page.entries[0].key_hash.upper()).entries == page.entries
    assert [entry.scope for entry in api.list(key="k", scope="").entries] == [""]


def test_pages_give_each_record_once(api):
    made = sorted(f"k{number}" for number in range(60))
    api.finish_many(made)
    assert keys(api, page_size=7) == made
    assert [len(page.entries) for page in pages(api, page_size=30)] == [30, 30]


def test_a_large_namespace_is_read_in_bounded_pages_and_sampled(api, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_ROWS", 1000)
    api.finish_many([f"k{number}" for number in range(6000)])
    api.finish("needle", scope="rare")
    api.hold("held")
    found = list(pages(api, scope="rare"))
    assert [entry.key for page in found for entry in page.entries] == ["needle"]
    assert sum(page.rows_read for page in found) == 6002
    assert max(page.rows_read for page in found) <= 1500
    assert api.list(held=True).rows_read == 1
    stats = api.stats()
    assert stats.estimated
    assert stats.completed == pytest.approx(6000, rel=0.05)
    assert stats.held.count == 1


def test_scans_never_overlap(api, grpc_server, monkeypatch):
    link = grpc_server.server.routes[api.namespace].links[0]
    scan, running, seen = link.scan, [], []

    async def watched(*args, **options):
        running.append(None)
        seen.append(len(running))
        try:
            await asyncio.sleep(0)
            return await scan(*args, **options)
        finally:
            running.pop()

    monkeypatch.setattr(link, "scan", watched)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: call(), [api.stats, api.list, api.stats, api.list]))
    assert set(seen) == {1}


def test_replies_hold_no_secrets_and_listings_no_payloads(api):
    attempt_ids = ["first-attempt-id-0123", "second-attempt-id-0123"]
    tokens = [api.doubt("k", attempt_id=attempt_ids[0]), api.finish("done", b"the body")]
    tokens.append(api.start(key="k", attempt_id=attempt_ids[1]))
    api.renew(key="k", token=tokens[-1], checkpoint={"sequence": 1, "data": b"the checkpoint"})
    listed = api.list().SerializeToString()
    histories = b"".join(api.history(key=key).SerializeToString() for key in ("k", "done"))
    for secret in tokens + attempt_ids:
        assert secret.encode() not in listed + histories
    for payload in (b"the body", b"the checkpoint"):
        assert payload in histories
        assert payload not in listed


def test_a_corrupt_record_does_not_break_a_listing(api, grpc_server):
    api.finish("good")
    bad = record_id(api.namespace, "", "bad")
    link = grpc_server.server.routes[api.namespace].shard_of(bad).engine.link
    grpc_server.call(link.write([Write(bad, 0, b"rubbish", 2**52, True)], link.now()))
    page = api.list()
    assert ([entry.key for entry in page.entries], page.corrupt_ids) == (["good"], [bad.hex()])
    assert (api.stats().completed, api.stats().corrupt) == (1, 1)
    assert refusal(api.history, key="bad").reason == "CORRUPT_RECORD"


def test_history_shows_that_work_ran_twice(api):
    api.run_twice("k")
    assert actions(api, "k") == [
        ("GRANTED", 1),
        ("TAKEN_OVER", 2),
        ("COMPLETED", 2),
        ("LATE_COMPLETE_REFUSED", 1),
    ]
    assert api.history(key="unused").entry.record.state == pb.STATE_ABSENT


def test_an_expired_record_shows_nothing_of_its_result(grpc_channel):
    api = Api(grpc_channel, "brief")
    api.finish("k", b"the body")
    eventually(lambda: keys(api, state=pb.STATE_EXPIRED))
    assert not api.history(key="k").entry.record.HasField("result")
    assert api.stats().expired == 1


def test_resolve_with_a_result_makes_it_replay_and_keeps_who_and_why(api):
    token = api.hold("k")
    finding = {"key": "k", "attempt": 1, "reason": "the provider has it", "operator": "Zoë"}
    assert (
        api.resolve(**finding, result={"body": b"found"}).entry.record.state == pb.STATE_COMPLETED
    )
    assert refusal(api.complete, key="k", token=token).reason == "LEASE_LOST"
    assert refusal(api.resolve, **finding, result={"body": b"other"}).reason == "NOT_IN_DOUBT"
    assert api.claim(key="k", fingerprint="f").result.body == b"found"
    event = api.history(key="k").events[2]
    assert (event.who, event.reason) == ("anonymous (Zoë)", "the provider has it")


def test_resolve_as_not_run_frees_the_key_without_doubt(api):
    api.hold("k")
    api.resolve(key="k", attempt=1, not_run=True, reason="the provider has nothing")
    grant = api.claim(key="k", fingerprint="f")
    assert (grant.outcome, grant.attempt, grant.previous_unknown) == (pb.OUTCOME_ACQUIRED, 2, False)


def test_a_resolve_for_attempt_1_is_refused_after_attempt_2_went_unknown(api):
    api.hold("k")
    finding = {"key": "k", "attempt": 1, "not_run": True, "reason": "nothing happened"}
    api.resolve(**finding)
    api.hold("k")
    error = refusal(api.resolve, **finding)
    assert error.reason == "NOT_IN_DOUBT"
    assert "unknown at attempt 2" in str(error)
    assert api.claim(key="k", fingerprint="f").outcome == pb.OUTCOME_HELD


def test_only_doubt_can_be_resolved_and_only_results_redacted(api):
    one_of_each(api)
    for key in ("completed", "final", "started", "retryable", "unused"):
        error = refusal(api.resolve, key=key, attempt=1, not_run=True, reason="why")
        assert error.reason == "NOT_IN_DOUBT"
    for key in ("started", "held", "retryable", "unused"):
        assert refusal(api.redact, key=key, reason="why").reason == "NOT_FINISHED"


def test_redact_leaves_the_key_finished(api):
    api.finish("k", b"personal")
    api.redact(key="k", reason="erasure request")
    replay = api.claim(key="k", fingerprint="f")
    assert (replay.outcome, replay.result) == (pb.OUTCOME_REPLAY, pb.Result(code=201, omitted=True))
    assert actions(api, "k")[-1] == ("REDACTED", 1)


def test_bad_requests_name_their_field(api):
    finding = {"key": "k", "attempt": 1, "not_run": True, "reason": "why"}
    for call, fields, named in [
        (api.resolve, finding | {"reason": "  "}, "reason"),
        (api.resolve, finding | {"reason": "two\nlines"}, "reason"),
        (api.resolve, finding | {"operator": "x" * 129}, "operator"),
        (api.resolve, finding | {"attempt": 0}, "attempt"),
        (api.resolve, finding | {"not_run": False}, "result or not_run"),
        (api.redact, {"key": "k"}, "reason"),
        (api.history, {}, "key"),
        (api.list, {"page_size": 1001}, "page_size"),
        (api.list, {"page_token": "zz"}, "page_token"),
        (api.list, {"key_hash": "abc"}, "key_hash"),
        (api.list, {"state": pb.STATE_ABSENT}, "state"),
        (api.list, {"older_than": timedelta(seconds=-1)}, "older_than"),
    ]:
        assert str(refusal(call, **fields)).startswith(f"INVALID_ARGUMENT: {named}")


def test_a_namespace_of_another_region_is_refused_by_name(grpc_server, tmp_path, closing, connect):
    settings = {
        "region": "us",
        "regions": {"eu": {"address": grpc_server.address}},
        "namespaces": {"payments": {"home": "eu"}},
    }
    api = connect(closing(serve(store=f"sqlite:///{tmp_path}/us.db", **settings)), "payments")
    assert api.namespaces().namespaces[0].home == "eu"
    for call in (api.list, api.stats, api.history, api.resolve, api.redact):
        assert "is region eu" in str(refusal(call))


def test_a_store_that_is_down_is_unavailable(postgres, database, make_proxy, closing, connect):
    proxy = make_proxy(postgres.address)
    server = closing(serve(store=proxy.reroute(database)))
    api, ops = connect(server), server.server.ops_address
    eventually(lambda: metric(ops, "idempotency_open_records") == 0)
    proxy.cut()
    for call in (api.list, api.stats, lambda: api.history(key="k")):
        assert refusal(call).reason == "STORE_UNAVAILABLE"
    eventually(lambda: metric(ops, "semel_store_up") == 0)
    eventually(lambda: metric(ops, "idempotency_open_records") is None)
