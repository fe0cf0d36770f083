"""Resolving, correcting, redacting and erasing, each checked by what the next retry gets."""

import gzip
import json
from decimal import Decimal

import pytest

import semel
from semel.v1 import idempotency_pb2 as pb
from semel_server.service.admin.paging import PAGE_ROWS
from tests.console.helpers import TOKENS
from tests.ops.helpers import Api, new_key
from tests.support.waiting import eventually

pytestmark = pytest.mark.fast


def retry(api, key, scope=""):
    return api.claim(key=key, scope=scope, fingerprint="f")


def review(admin, key, action, **typed):
    form = admin.follow(admin.record(key), action)
    return admin.send(form, f"/{action.lower()}", **{"reason": "checked", **typed}, step="review")


def test_resolving_as_not_run_lets_the_next_retry_run(admin, api, key):
    api.hold(key)
    page = review(admin, key, "Resolve", finding="not-run", operator="Night desk")
    assert "The next retry runs the work." in page.text
    assert retry(api, key).outcome == pb.OUTCOME_HELD
    done = admin.send(page, "/resolve", step="apply")
    assert "Resolved. The next retry runs the work." in done.text
    assert "admin-team (Night desk)" in done.text and "checked" in done.text
    assert retry(api, key).outcome == pb.OUTCOME_ACQUIRED


def test_a_typed_result_replays_byte_for_byte(admin, api, key):
    api.hold(key, http=True)
    typed = '\r\n{"name": "Zoë"}\r\n'
    page = review(admin, key, "Resolve", finding="result", code=" 201 ", body=typed)
    assert "gets the stored result, with status 201" in page.text
    page = admin.send(admin.send(page, "/resolve", step="edit"), "/resolve", step="review")
    admin.send(page, "/resolve", step="apply")
    json_type = [{"name": "Content-Type", "value": "application/json"}]
    body = '\n{"name": "Zoë"}\n'.encode()
    assert retry(api, key).result == pb.Result(code=201, headers=json_type, body=body)


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ({"code": ""}, "a status of 200 to 599"),
        ({"headers": "Content-Type: application/json\nContent-Length: 9"}, "Content-Length"),
        ({"headers": "Content-Encoding: gzip"}, "uncompressed"),
        ({"code": "OK"}, "whole number"),
        ({"headers": "json"}, "must look like"),
        ({"reason": " "}, "Reason must"),
        ({"finding": ""}, "Choose what happened"),
    ],
)
def test_a_mistake_returns_the_form_with_what_was_typed(admin, api, key, typed, why):
    api.hold(key, http=True)
    good = {"finding": "result", "code": "201", "body": "[1]"}
    page = review(admin, key, "Resolve", **good | typed)
    assert page.status == 400 and why in page.text
    assert page.forms["/resolve"]["body"] == "[1]"


@pytest.mark.parametrize("steps_before", range(3))
def test_a_record_that_changes_at_any_step_is_not_resolved(admin, api, key, steps_before):
    api.hold(key, scope=(scope := f"charge:{key}"), message="to be erased")
    steps = [
        lambda page: admin.follow(page, "Resolve"),
        lambda page: admin.send(page, "/resolve", finding="not-run", reason="r", step="review"),
        lambda page: admin.send(page, "/resolve", step="apply"),
    ]
    page = admin.record(key, scope)
    for step in steps[:steps_before]:
        page = step(page)
    # This leaves the attempt and the state as they were, so only the revision can tell.
    api.erase(scope=scope, reason="asked")
    page = steps[steps_before](page)
    assert page.status == 409 and "This record has changed" in page.text
    assert api.lookup(key=key, scope=scope).held


def test_a_form_that_has_lost_its_revision_is_refused(admin, api, key):
    api.hold(key)
    page = review(admin, key, "Resolve", finding="not-run")
    target = json.loads(page.forms["/resolve"]["target"][0])
    target[4] = ""
    assert admin.send(page, "/resolve", target=json.dumps(target), step="apply").status == 400
    assert api.lookup(key=key).held


