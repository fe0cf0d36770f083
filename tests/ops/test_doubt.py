"""Labels, the reconciler's role, and doubt that outlasts its retention, on a running server."""

import asyncio
from hashlib import sha256
from types import SimpleNamespace

import pytest

from semel._values.keys import downstream_key
from semel.v1 import admin_pb2
from semel.v1 import idempotency_pb2 as pb
from semel_server.core.errors import StoreError
from semel_server.stores.sqlite import SqliteStore
from tests.ops.helpers import SHORT_LEASE, bearer, metric, refusal, serve
from tests.support.waiting import eventually

LABELS = {"order": "=né 42", "semel.step": "charge"}
ANA = "charge:ana"


@pytest.fixture
def site(tmp_path, closing, connect):
    callers = {
        role: {"token_sha256": [sha256(role.encode()).hexdigest()], "role": role}
        | {"namespaces": ["default"] if role == "reconciler" else "*"}
        for role in ("admin", "support", "reconciler")
    }
    namespaces = {"default": {}, "brief": {"retention": "1s"}}
    store = f"sqlite:///{tmp_path}/semel.db"
    server = closing(serve(store=store, callers=callers, namespaces=namespaces))
    apis = {role: connect(server, "", bearer(role)) for role in callers}
    brief = connect(server, "brief", bearer("admin"))
    return SimpleNamespace(ops=server.server.ops_address, brief=brief, **apis)


def finding(entry, **fields):
    named = {"scope": entry.scope, "key": entry.key, "attempt": entry.record.attempt}
    return named | {"revision": entry.revision, "reason": "asked", "operator": "bank"} | fields


def in_doubt(api, **filters):
    return eventually(lambda: api.list(in_doubt=True, **filters).entries)


def test_a_record_says_what_it_was_for(site):
    token = site.admin.doubt("k", ANA, labels=LABELS)
    sent = downstream_key("default", ANA, "k", "charge")
    (listed,) = in_doubt(site.support)
    site.admin.complete(key="k", scope=ANA, token=token)
    for record in (listed.record, site.admin.lookup(key="k", scope=ANA)):
        assert (record.labels, record.downstream_key) == (LABELS, sent)
    site.admin.start(key="no step", http=True)
    assert site.admin.lookup(key="no step").downstream_key == ""


def test_labels_past_their_limits_are_refused_and_not_quoted(site):
    most = {f"{prefix}{n}": "é" * 256 for prefix in ("", "semel.") for n in range(8)}
    site.admin.start(key="fits", labels=most)
    for labels, cause in [
        (most | {"secret": ""}, "8 labels at most, not 9"),
        (most | {"semel.secret": ""}, 'start with "semel."'),
        ({"a": "secret" * 43}, "256 characters, not 258"),
        ({"a": "secret\n"}, "no control characters"),
        ({"a secret": ""}, "name must be 1 to 64"),
    ]:
        message = str(refusal(site.admin.claim, key="k", fingerprint="f", labels=labels))
        assert cause in message
        assert "secret" not in message
    assert site.admin.lookup(key="k").state == pb.STATE_ABSENT


def test_list_filters_by_operation_label_and_time(site):
    for key, scope, batch in [("a", ANA, "1"), ("b", ANA, "2"), ("c", "refund:ana", "2")]:
        site.admin.hold(key, scope=scope, labels={"batch": batch, "desk": "eu"})
    middle = site.admin.history(key="b", scope=ANA).entry.since
    for filters, keys in [
        ({"labels": {"batch": "2", "desk": "eu"}}, "bc"),
        ({"labels": {"batch": "2"}, "operation": "charge"}, "b"),
        ({"labels": {"batch": ""}}, ""),
        ({"since_from": middle}, "bc"),
        ({"since_until": middle}, "a"),
    ]:
        listed = site.reconciler.list(held=True, **filters).entries
        assert "".join(sorted(entry.key for entry in listed)) == keys


@pytest.mark.parametrize("oldest_first", [False, True])
def test_pages_of_large_checkpoints_stay_within_a_reply(site, oldest_first):
    keys, data = [str(n) for n in range(70)], bytes(64 << 10)
    for key in keys:
        token = site.admin.start(key=key)
        site.admin.renew(key=key, token=token, checkpoint={"sequence": 1, "data": data})
        site.admin.fail(key=key, token=token, kind=pb.FAILURE_KIND_UNKNOWN)
    asked = {"in_doubt": True, "with_checkpoints": True, "oldest_first": oldest_first}
    first = site.reconciler.list(**asked)
    entries = [
        *first.entries,
        *site.reconciler.list(page_token=first.next_page_token, **asked).entries,
    ]
    assert sorted(entry.key for entry in entries) == sorted(keys)
    assert {entry.record.checkpoint.data for entry in entries} == {data}
    assert refusal(site.support.list, **asked).reason == "PERMISSION_DENIED"


def test_a_reconciler_may_only_list_and_resolve_doubt(site):
    site.admin.finish("done", b"secret")
    api, why = site.reconciler, {"reason": "why"}
    for call, fields in [
        (api.list, {}),
        (api.list, {"state": pb.STATE_COMPLETED}),
        (api.list, {"in_doubt": True, "namespace": "brief"}),
        (api.history, {"key": "done"}),
        (api.lookup, {"key": "done"}),
        (api.claim, {"key": "done", "fingerprint": "f"}),
        (api.correct, {"key": "done", "result": {}, **why}),
        (api.redact, {"key": "done", **why}),
        (api.erase, {"account": "ana", **why}),
    ]:
        assert refusal(call, **fields).reason == "PERMISSION_DENIED"
    probe = {"key": "done", "attempt": 1, "not_run": True, "revision": "0", **why}
    (answer,) = api.resolve_many(resolutions=[probe]).resolutions
    assert answer.current.record.state == pb.STATE_COMPLETED
    assert not answer.current.record.HasField("result")


