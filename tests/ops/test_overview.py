"""What AdminService tells a console: who is asking, the held queue, accounts and second runs."""

import pytest

from semel.v1 import admin_pb2
from semel.v1 import idempotency_pb2 as pb
from tests.ops.helpers import new_key, refusal, serve
from tests.support.waiting import eventually

RECEIPT = {"on_unknown": pb.ON_UNKNOWN_RECONCILE, "has_receipt": True}


@pytest.fixture
def api(tmp_path, closing, connect):
    return connect(closing(serve(store=f"sqlite:///{tmp_path}/semel.db")))


def pages(api, **request):
    found = [api.list(**request)]
    while found[-1].next_page_token:
        found.append(api.list(**request, page_token=found[-1].next_page_token))
    return found


def test_namespaces_says_who_asks_and_how_the_store_is(api):
    answer = api.namespaces()
    assert (answer.caller, answer.role, answer.authenticated) == ("anonymous", "admin", False)
    assert [it.store for it in answer.namespaces] == [admin_pb2.StoreHealth(name="main", up=True)]


def test_the_held_queue_comes_oldest_first_in_pages(api):
    keys = [f"k{number}" for number in range(25)]
    for number, key in enumerate(keys):
        api.hold(key, scope=f"{'charge' if number % 2 else 'refund'}:{number % 5}")
    api.doubt("settled by a retry", **RECEIPT)
    api.start(key="running")
    found = pages(api, held=True, oldest_first=True, page_size=10)
    assert [entry.key for page in found for entry in page.entries] == keys
    assert [(page.total, page.progress) for page in found] == [(25, 0.4), (25, 0.8), (25, 1)]
    (narrowed,) = pages(api, held=True, oldest_first=True, operation="charge", account="3")
    assert [(e.key, e.operation, e.account) for e in narrowed.entries] == [
        ("k3", "charge", "3"),
        ("k13", "charge", "3"),
        ("k23", "charge", "3"),
    ]
    stats = api.stats()
    assert (stats.held.count, stats.in_doubt.count) == (25, 26)
    assert refusal(api.list, oldest_first=True).reason == "INVALID_ARGUMENT"


def test_an_account_is_found_as_each_helper_spells_it(api):
    theirs = {"charge:shop 1:é", "http:shop%201:%C3%A9", "http:shop%201%3A%C3%A9"}
    for scope in [*theirs, "charge:shop 1", "shop 1:é"]:
        api.finish("k", scope=scope)
    assert {entry.scope for entry in api.list(account="shop 1:é").entries} == theirs


def test_payloads_come_only_when_asked_for(api):
    api.finish("k", b"secret")
    hidden = api.history(key="k", without_payloads=True)
    assert (hidden.payloads_withheld, hidden.entry.body_bytes) == (True, 6)
    assert b"secret" not in hidden.SerializeToString()


def test_history_says_whether_the_work_may_have_run_twice(api):
    api.fail(key="failed", token=api.start(key="failed"), kind=pb.FAILURE_KIND_RETRYABLE)
    api.doubt("unknown")
    api.doubt("cleared")
    api.resolve(key="cleared", attempt=1, not_run=True, reason="checked")
    for key in ("once", "failed", "unknown", "cleared"):
        api.finish(key)
    api.doubt("receipt", **RECEIPT)
    api.complete(key="receipt", token=api.start(key="receipt", **RECEIPT))
    api.run_twice("twice")
    expected = dict.fromkeys(["once", "failed", "cleared", "receipt"], admin_pb2.RERUN_NO)
    expected |= {"unknown": admin_pb2.RERUN_POSSIBLE, "twice": admin_pb2.RERUN_REPORTED}
    assert {key: api.history(key=key).rerun for key in expected} == expected


def test_a_store_that_went_back_shows_its_finding(database, postgres, closing, connect):
    api = connect(closing(serve(store=database)))
    api.finish("k")
    postgres.sql("DELETE FROM semel_marks", url=database)
    eventually(lambda: refusal(api.claim, key=new_key(), fingerprint="f"), ignoring=AssertionError)
    finding = eventually(lambda: (it := api.namespaces().namespaces[0].store.finding).kind and it)
    assert (finding.kind, finding.found_at.seconds > 0) == ("lost_writes", True)
