"""Correcting a result, erasing an account, and resolving many keys, through the command line."""

import csv
import json
import re
from functools import partial
from hashlib import sha256

import pytest

from semel.v1 import admin_pb2
from semel.v1 import idempotency_pb2 as pb
from semel_server.cli.remote import AdminConnection
from semel_server.service.admin import paging
from tests.ops.helpers import Api, bearer, refusal, serve
from tests.ops.howto import blocks, shell

RECONCILE = {"fingerprint": "f", "on_unknown": pb.ON_UNKNOWN_RECONCILE}
WHY = ["--reason", "ticket 7", "--operator", "alice"]


@pytest.fixture
def api(tmp_path, closing, connect, monkeypatch):
    callers = {
        role: {"token_sha256": [sha256(role.encode()).hexdigest()], "namespaces": "*", "role": role}
        for role in ("admin", "support")
    }
    server = closing(serve(store=f"sqlite:///{tmp_path}/semel.db", callers=callers))
    monkeypatch.setenv("SEMEL_ADDRESS", server.address)
    monkeypatch.setenv("SEMEL_TOKEN", "admin")
    return connect(server, "", bearer("admin"))


def last_event(api, key, scope=""):
    event = api.history(key=key, scope=scope).events[-1]
    return admin_pb2.Action.Name(event.action), event.who, event.reason


def with_checkpoint(api, key, scope):
    token = api.start(key=key, scope=scope, attempt_id="a" * 16)
    api.renew(key=key, scope=scope, token=token, checkpoint={"sequence": 1, "data": b"secret"})
    return token


def test_correct_replaces_the_result_and_nothing_else(api, semel):
    api.finish("k", b"wrong")
    before = api.lookup(key="k")
    assert semel("correct", "k", "--result", "right", "--code", 200, "--raw", *WHY).status == 0
    replay = api.claim(key="k", fingerprint="f")
    assert (replay.result, replay.attempt) == (pb.Result(code=200, body=b"right"), 1)
    assert replay.expires_at == before.expires_at
    assert api.claim(key="k", fingerprint="other").outcome == pb.OUTCOME_MISMATCH
    assert last_event(api, "k") == ("ACTION_CORRECTED", "admin (alice)", "ticket 7")


def test_only_a_finished_key_is_corrected(api, semel):
    api.hold("held")
    for key in ("held", "unused"):
        assert "NOT_FINISHED" in semel("correct", key, "--result", "x", *WHY).err


def test_a_key_that_finishes_after_the_check_is_not_corrected(api, semel, monkeypatch):
    token, call = api.claim(key="k", fingerprint="f").token, AdminConnection.call

    def finish_after_the_check(admin, method, request):
        reply = call(admin, method, request)
        if method == "History":
            api.complete(key="k", token=token, result={"body": b"1"})
        return reply

    monkeypatch.setattr(AdminConnection, "call", finish_after_the_check)
    assert "RECORD_CHANGED" in semel("correct", "k", "--result", "not JSON", *WHY).err
    assert api.lookup(key="k").result.body == b"1"


def test_a_record_that_changed_since_it_was_shown_is_left_alone(api, semel):
    api.finish("k", b"first")
    shown = api.history(key="k").entry.revision
    assert shown in semel("lookup", "k").out
    assert semel("correct", "k", "--result", '"second"', "--revision", shown, *WHY).status == 0
    for command in (["correct", "k", "--result", "3"], ["redact", "k"]):
        assert "RECORD_CHANGED" in semel(*command, "--revision", shown, *WHY).err
    assert api.lookup(key="k").result.body == b'"second"'


def test_a_late_result_changes_the_revision_at_the_same_attempt(api):
    late = api.doubt("k")
    api.doubt("k")
    shown = api.history(key="k").entry.revision
    refusal(api.complete, key="k", token=late)
    stale = refusal(api.resolve, key="k", attempt=2, not_run=True, reason="r", revision=shown)
    assert stale.reason == "RECORD_CHANGED"


