"""Working through many held keys: filters, one selection, and a file that goes out and back."""

import csv
import io
from datetime import timedelta

import pytest

import semel
from semel.v1 import idempotency_pb2 as pb
from tests.console.helpers import filled_in
from tests.ops.helpers import SHORT_LEASE, refusal
from tests.support.waiting import eventually

pytestmark = pytest.mark.fast


class Queue:
    """The held keys of an operation that one test has to itself."""

    def __init__(self, admin, api, operation):
        self.admin, self.api, self.operation = admin, api, operation
        self.scope = f"{operation}:ann"

    def hold(self, *keys, **fields):
        for key in keys:
            self.api.hold(key, scope=self.scope, **fields)

    def hold_after_it_ran(self, key):
        late = self.api.start(key=key, scope=self.scope, lease=SHORT_LEASE)
        eventually(lambda: self.api.lookup(key=key, scope=self.scope).state == pb.STATE_UNKNOWN)
        self.api.doubt(key, scope=self.scope, on_unknown=pb.ON_UNKNOWN_RECONCILE)
        refusal(self.api.complete, key=key, scope=self.scope, token=late)

    def page(self, **filters):
        return self.admin.get("/held", namespace="payments", operation=self.operation, **filters)

    def download(self, **filters):
        return self.admin.follow(self.page(**filters), "Download CSV").response.content

    def keys(self, **filters):
        rows = csv.DictReader(io.StringIO(self.download(**filters).decode("utf-8-sig")))
        return [row["key"] for row in rows]

    def retry(self, key):
        return self.api.claim(key=key, scope=self.scope, fingerprint="f")


@pytest.fixture
def queue(admin, api, key):
    return Queue(admin, api, key)


def test_it_shows_labels_and_filters_by_them_and_by_time(queue, api):
    queue.hold("a", labels={"batch": "7"})
    queue.hold("b", "c", labels={"batch": "8", "semel.step": "charge"})
    entry = api.history(key="b", scope=queue.scope).entry
    assert (
        f"b {semel.downstream_key('payments', queue.scope, 'b', 'charge')} (step charge)"
        in queue.page().text
    )
    assert "batch=8" in queue.page().text and queue.keys(label=" batch = 8 ") == ["b", "c"]
    moment = entry.since.ToDatetime()
    assert queue.keys(until=moment.isoformat()) == ["a"]
    assert queue.keys(since=f"{moment + timedelta(hours=2)}+02:00") == ["b", "c"]
    assert "not a label" in queue.page(label="8").text
    assert "not a time" in queue.page(since="1/2/2026").text


def test_all_that_match_are_one_selection_and_the_filter_stays(queue, admin, api):
    keys = [f"payout-{number}" for number in range(260)]
    queue.hold(*keys)
    queue.hold_after_it_ran("ran")
    api.hold("refund", scope=f"other-{queue.scope}")
    form = admin.send(queue.page(), "/resolve", all="261")
    assert "1 key left out ran Its own record says" in form.text and "has changed" not in form.text
    queue.hold("later")
    assert "it showed 261 keys" in admin.send(queue.page(), "/resolve", all="261").text
    page = admin.send(form, "/resolve", finding="not-run", reason="checked", step="review")
    done = admin.send(page, "/resolve", step="apply")
    assert "Resolved 260 keys" in done.text and done.url.params["operation"] == queue.operation
    assert "ran Work was done" in done.text and len(done.checkboxes) == 1
    assert queue.keys() == ["ran", "later"]
    assert api.lookup(key="refund", scope=f"other-{queue.scope}").held


def test_a_second_press_says_who_resolved_them_and_how(queue, admin):
    queue.hold("a", "b", "c")
    form = admin.send(queue.page(), "/resolve", all="3")
    typed = {"reason": "checked", "operator": "Ana", "step": "review"}
    happened = admin.send(form, "/resolve", finding="omitted", **typed)
    page = admin.send(form, "/resolve", finding="not-run", **typed)
    admin.send(page, "/resolve", step="apply")
    again = admin.send(page, "/resolve", step="apply")
    assert again.status == 200 and "3 keys already resolved" in again.text
    assert again.text.count("by admin-team (Ana)") == again.text.count("nothing happened") == 3
    other = admin.send(happened, "/resolve", step="apply")
    assert "0 of 3 keys resolved" in other.text and "not what you found" in other.text


def test_a_status_goes_only_to_the_http_keys_of_a_selection(queue, admin):
    queue.hold("request", http=True)
    queue.hold("function")
    form = admin.send(queue.page(), "/resolve", all="2")
    page = admin.send(form, "/resolve", finding="omitted", code="201", reason="r", step="review")
    admin.send(page, "/resolve", step="apply")
    assert [queue.retry(key).result.code for key in ("request", "function")] == [201, 0]


@pytest.mark.parametrize("dialect", [{}, {"delimiter": ";", "quoting": csv.QUOTE_ALL}])
def test_a_checked_file_resolves_each_row_its_own_way(queue, admin, api, dialect):
    queue.hold("paid", "=1+1", "unchecked", "moved", labels={"note": "@SUM(A1)"})
    queue.hold("request", http=True)
    queue.hold_after_it_ran("ran")
    download = queue.download()
    cells = [cell for row in csv.reader(io.StringIO(download.decode())) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "@"))]
    found = {
        "paid": {"outcome": "happened", "body": '{"id": "Zoë"}'},
        "request": {"outcome": "happened", "status": "201", "body": "[1]"},
        "unchecked": {},
    }
    nothing = {"outcome": "nothing_happened"}
    checked = filled_in(download, lambda row: found.get(row["key"], nothing), **dialect)
    api.doubt("moved", scope=queue.scope, on_unknown=pb.ON_UNKNOWN_RECONCILE)

    preview = admin.upload(checked)
    assert "Resolve 3 keys?" in preview.text and "2 keys will be left out" in preview.text
    assert "1 row with no outcome" in preview.text and len(queue.keys()) == 6
    assert "Resolved 3 keys" in admin.send(preview, "/upload/apply").text
    assert queue.keys() == ["unchecked", "ran", "moved"]
    assert queue.retry("paid").result.body == '{"id": "Zoë"}'.encode()
    assert queue.retry("request").result.code == 201
    assert "Already resolved by admin-team" in admin.upload(checked).text
    assert queue.retry("=1+1").outcome == pb.OUTCOME_ACQUIRED


def test_a_file_with_a_bad_row_changes_nothing_and_names_the_line(queue, admin):
    queue.hold("a", "b", "c")
    found = {
        "a": {"outcome": "nothing_happened"},
        "b": {"outcome": "perhaps"},
        "c": {"outcome": "happened", "body": "paid"},
    }
    page = admin.upload(filled_in(queue.download(), lambda row: found[row["key"]]))
    assert page.status == 400 and "2 rows cannot be used Line 3" in page.text
    assert "Line 4 Its callers read the body as JSON" in page.text
    assert "No row of the file has an outcome" in admin.upload(queue.download()).text
    assert "The file cannot be read" in admin.upload(b"PK\3\4\0\0").text
    assert queue.keys() == ["a", "b", "c"]