def test_resolving_many_leaves_out_those_that_changed(admin, api):
    early, late, *steady = keys = [new_key() for _ in range(4)]
    for key in keys:
        api.hold(key, scope="many")
    queue = admin.get("/held", operation="many")
    assert "No key is selected" in admin.send(queue, "/resolve").text
    api.doubt(early, scope="many", on_unknown=pb.ON_UNKNOWN_RECONCILE)
    form = admin.send(queue, "/resolve", target=queue.checkboxes)
    typed = {"reason": "all were charged", "step": "review"}
    assert admin.send(form, "/resolve", finding="result", body="one's", **typed).status == 400
    page = admin.send(form, "/resolve", finding="omitted", **typed)
    assert "Resolve 3 keys?" in page.text and f"1 key will be left out {early}" in page.text
    api.doubt(late, scope="many", on_unknown=pb.ON_UNKNOWN_RECONCILE)
    done = admin.send(page, "/resolve", step="apply")
    assert "2 of 3 keys resolved" in done.text and f"Not resolved {late}" in done.text
    assert [api.lookup(key=key, scope="many").held for key in keys] == [True, True, False, False]
    assert all(retry(api, key, "many").result.omitted for key in steady)


def test_a_correction_starts_from_the_stored_result(admin, api, key):
    kept = {"name": "semel-type", "value": "Charge"}
    stored = pb.Result(code=7, headers=[kept, {"name": "ETag", "value": "1"}], body=b"\n[1]")
    api.complete(key=key, token=api.start(key=key), result=stored)
    assert admin.follow(admin.record(key), "Correct").forms["/correct"]["body"] == "\r\n[1]"
    page = review(admin, key, "Correct", body="[2]")
    assert "The next retry gets the stored result" in page.text
    assert retry(api, key).result == stored
    assert "The result was corrected" in admin.send(page, "/correct", step="apply").text
    assert retry(api, key).result == pb.Result(code=7, headers=[kept], body=b"[2]")


def correct(admin, key, scope="", **typed):
    form = admin.follow(admin.record(key, scope), "Correct")
    page = admin.send(form, "/correct", reason="checked", step="review", **typed)
    assert "Corrected." in admin.send(page, "/correct", step="apply").text


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"Content-Type": "text/csv"}, b"a,b\r\n1,2\r\n"),
        ({"Content-Type": "text/plain"}, b"mixed\r\nline\rends\n"),
        ({"Content-Type": "image/png", "ETag": "1"}, b"\x89PNG\0"),
        ({"Content-Type": "application/json", "Content-Encoding": "gzip"}, gzip.compress(b"[1]")),
    ],
    ids=["crlf", "mixed", "binary", "gzip"],
)
def test_correcting_only_the_status_keeps_the_rest(admin, api, key, headers, body):
    headers = [{"name": name, "value": value} for name, value in headers.items()]
    stored = pb.Result(code=402, headers=headers, body=body)
    token = api.start(key=key, http=True)
    api.fail(key=key, token=token, kind="FAILURE_KIND_FINAL", result=stored)
    correct(admin, key, code="201")
    assert retry(api, key).result == pb.Result(code=201, headers=headers, body=body)


class Declined(Exception):
    pass


@pytest.fixture
def protect(server, closing):
    client = closing(semel.Client(server.address, namespace="payments", token=TOKENS["write"]))
    options = {"scope": "", "on_unknown": "hold", "final_on": Declined}
    return client.idempotent("pay", key=lambda order: order, **options)


def test_a_correction_keeps_a_functions_types(admin, protect, key):
    @protect
    def pay(order) -> dict:
        return {"id": "ch_1", "amount": Decimal("10.50"), "fee": Decimal("0.30")}

    first = pay(key)
    correct(admin, key, "pay")
    assert repr(pay(key)) == repr(first)
    correct(admin, key, "pay", body='{"id": "ch_2", "amount": "11.50", "fee": "0.30"}')
    assert pay(key) == {"id": "ch_2", "amount": Decimal("11.50"), "fee": Decimal("0.30")}


def test_a_stored_error_is_corrected_into_a_success(admin, protect, key):
    @protect
    def pay(order) -> dict:
        raise Declined

    with pytest.raises(Declined):
        pay(key)
    correct(admin, key, "pay", body='{"id": "ch_1"}', failed="")
    assert pay(key) == {"id": "ch_1"}