def test_an_http_record_needs_its_status_and_type(api, semel):
    api.hold("k", http=True)
    assert "--code=STATUS --header='Content-Type:" in semel("lookup", "k").out
    resolve = ["resolve", "k", "--attempt", 1, "--result", "{}", *WHY]
    typed = ["--header", "Content-Type: application/json"]
    for incomplete in ([], ["--code", 201], typed):
        assert "a code from 200 to 599" in semel(*resolve, *incomplete, "--raw").err
    assert "a status of 200 to 599" in semel(*resolve, *typed).err
    assert "Content-Length" in semel(*resolve, "--code", 201, "--header", "Content-Length: 9").err
    assert semel(*resolve, "--code", 201, *typed).status == 0
    assert "a status of 200 to 599" in semel("correct", "k", "--result", "{}", *WHY).err
    assert api.claim(key="k", fingerprint="f").result.code == 201


def test_erase_covers_every_operation_and_state_and_no_other_account(api, semel, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_ROWS", 1)
    api.finish_many([f"filler {number}" for number in range(4500)], scope="charge:bo")
    theirs = ["charge:ana b", "refund:ana b", "http:ana%20b"]
    others = ["charge:ana", "charge:ana b2", "ana b", "charge:x:ana b"]
    for scope in theirs + others:
        api.finish("done", b"secret", scope)
    api.hold("held", scope=theirs[0], message="secret")
    erase = ["erase", "--account", "ana b", *WHY]

    assert "Would erase the data in 4 of 4" in semel(*erase, "--dry-run").out
    assert api.lookup(key="done", scope=theirs[0]).result.body == b"secret"

    assert "Erased the data in 4 of 4" in semel(*erase).out
    for scope in theirs:
        replay = api.claim(key="done", scope=scope, fingerprint="f")
        assert replay.result == pb.Result(code=201, omitted=True)
        assert last_event(api, "done", scope) == ("ACTION_ERASED", "admin (alice)", "ticket 7")
    held = api.lookup(key="held", scope=theirs[0])
    assert (held.held, held.message) == (True, "")
    assert {api.lookup(key="done", scope=scope).result.body for scope in others} == {b"secret"}
    assert json.loads(semel(*erase, "--json").out)["erased"] == 0
    assert "in 1 of 1" in semel("erase", "--scope", "ana b", *WHY).out


def test_erase_fails_while_another_namespace_has_the_account(tmp_path, closing, connect, semel):
    namespaces = {"default": {}, "orders": {}, "unused": {}}
    server = closing(serve(store=f"sqlite:///{tmp_path}/semel.db", namespaces=namespaces))
    orders = connect(server, "orders")
    orders.finish("k", b"secret", "ship:ana")
    erase = ["erase", "--account", "ana", "--address", server.address, *WHY]

    left = semel(*erase)
    assert (left.status, "--namespace orders" in left.err, "unused" in left.err) == (1, True, False)
    assert orders.lookup(key="k", scope="ship:ana").result.body == b"secret"
    assert semel(*erase, "--namespace", "orders").status == 0
    done = semel(*erase)
    assert (done.status, done.err) == (0, "")


def test_a_record_that_lost_its_checkpoint_waits_for_an_operator(api, semel):
    named = {"key": "k", "scope": "ship:ana"}
    api.fail(**named, token=with_checkpoint(api, **named), kind=pb.FAILURE_KIND_RETRYABLE)
    assert "held until resolved: 1" in semel("erase", "--account", "ana", *WHY).out
    assert b"secret" not in api.history(**named).SerializeToString()
    for claim in ({"fingerprint": "f"}, RECONCILE, RECONCILE | {"has_receipt": True}):
        assert api.claim(**named, **claim).outcome == pb.OUTCOME_HELD
    api.resolve(**named, attempt=1, not_run=True, reason="undone by hand")
    assert api.claim(**named, fingerprint="f").attempt == 2


def test_an_attempt_in_progress_may_finish_and_erase_says_so(api, semel):
    named = {"key": "k", "scope": "ship:ana"}
    token = with_checkpoint(api, **named)
    done = semel("erase", "--account", "ana", *WHY)
    assert (done.status, "Still in progress: 1" in done.out) == (0, True)
    resent = api.claim(**named, fingerprint="f", attempt_id="a" * 16)
    assert resent.outcome == pb.OUTCOME_IN_PROGRESS
    api.complete(**named, token=token, result=pb.Result(body=b"secret"))
    assert api.lookup(**named).result == pb.Result(omitted=True)


def test_a_change_to_a_record_with_a_receipt_says_what_is_left(api, semel):
    named = {"key": "it's", "scope": "pay:ana"}
    api.complete(**named, token=api.start(**named, **RECONCILE, has_receipt=True))
    api.finish("plain", scope="pay:bo")
    call = "semel.receipts.erase(db, namespace='default', "
    for command in (["correct", "--result", "1"], ["redact"]):
        told = semel(*command, "it's", "--scope", "pay:ana", *WHY).err
        assert f"""{call}scope='pay:ana', key="it's")""" in told
        assert semel(*command, "plain", "--scope", "pay:bo", *WHY).err == ""
    assert f"{call}account='ana')" in semel("erase", "--account", "ana", *WHY).err
    assert semel("erase", "--account", "bo", *WHY).err == ""


def test_resolve_takes_many_keys_and_a_dry_run_changes_nothing(api, semel):
    for key in "ab":
        api.hold(key)
    api.finish("c")
    command = ["resolve", "a", "b", "c", "--attempt", 1, "--not-run", *WHY]
    dry = semel(*command, "--dry-run")
    assert (dry.status, "2 of 3 would be resolved" in dry.out) == (1, True)
    assert api.lookup(key="a").held
    real = json.loads(semel(*command, "--json").out)
    assert [it.get("error", {}).get("reason") for it in real] == [None, None, "NOT_IN_DOUBT"]
    assert last_event(api, "b") == ("ACTION_RESOLVED_AS_NOT_RUN", "admin (alice)", "ticket 7")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_resolve_takes_a_listing_and_spares_what_changed_since(api, semel, tmp_path, encoding):
    for number in range(260):
        api.hold(f"k{number}", scope=f"charge:{number}")
    listing = tmp_path / "held.json"
    listing.write_text(semel("list", "--state", "held", "--limit", 300, "--json").out, encoding)
    api.doubt("k7", scope="charge:7", on_unknown=pb.ON_UNKNOWN_RECONCILE)
    assert "259 of 260 resolved" in semel("resolve", "--from", listing, "--not-run", *WHY).out
    assert [entry.key for entry in api.list(held=True).entries] == ["k7"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["resolve", "a", "b", "--attempt", 1, "--result", "x"], "one key's result"),
        (["resolve", "a", "--not-run"], "--attempt"),
        (["resolve", "--from", __file__, "--not-run"], "semel list --json"),
        (["correct", "a"], "give one of"),
        (["erase"], "give one of"),
        (["erase", "--account", ""], "give one of"),
    ],
)
def test_mistakes(api, semel, arguments, cause):
    done = semel(*arguments, *WHY)
    assert (done.status, cause in done.err) == (1, True)


