"""What the pages that only read say."""

import gzip

import pytest

from semel.v1 import idempotency_pb2 as pb
from semel_server.core.record import key_digest
from tests.ops.helpers import SHORT_LEASE, Api, new_key, refusal
from tests.support.waiting import eventually

pytestmark = pytest.mark.fast


def keys_on(page):
    return [label for label, address in page.links.items() if address.startswith("/record?")]


def test_the_overview_counts_and_the_queue_opens_where_keys_wait(admin, api):
    assert "No key is waiting" in admin.get("/").text
    assert "Nothing is waiting" in admin.get("/held").text
    shipping = Api(api.channel, "shipping", api.metadata)
    shipping.start(key="running", lease={"seconds": 3600})
    shipping.doubt("doubted")
    shipping.hold("held")
    overview = admin.get("/")
    assert "1 key waits for a person" in overview.text
    counts = overview.text.partition("shipping Store is up")[2]
    assert all(
        it in counts for it in ("In progress 1 oldest", "In doubt 2 oldest", "Held 1 oldest")
    )
    assert keys_on(admin.get("/held")) == ["held"]
    assert keys_on(admin.follow(overview, "In doubt")) == ["doubted", "held"]


def test_the_queue_is_oldest_first_with_filters_and_pages(admin, api):
    keys = [new_key() for _ in range(53)]
    for number, key in enumerate(keys):
        api.hold(key, scope=f"queue:account {number % 2}")
    first = admin.get("/held", namespace="payments", operation="queue")
    second = admin.follow(first, "Next page")
    assert "53 keys, oldest first" in first.text and "Next page" not in second.links
    assert keys_on(first) + keys_on(second) == keys
    assert keys_on(admin.get("/held", account=" account 1\n")) == keys[1::2]
    assert "No key matches" in admin.get("/held", older_than="1h").text
    assert "not a duration" in admin.get("/held", older_than="soon").text


PASTES = ["{key}", ' "{key}"\r\n', "'{key}'", "\u201c{key}\u201d", "`{key}`", "{key},"]
PASTES += ["Idempotency-Key: {key}", '"idempotency_key":\t"{key}",', "{hash}", " {HASH} "]


@pytest.mark.parametrize("form", PASTES)
def test_a_key_or_its_hash_leads_straight_to_the_record(admin, api, key, form):
    api.finish(key, scope="charge:1")
    digits = key_digest(key).hex()
    page = admin.get("/search", q=form.format(key=key, hash=digits, HASH=digits.upper()))
    assert dict(page.url.params) == {"namespace": "payments", "scope": "charge:1", "key": key}


def test_a_key_in_two_namespaces_is_listed_twice(admin, api, key):
    api.finish(key)
    Api(api.channel, "shipping", api.metadata).finish(key)
    assert admin.get("/search", q=key).response.text.count("<tr data-since") == 2


def test_an_accounts_search_goes_on_until_it_has_every_record(admin, api):
    keys = [new_key() for _ in range(130)]
    api.finish_many(keys[:120], scope="charge:big")
    Api(api.channel, "shipping", api.metadata).finish_many(keys[120:], scope="ship:big")
    api.finish("another's", scope="charge:bigger")
    pages = [admin.get("/search", by="account", q="big")]
    while "Search on" in pages[-1].links:
        pages.append(admin.follow(pages[-1], "Search on"))
    assert len(pages) > 1
    assert sorted(key for page in pages for key in keys_on(page)) == sorted(keys)


def test_a_search_says_where_it_looked_and_tries_an_account(admin, visit, api, key):
    Api(api.channel, "shipping", api.metadata).finish("parcel", scope=f"ship:{key}")
    page = admin.get("/search", q=key)
    assert "No such key is in default, payments, shipping" in page.text
    while "Search on" in page.links and not keys_on(page):
        page = admin.follow(page, "Search on")
    assert keys_on(page) == ["parcel"]
    text = visit("support").get("/search", q="parcel").text
    assert "is in payments." in text and "a namespace that your token does not cover" in text


def test_an_accounts_list_has_both_spellings_and_marks_a_second_run(admin, api, key):
    account = f"o'brien@{key}"
    api.finish("by-gateway", scope=f"shop:o%27brien@{key}")
    late = api.start(key="twice", scope=f"charge:{account}", lease=SHORT_LEASE)
    token = eventually(
        lambda: api.claim(key="twice", scope=f"charge:{account}", fingerprint="f").token
    )
    api.complete(key="twice", scope=f"charge:{account}", token=token)
    refusal(api.complete, key="twice", scope=f"charge:{account}", token=late)
    for name in (("by-gateway", f"shop:o%27brien@{key}"), ("twice", f"charge:{account}")):
        page = admin.follow(admin.record(*name), "This account's other keys")
        assert "twice Ran more than once" in page.text and "by-gateway Ran once" in page.text


