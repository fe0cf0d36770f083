"""`semel list` and `semel resolve` with filters, CSV and JSON Lines."""

import csv
import io
import json

import pytest

from semel import downstream_key
from semel.v1 import idempotency_pb2 as pb
from tests.ops.helpers import refusal, serve

WHY = ["--reason", "ticket 7", "--operator", "alice"]


@pytest.fixture
def api(tmp_path, closing, connect, monkeypatch):
    server = closing(serve(store=f"sqlite:///{tmp_path}/semel.db"))
    monkeypatch.setenv("SEMEL_ADDRESS", server.address)
    return connect(server)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


def held(api):
    return sorted(entry.key for entry in api.list(held=True, page_size=1000).entries)


def test_a_sheet_has_every_match_and_each_row_gets_its_own_outcome(api, semel, tmp_path):
    labels = {"batch": "7", "semel.step": "pay"}
    for number in range(104):
        api.hold(f"{number:03}", scope="payout:ana", labels=labels, http=number < 2)
    api.hold("other", scope="charge:ana", labels={"batch": "7"})
    listed = semel("list", "--operation", "payout", "--label", "batch=7", "--format", "csv")
    rows = sorted(rows_of(listed.out), key=lambda row: row["key"])
    shown = downstream_key("default", "payout:ana", "000", "pay")
    assert f"{shown}  batch=7 semel.step=pay" in semel("list", "--key", "000").out
    assert (len(rows), rows[0]["label:batch"], rows[0]["downstream_key"]) == (104, "7", shown)
    rows[0] |= {"outcome": "happened", "status": "201", "body": '{"id": 1}'}
    rows[1] |= {"outcome": "happened", "body": '{"id": 2}'}
    for row in rows[3:]:
        row["outcome"] = "nothing_happened"
    with (tmp_path / "sheet.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"key": int(row["key"])} for row in rows)
    resolve = ["resolve", "--from", tmp_path / "sheet.csv", *WHY]

    assert "outcomes of its own" in semel(*resolve, "--not-run").err
    done = semel(*resolve, "--format", "csv")
    said = {row["key"]: row["result"] for row in rows_of(done.out)}
    assert (done.status, len(said), "102 of 104 resolved" in done.err) == (1, 104, True)
    assert (said["000"], said["003"]) == ("resolved with a result", "resolved as not run")
    assert ("a status of 200 to 599" in said["001"], "no outcome" in said["002"]) == (True, True)
    assert held(api) == ["001", "002", "other"]
    assert api.claim(key="000", scope="payout:ana", fingerprint="f").result == pb.Result(
        code=201, body=b'{"id": 1}', headers=[{"name": "content-type", "value": "application/json"}]
    )
    again = json.loads(semel(*resolve, "--format", "jsonl").out.splitlines()[0])
    assert again["result"] == "already resolved with result, by anonymous (alice)"


def test_filters_choose_what_to_resolve_and_spare_a_key_that_is_known_to_have_run(api, semel):
    api.hold("early", scope="payout")
    late = api.doubt("ran", scope="payout")
    api.doubt("ran", scope="payout", on_unknown=pb.ON_UNKNOWN_RECONCILE)
    refusal(api.complete, key="ran", scope="payout", token=late)
    api.hold("lost", scope="payout")
    api.hold("other", scope="charge")
    since = api.history(key="ran", scope="payout").entry.since.ToJsonString()
    assert json.loads(semel("list", "--until", since, "--format", "jsonl").out)["key"] == "early"
    done = semel("resolve", "--operation", "payout", "--since", since, "--not-run", *WHY)
    assert (done.status, "shows that the work ran" in done.out) == (1, True)
    assert held(api) == ["early", "other", "ran"]
    alone = semel("resolve", "ran", "--scope", "payout", "--attempt", 2, "--not-run", *WHY)
    assert (alone.status, held(api)) == (0, ["early", "other"])


def test_mistakes_resolve_nothing(api, semel):
    api.hold("k", scope="payout")
    for arguments, cause in [
        ([], "give a key"),
        (["--operation", ""], "must not be empty"),
        (["--label", "batch"], "order=42"),
        (["--since", "01/02/2027"], "2027-01-31"),
        (["--since", "2027-01-02", "--until", "2027-01-01"], "later than"),
        (["--operation", "payout", "--scope", "payout:bo"], "give neither"),
        (["--operation", "payout", "k", "--attempt", 1], "give a key"),
        (["--operation", "payout", "--json", "--format", "csv"], "one of --json"),
    ]:
        done = semel("resolve", *arguments, "--not-run", *WHY)
        assert (done.status, cause in done.err) == (1, True), arguments
    assert held(api) == ["k"]