def test_support_sees_the_story_and_no_payload(api, semel, monkeypatch):
    result = pb.Result(code=201, body=b"secret", headers=[{"name": "a", "value": "secret"}])
    api.complete(key="k", token=api.start(key="k"), result=result)
    with_checkpoint(api, "k", "ship:ana")
    monkeypatch.setenv("SEMEL_TOKEN", "support")
    shown = semel("lookup", "k").out
    assert ("completed" in shown, "not shown to your role" in shown) == (True, True)
    assert "secret" not in shown
    support = Api(api.channel, metadata=bearer("support"))
    for scope in ("", "ship:ana"):
        assert b"secret" not in support.history(key="k", scope=scope).SerializeToString()
    assert "PERMISSION_DENIED" in semel("redact", "k", *WHY).err


@pytest.mark.extended
def test_the_how_to(api, tmp_path):
    look, correct, try_erase, erase, save, try_resolve, resolve = blocks("correct-and-erase.md")
    named = {"key": "order 1", "scope": "shop:ana"}
    api.finish(**named)
    api.hold("held")
    run = partial(shell, directory=tmp_path, KEY="order 1", SCOPE="shop:ana", ACCOUNT="ana")
    run(correct, REVISION=re.search(r"Revision +(\w+)", run(look))[1])
    run(try_erase + save)
    sheet = tmp_path / "held.csv"
    names, row = csv.reader(sheet.read_text("utf-8-sig").splitlines())
    row[names.index("outcome")] = "nothing_happened"
    with sheet.open("w", newline="") as file:
        csv.writer(file).writerows([names, row])
    run(try_resolve)
    assert api.lookup(**named).result.body == b'{"total": 12}'
    assert api.lookup(key="held").held
    run(erase + resolve)
    assert api.lookup(**named).result.omitted
    assert api.claim(key="held", fingerprint="f").attempt == 2