def test_a_function_that_returns_none_needs_no_result(admin, protect, key):
    @protect
    def pay(order) -> None:
        raise TimeoutError

    with pytest.raises(TimeoutError):
        pay(key)
    form = admin.follow(admin.record(key, "pay"), "Resolve")
    typed = {"reason": "checked", "step": "review"}
    refused = admin.send(form, "/resolve", finding="result", body="paid", **typed)
    assert refused.status == 400 and "not JSON" in refused.text
    admin.send(admin.send(form, "/resolve", finding="omitted", **typed), "/resolve", step="apply")
    assert pay(key) is None


def test_every_step_can_be_asked_for_again(admin, visit, api, key):
    api.hold(key)
    page = review(admin, key, "Resolve", finding="not-run")
    assert page.response.request.method == "GET"
    assert admin.get(str(page.url)).text == page.text
    elsewhere = visit("admin").get(str(page.url))
    assert elsewhere.status == 404 and key in elsewhere.links["Start again"]


def test_a_form_that_has_expired_leads_back_to_its_record(admin, api, key):
    api.hold(key)
    page = review(admin, key, "Resolve", finding="not-run")
    assert key in admin.send(page, "/resolve", step="apply", csrf="old").links["Start again"]
    admin.send(page, "/sign-out")
    ended = admin.send(page, "/resolve", step="apply")
    assert admin.send(ended, "/sign-in", token=TOKENS["admin"]).url.params["key"] == key
    assert api.lookup(key=key).held


def test_a_redaction_leaves_no_body(admin, api, key):
    api.finish(key)
    page = review(admin, key, "Redact")
    assert "with no body to replay" in page.text and retry(api, key).result.body
    assert "No body is kept" in admin.send(page, "/redact", step="apply").text
    assert retry(api, key).result.omitted


@pytest.mark.parametrize("action", ["Correct", "Redact"])
def test_a_result_that_has_changed_is_not_replaced(admin, api, key, action):
    api.finish(key)
    page = review(admin, key, action)
    api.correct(key=key, result=pb.Result(body=b"newer"), reason="someone else")
    assert admin.send(page, f"/{action.lower()}", step="apply").status == 409
    assert retry(api, key).result.body == b"newer"


def when_ended(admin, page):
    def ended():
        latest = admin.get(str(page.url))
        return "refresh" not in latest.response.headers and latest

    return eventually(ended)


def test_an_erasure_counts_first_and_runs_once(admin, api, key):
    mine, other = f"charge:{key}", f"charge:{key}2"
    api.finish("paid", scope=mine)
    api.finish("paid", scope=other)
    token = api.start(key="running", scope=mine, lease={"seconds": 3600})
    api.renew(key="running", scope=mine, token=token, checkpoint={"sequence": 1, "data": b"x"})
    form = admin.follow(admin.record("paid", mine), "Erase this account's data")
    counted = when_ended(admin, admin.send(form, "/erase", namespace="payments", reason="asked"))
    assert "2, of which 2 with data to erase" in counted.text and "The next retry" in counted.text
    assert "Held afterwards 1" in counted.text and retry(api, "paid", mine).result.body
    done = when_ended(admin, admin.send(counted, "/erasure"))
    assert "is erased" in done.text and "Still in progress 1. Their results will not" in done.text
    assert admin.send(counted, "/erasure").url == done.url
    assert retry(api, "paid", mine).result.omitted and retry(api, "paid", other).result.body


def test_an_erasure_is_its_own_sessions(admin, visit):
    page = admin.send(admin.get("/erase"), "/erase", namespace="payments", account="a", reason="r")
    assert "has no records here" in when_ended(admin, page).text
    assert visit("admin").get(str(page.url)).status == 404


def test_an_erasure_of_many_pages_ends_with_nobody_watching(admin, api):
    shipping = Api(api.channel, "shipping", api.metadata)
    count = PAGE_ROWS + 500
    shipping.finish_many([f"parcel-{number}" for number in range(count)], scope="ship:big")
    form = admin.get("/erase", account="big")
    counted = when_ended(admin, admin.send(form, "/erase", namespace="shipping", reason="asked"))
    assert f"{count:,}, of which {count:,} with data" in counted.text
    admin.send(counted, "/erasure")
    admin.send(counted, "/sign-out")

    def left():
        page = shipping.erase(account="big", reason="count", dry_run=True)
        rest = shipping.erase(
            account="big", reason="count", dry_run=True, page_token=page.next_page_token
        )
        return page.erased + rest.erased

    eventually(lambda: not left(), 120)