def test_the_second_of_two_reconcilers_learns_who_resolved_the_key_and_how(site):
    gauge = "semel_reconciler_last_call_timestamp_seconds"
    site.admin.hold("k")
    site.support.list(in_doubt=True)
    assert metric(site.ops, gauge) is None
    (entry,) = in_doubt(site.reconciler)
    assert metric(site.ops, gauge, namespace="default")
    site.reconciler.resolve(**finding(entry, result={"body": b"charged"}))
    (second,) = site.reconciler.resolve_many(resolutions=[finding(entry, not_run=True)]).resolutions
    event, runs = second.current.resolved, second.current.runs
    assert (second.error.reason, event.who) == ("RECORD_CHANGED", "reconciler (bank)")
    assert (event.action, event.source) == (admin_pb2.ACTION_RESOLVED_WITH_RESULT, runs.source)
    assert (runs.at_least, runs.at_most, runs.source) == (1, 1, pb.SOURCE_RECONCILED)
    assert site.admin.claim(key="k", fingerprint="f").result.body == b"charged"


def test_a_reconciler_cannot_free_a_key_whose_owner_came_back_while_it_asked(site):
    token = site.admin.start(key="k", lease=SHORT_LEASE)
    (entry,) = in_doubt(site.reconciler)
    site.admin.renew(key="k", token=token)
    site.admin.fail(key="k", token=token, kind=pb.FAILURE_KIND_UNKNOWN)
    free = finding(entry, not_run=True)
    assert refusal(site.reconciler.resolve, **free).reason == "RECORD_CHANGED"
    assert "revision is required" in str(
        refusal(site.reconciler.resolve, **free | {"revision": ""})
    )


def test_only_an_operator_may_free_a_key_whose_owner_reported_late(site):
    late = site.admin.start(key="k", lease=SHORT_LEASE)
    token = eventually(lambda: site.admin.claim(key="k", fingerprint="f").token)
    site.admin.fail(key="k", token=token, kind=pb.FAILURE_KIND_UNKNOWN)
    refusal(site.admin.complete, key="k", token=late)
    free = finding(in_doubt(site.reconciler)[0], not_run=True)
    assert refusal(site.reconciler.resolve, **free).reason == "WORK_RAN"
    assert refusal(site.admin.resolve, **free, reconciler=True).reason == "WORK_RAN"
    assert not site.admin.resolve(**free).entry.in_doubt


def test_a_finding_about_another_payload_is_refused(site):
    site.admin.hold("k")
    found = finding(in_doubt(site.reconciler)[0], result={})
    assert refusal(site.reconciler.resolve, **found, fingerprint="g").reason == "RECORD_CHANGED"
    site.reconciler.resolve(**found, fingerprint="f")


def test_a_result_that_the_server_kept_comes_before_a_finding(site, monkeypatch):
    token = site.admin.start(key="k", lease=SHORT_LEASE)
    (entry,) = in_doubt(site.reconciler)

    async def never(*_):
        await asyncio.sleep(0.05)

    async def refuse(*_, **__):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        # Without its own tries, the kept result lands only if the finding brings it along.
        patch.setattr("semel_server.service.kept_endings.KeptEndings._try", never)
        with monkeypatch.context() as outage:
            outage.setattr(SqliteStore, "write", refuse)
            refusal(site.admin.complete, key="k", token=token, result={"body": b"charged"})

        def free():
            reason = refusal(site.reconciler.resolve, **finding(entry, not_run=True)).reason
            return reason != "STORE_UNAVAILABLE" and reason

        assert eventually(free) == "RECORD_CHANGED"
    assert site.admin.lookup(key="k").result.body == b"charged"


def test_doubt_is_held_when_its_retention_ends_and_runs_once_resolved(site):
    api = site.brief
    tokens = {key: api.start(key=key, labels=LABELS) for key in ("clean", "timed out")}
    for key, kind in zip(tokens, ("RETRYABLE", "UNKNOWN"), strict=True):
        api.renew(key=key, token=tokens[key], checkpoint={"sequence": 1, "data": b"step"})
        api.fail(key=key, token=tokens[key], kind=f"FAILURE_KIND_{kind}")
    (entry,) = eventually(lambda: api.list(held=True).entries)
    assert (entry.key, entry.record.labels) == ("timed out", LABELS)
    assert entry.record.HasField("forgotten_at")
    assert api.claim(key="timed out", fingerprint="f").outcome == pb.OUTCOME_HELD
    held = {"namespace": "brief", "state": "held"}
    eventually(lambda: metric(site.ops, "idempotency_open_records", **held))
    assert len(api.history(key="timed out").events) == 2
    api.resolve(**finding(entry, not_run=True))
    for key in tokens:
        grant = api.claim(key=key, fingerprint="f")
        assert (grant.outcome, grant.checkpoint.data) == (pb.OUTCOME_ACQUIRED, b"step")


def test_what_an_owner_sends_after_an_erasure_stays_erased(site):
    api = site.admin
    lapsed = api.start(key="lapsed", scope=ANA, lease=SHORT_LEASE, labels=LABELS)
    in_doubt(api)
    live = api.start(key="live", scope=ANA)
    assert api.erase(account="ana", reason="asked").matched == 2
    for key, token in (("lapsed", lapsed), ("live", live)):
        for _ in range(2):
            api.complete(key=key, scope=ANA, token=token, result={"code": 201, "body": b"secret"})
        record = api.lookup(key=key, scope=ANA)
        assert (record.result, record.labels) == (pb.Result(code=201, omitted=True), {})
