"""Records as rows of CSV or JSON Lines, and the findings that people write into those rows.

`semel list`, `semel resolve` and the console share this. A spreadsheet rewrites cells that look
like numbers or dates, keys among them. So each row names its record in one more cell, `record`,
which no spreadsheet changes.
"""

import base64
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from google.protobuf.json_format import ParseDict, ParseError
from msgspec import DecodeError, msgpack

from semel.v1 import admin_pb2 as pb
from semel.v1.idempotency_pb2 import Result
from semel_server import wording
from semel_server.core import limits

Form = Literal["csv", "jsonl"]

_FINDING = ("outcome", "status", "headers", "body", "reason")
_NAME = ("namespace", "scope", "key", "attempt")
_FACTS = ("operation", "account", "state", "since", "known_runs", "downstream_key")
_READ = (*_NAME, *_FINDING, "record", "revision")
_HEADERS = ({"record", "key"}, {"record", "outcome"}, {"key", "attempt"})
# Whether each outcome says that the work happened.
_OUTCOMES = {"happened": True, "nothing_happened": False, "not_run": False}
_RECORD_PREFIX = "r1."
# What a spreadsheet would run as a formula. It shows such a cell as text after an apostrophe.
_FORMULA = re.compile(r"'*\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# What decoding leaves of a byte that is not UTF-8.
_UNREADABLE = "\ufffd"
_WHAT_IS_READ = (
    "CSV or JSON Lines with the `record` column that `semel list --format csv` writes, or with"
    " `key` and `attempt` columns, or what `semel list --json` prints"
)

csv.field_size_limit(max(csv.field_size_limit(), limits.RESULT_BYTES))


@dataclass
class SheetRow:
    """One row of a file. A `request` with neither a result nor `not_run` is to be left alone."""

    line: int
    request: pb.ResolveRequest
    # Why the row cannot be used, if it cannot.
    problem: str = ""
    # The server's answer to a dry run of the row, if it refused.
    refusal: pb.Resolution | None = None

    @property
    def has_finding(self) -> bool:
        return self.request.WhichOneof("finding") is not None


def write_entries(entries: Sequence[pb.Entry], form: Form = "csv") -> bytes:
    """Write records as a file.

    The rows have blank cells for a finding, so the file can be filled in and read back.
    """
    rows = [_cells_of(entry) for entry in entries]
    if form == "jsonl":
        pairs = zip(rows, entries, strict=True)
        return _json_lines(row | {"labels": dict(it.record.labels)} for row, it in pairs)
    for row, entry in zip(rows, entries, strict=True):
        row |= {f"label:{name}": value for name, value in entry.record.labels.items()}
    labels = sorted({name for entry in entries for name in entry.record.labels})
    shown = ("key", *_FACTS, *(f"label:{name}" for name in labels))
    return _csv((*shown, *_FINDING, "namespace", "scope", "attempt", "record"), rows)


def write_outcomes(outcomes: Iterable[tuple[SheetRow, str]], form: Form = "csv") -> bytes:
    """Write a file that says what became of each row."""
    rows = [
        {"line": row.line, **{name: getattr(row.request, name) for name in _NAME}, "result": text}
        for row, text in outcomes
    ]
    return _json_lines(rows) if form == "jsonl" else _csv(("line", *_NAME, "result"), rows)


def read_rows(data: bytes) -> list[SheetRow]:
    """Parse a CSV or JSON file. Raises ValueError if the file as a whole cannot be read."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("this is a spreadsheet's own format, so export it as CSV")
    text = data.decode(json.detect_encoding(data), errors="replace")
    found = list(_from_json(text) if text.lstrip().startswith(("{", "[")) else _from_csv(text))
    rows = [_row(line, cells) for line, cells in found]
    _refuse_mixed_up(rows, [cells.get("key") for _, cells in found])
    return _without_repeats(rows)


def _cells_of(entry: pb.Entry) -> dict[str, object]:
    name = entry.namespace, entry.scope, entry.key, entry.record.attempt
    packed = base64.urlsafe_b64encode(msgpack.encode([*name, entry.revision]))
    return {
        **dict(zip(_NAME, name, strict=True)),
        "operation": entry.operation,
        "account": entry.account,
        "state": wording.state(entry),
        "since": entry.since.ToJsonString(),
        "known_runs": entry.runs.at_least,
        "downstream_key": entry.record.downstream_key,
        "outcome": "",
        "record": _RECORD_PREFIX + packed.decode().rstrip("="),
    }


def _json_lines(rows: Iterable[Mapping[str, object]]) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    out = io.StringIO()
    # Where Excel splits at semicolons, a cell that had one could otherwise begin a formula.
    writer = csv.writer(out, quoting=csv.QUOTE_ALL)
    writer.writerow(columns)
    writer.writerows([_as_text(str(row.get(name, ""))) for name in columns] for row in rows)
    # Without the byte order mark, Excel does not read UTF-8.
    return out.getvalue().encode("utf-8-sig")


def _as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _word(text: str) -> str:
    return "_".join(text.lower().replace("-", " ").split())


def _from_csv(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = list(io.StringIO(text, newline=""))
    start, delimiter, columns = _header(lines)
    if repeated := [name for name in _READ if columns.count(name) > 1]:
        raise ValueError(f"there are two columns named `{repeated[0]}`")
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for values in reader:
            cells = dict(zip(columns, map(_from_text, values), strict=False))
            if "".join(values[len(columns) :]).strip():
                raise ValueError(f"line {line} has more cells than the header. Is a quote missing?")
            used = any(cells.get(name, "").strip() for name in ("key", "record", *_FINDING))
            if used and [*map(_word, values)] != columns:
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not CSV: {error}") from None


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Find the header: its place, its delimiter and its columns. A title may come before it."""
    for place, line in enumerate(lines[:100]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            columns = [*map(_word, cells)]
            if any(needed.issubset(columns) for needed in _HEADERS):
                return place, delimiter, columns
    raise ValueError(f"the file must be {_WHAT_IS_READ}")


def _from_json(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Reads one value after another, so that a line may have been spread over several."""
    decoder, not_space = json.JSONDecoder(), re.compile(r"\S")
    line, counted, end = 1, 0, 0
    while found := not_space.search(text, end):
        start = found.start()
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the file must be {_WHAT_IS_READ}: {error}") from None
        if isinstance(value, dict):
            value = value.get("entries", [value])
        if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
            raise ValueError(f"line {line} must be a JSON object")
        for item in value:
            yield line, _cells_of_listed(item) if isinstance(item.get("record"), dict) else item


def _cells_of_listed(listed: dict[str, Any]) -> dict[str, Any]:
    try:
        entry = ParseDict(listed, pb.Entry(), ignore_unknown_fields=True)
    except ParseError as error:
        raise ValueError(f"the file must be {_WHAT_IS_READ}: {error}") from None
    return listed | {"record": "", "attempt": entry.record.attempt}


def _row(line: int, cells: Mapping[str, Any]) -> SheetRow:
    row = SheetRow(line, pb.ResolveRequest())
    try:
        _read_name(row.request, cells)
        _read_finding(row.request, cells)
    except (ValueError, TypeError) as error:
        row.problem = str(error)
    return row


def _read_name(request: pb.ResolveRequest, cells: Mapping[str, Any]) -> None:
    if record := _text(cells, "record").strip():
        request.key = _text(cells, "key")
        try:
            packed = base64.urlsafe_b64decode(record.removeprefix(_RECORD_PREFIX) + "==")
            name = msgpack.decode(packed, type=tuple[str, str, str, int, str])
        except (ValueError, DecodeError):
            raise ValueError("its `record` cell is not as it was listed") from None
        request.namespace, request.scope, request.key, request.attempt, request.revision = name
    else:
        request.scope, request.key = _whole(cells, "scope"), _whole(cells, "key")
        request.namespace = _text(cells, "namespace").strip()
        request.revision = _text(cells, "revision").strip()
        request.attempt = _number(cells, "attempt")
    if not (request.key and request.attempt):
        raise ValueError("it needs the `record` cell that was listed, or a key and an attempt")
    too_long = len(request.key) > limits.KEY_CHARACTERS
    too_long |= len(request.scope) > limits.SCOPE_CHARACTERS
    if too_long or _CONTROL.search(request.key + request.scope):
        raise ValueError("its key or scope is too long, or has a line break or a tab")


def _read_finding(request: pb.ResolveRequest, cells: Mapping[str, Any]) -> None:
    request.reason = " ".join(_CONTROL.sub(" ", _whole(cells, "reason")).split())
    if len(request.reason) > limits.MESSAGE_CHARACTERS:
        raise ValueError(f"its reason has over {limits.MESSAGE_CHARACTERS:,} characters")
    outcome, result = _word(_text(cells, "outcome")), _result(cells)
    if outcome and outcome not in _OUTCOMES:
        raise ValueError("its outcome must be `happened`, `nothing_happened` or blank")
    if _OUTCOMES.get(outcome):
        # A success that really has no body has the status 204.
        result.omitted = not result.body and result.code != 204
        request.result.CopyFrom(result)
    elif result != Result():
        raise ValueError("it has a status, headers or a body, so its outcome must be `happened`")
    elif outcome:
        request.not_run = True


def _result(cells: Mapping[str, Any]) -> Result:
    body, headers = cells.get("body"), cells.get("headers")
    text = _whole(cells, "body") if isinstance(body, str | None) else json.dumps(body)
    if isinstance(headers, dict):
        lines = [f"{name}: {value}" for name, value in headers.items()]
    else:
        lines = [line for line in _whole(cells, "headers").splitlines() if line.strip()]
    try:
        parsed = wording.headers(lines)
    except ValueError as error:
        raise ValueError(f"each line of its headers {error}") from None
    data = text.encode() if text.strip() else b""
    result = Result(code=_number(cells, "status"), headers=parsed, body=data)
    if result.ByteSize() > limits.RESULT_BYTES or len(parsed) > limits.RESULT_HEADERS:
        raise ValueError("its result is over 1 MiB or 1,000 headers, so leave the body out")
    return result


def _text(cells: Mapping[str, Any], column: str) -> str:
    value = cells.get(column)
    return "" if value is None else str(value)


def _whole(cells: Mapping[str, Any], column: str) -> str:
    """A cell's exact text, for storing or matching. Raises ValueError if it was not UTF-8."""
    if _UNREADABLE in (text := _text(cells, column)):
        raise ValueError(f"its {column} is not UTF-8, so save the file as CSV UTF-8")
    return text


def _number(cells: Mapping[str, Any], column: str) -> int:
    """A cell's whole number, or 0 if it is blank. A spreadsheet may write 201 as 201.00."""
    if found := re.fullmatch(r"([0-9]{0,9})([.,]0{1,2})?", _text(cells, column).strip()):
        return int(found[1] or 0)
    raise ValueError(f"its {column} must be a whole number")


def _refuse_mixed_up(rows: list[SheetRow], key_cells: list[object]) -> None:
    """Refuse the rows whose `key` cell belongs to another row's record.

    Sorting only some of the columns puts one record's finding beside another's name.
    """
    keys = {row.request.key for row in rows}
    for row, shown in zip(rows, key_cells, strict=True):
        if isinstance(shown, str) and shown and shown != row.request.key and shown in keys:
            row.problem = "its `record` cell is another key's. Was only part of the sheet sorted?"


def _without_repeats(rows: list[SheetRow]) -> list[SheetRow]:
    """Drops a row that repeats another. Rows that disagree about a record are all refused."""
    first: dict[tuple[str, str, str], SheetRow] = {}
    kept = []
    for row in rows:
        name = row.request.namespace or "default", row.request.scope, row.request.key
        earlier = first.setdefault(name, row) if row.request.key else row
        if earlier is not row:
            if (earlier.request, earlier.problem) == (row.request, row.problem):
                continue
            earlier.problem = row.problem = f"lines {earlier.line} and {row.line} disagree about it"
        kept.append(row)
    return kept