def test_what_is_not_there_is_explained(admin, key):
    assert key_digest(key).hex() in admin.get("/search", q=key).text
    for page, status, words in (
        (admin.record(key), 404, "no such record"),
        (admin.get("/record", namespace="nowhere", key=key), 404, "no such namespace"),
        (admin.get("/record"), 400, "incomplete"),
        (admin.get("/search", q="k" * 300), 400, "255"),
        (admin.get("/held", namespace="payments", after="x"), 400, "earlier page"),
        (admin.get("/nowhere"), 404, "no such page"),
    ):
        assert page.status == status and words in page.text


def ran_twice(api, key):
    api.run_twice(key)


def retried_after_a_doubt(api, key):
    api.doubt(key)
    api.finish(key)


def retried_after_nothing_happened(api, key):
    api.fail(key=key, token=api.start(key=key), kind="FAILURE_KIND_RETRYABLE")
    api.finish(key)


def went_silent(api, key):
    api.start(key=key, lease=SHORT_LEASE, on_unknown=pb.ON_UNKNOWN_HOLD)
    eventually(lambda: api.lookup(key=key).held)


def reported_after_a_wrong_resolution(api, key):
    token = api.start(key=key, lease=SHORT_LEASE)
    eventually(lambda: api.lookup(key=key).state == pb.STATE_UNKNOWN)
    api.resolve(key=key, attempt=1, not_run=True, reason="not at the provider")
    assert refusal(api.complete, key=key, token=token).reason == "LEASE_LOST"


def has_a_receipt(api, key):
    api.doubt(key, on_unknown=pb.ON_UNKNOWN_RECONCILE, has_receipt=True)


def was_reconciled(api, key):
    late = api.start(key=key, lease=SHORT_LEASE, on_unknown=pb.ON_UNKNOWN_RECONCILE)
    eventually(lambda: api.lookup(key=key).held)
    token = api.start(key=key, on_unknown=pb.ON_UNKNOWN_RECONCILE)
    api.complete(key=key, token=token, source=pb.SOURCE_RECONCILED)
    refusal(api.complete, key=key, token=late)


def was_observed(api, key):
    api.complete(key=key, token=api.start(key=key, observed=True))
    api.claim(key=key, fingerprint="f", observed=True)


def is_running(api, key):
    api.start(key=key, lease={"seconds": 3600})


@pytest.mark.parametrize(
    ("happen", "story"),
    [
        (ran_twice, ["The work ran twice", "Started", "Took over", "stored", "Finished too late"]),
        (
            retried_after_a_doubt,
            ["may have run more than once", "unknown outcome", "gets the stored result"],
        ),
        (retried_after_nothing_happened, ["The work ran once", "Failed without acting"]),
        (went_silent, ["Held", "may or may not have run", "Went silent", "are refused"]),
        (reported_after_a_wrong_resolution, ["The work ran once, but", "not at the provider"]),
        (has_a_receipt, ["In doubt", "Nobody needs to act"]),
        (was_reconciled, ["The work ran once", "Found an earlier attempt's result", "too late"]),
        (was_observed, ["only observed", "A duplicate ran", "observes runs the work again"]),
        (is_running, ["In progress", "A retry waits"]),
    ],
)
def test_a_record_tells_its_story_in_order(admin, api, key, happen, story):
    happen(api, key)
    rest = admin.record(key).text
    for words in story:
        assert words in rest
        rest = rest.partition(words)[2]


def test_a_result_is_hidden_until_asked_for_and_then_exact(admin, api, key):
    body = b'{"id":9007199254740993,"fee":1.10,"fee":2}'
    zipped = [{"name": "Content-Encoding", "value": "gzip"}]
    result = pb.Result(body=gzip.compress(body), headers=zipped)
    api.complete(key=key, token=api.start(key=key), result=result)
    hidden = admin.record(key)
    assert "9007199254740993" not in hidden.response.text
    shown = admin.follow(hidden, "Show the result")
    assert '{ "id": 9007199254740993, "fee": 1.10, "fee": 2 }' in shown.text
    assert body.decode() in admin.follow(shown, "Text").text
    assert admin.follow(shown, "Download").response.content == body


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"\xff\x00", "not text"),
        (b"", "The body is empty"),
        (b"[" * 60_000, "[[[["),
        (b"x" * 500_000, "Only the start is shown"),
    ],
    ids=["binary", "empty", "deep", "long"],
)
def test_any_body_can_be_shown(admin, api, key, body, words):
    api.finish(key, body)
    assert words in admin.record(key, show="json").text
