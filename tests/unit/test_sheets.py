"""A listing goes through a spreadsheet and comes back with findings."""

import csv
import io
import json

import pytest

from semel.v1 import admin_pb2 as pb
from semel.v1.idempotency_pb2 import Result
from semel_server import sheets

KEYS = ["007", "12345678901234567890", "=cmd|' /C calc'!A0", 'né; "quoted", too']
ENTRIES = [
    pb.Entry(
        namespace="payments",
        scope="-charge:ana",
        key=key,
        revision="12e4567890123456",
        record={"attempt": 2, "labels": {"note": " @SUM(A1)", "order": "+42"}},
    )
    for key in KEYS
]
FINDINGS = [
    {"outcome": "Happened", "status": "201", "headers": "A: b\nC: d", "body": '{"a": 1, "b": 2}'},
    {"outcome": " nothing happened ", "reason": "no\ncharge"},
    {"outcome": "happened"},
    {},
]
HEADERS = [{"name": "A", "value": "b"}, {"name": "C", "value": "d"}]
EXPECTED = [
    {"result": Result(code=201, headers=HEADERS, body=b'{"a": 1, "b": 2}')},
    {"not_run": True, "reason": "no charge"},
    {"result": Result(omitted=True)},
    {},
]
NAME = {"namespace": "payments", "scope": "-charge:ana", "attempt": 2}
REQUESTS = [
    pb.ResolveRequest(**NAME, key=key, revision=ENTRIES[0].revision, **found)
    for key, found in zip(KEYS, EXPECTED, strict=True)
]


def filled_in():
    listed = csv.DictReader(io.StringIO(sheets.write_entries(ENTRIES).decode("utf-8-sig")))
    return [row | finding for row, finding in zip(listed, FINDINGS, strict=True)]


def saved(rows, before="", encoding="utf-8", **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return (before + out.getvalue()).encode(encoding)


def read(data):
    return [row.problem or row.request for row in sheets.read_rows(data)]


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"encoding": "utf-8-sig"},
        {"encoding": "cp1252", "delimiter": ";", "before": "sep=;\r\n"},
        {"encoding": "utf-16", "delimiter": "\t"},
        {"encoding": "mac_roman", "lineterminator": "\r\n"},
        {"before": "Table 1\n,,,\n"},
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_reads_as_a_clean_one(how):
    rows = filled_in()
    rows[0] |= {"key": "7", "status": "201.00"}
    rows[1]["key"] = "1.23457E+19"
    assert read(saved([*rows, {}, rows[0]], **how)) == REQUESTS


def test_json_lines_come_back_too():
    listed = map(json.loads, sheets.write_entries(ENTRIES, "jsonl").splitlines())
    rows = [row | finding for row, finding in zip(listed, FINDINGS, strict=True)]
    rows[0] |= {"status": 201, "headers": {"A": "b", "C": "d"}, "body": {"a": 1, "b": 2}}
    assert rows[0]["labels"] == ENTRIES[0].record.labels
    assert read("\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig")) == REQUESTS


def test_no_cell_is_a_formula():
    rows = sheets.read_rows(saved(filled_in()))
    for data in (sheets.write_entries(ENTRIES), sheets.write_outcomes((r, "=1") for r in rows)):
        cells = [cell for row in csv.reader(io.StringIO(data.decode("utf-8-sig"))) for cell in row]
        assert f"'{KEYS[2]}" in cells
        assert not [cell for cell in cells if cell.strip().startswith(tuple("=+-@"))]


def test_a_file_of_ones_own_names_each_key_and_attempt():
    data = b"Key, Attempt, Outcome\n'=1, 3, not-run\n"
    assert read(data) == [pb.ResolveRequest(key="=1", attempt=3, not_run=True)]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"outcome": "yes"}, "`happened`, `nothing_happened` or blank"),
        ({"body": "{}"}, "its outcome must be `happened`"),
        ({"outcome": "happened", "status": "ok"}, "whole number"),
        ({"outcome": "happened", "headers": "json"}, "each line of its headers"),
        ({"outcome": "happened", "body": '"é"'}, "CSV UTF-8"),
        ({"record": "r1.cut"}, "not as it was listed"),
        ({"record": "", "attempt": ""}, "a key and an attempt"),
        ({"key": KEYS[0]}, "part of the sheet sorted"),
    ],
)
def test_a_bad_row_says_why_and_spares_the_others(cells, cause):
    rows = filled_in()
    rows[1] |= cells
    first, bad, *rest = sheets.read_rows(saved(rows, encoding="cp1252"))
    assert (cause in bad.problem, bad.line) == (True, 4)
    assert [row.problem or row.request for row in (first, *rest)] == [REQUESTS[0], *REQUESTS[2:]]


def test_rows_that_disagree_about_a_record_are_both_refused():
    row = filled_in()[1]
    assert (
        read(saved([row, row | {"outcome": "happened"}])) == ["lines 2 and 4 disagree about it"] * 2
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"key,outcome\n", "`key` and `attempt` columns"),
        (b"PK\x03\x04", "export it as CSV"),
        (b'key,attempt\n"a,1\nb,1\n', "line 2 is not CSV"),
        (b"key,attempt,outcome,body\na,1,happened,[1,2]\n", "more cells than the header"),
        (b"key,attempt,outcome,Outcome\n", "two columns"),
        (b'{"key": "a"}\n7\n', "line 2 must be a JSON object"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(data, cause):
    with pytest.raises(ValueError, match=cause):
        sheets.read_rows(data)
