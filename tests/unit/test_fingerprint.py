import copy
import enum
import hashlib
import json
import pickle
import re
from decimal import Decimal
from pathlib import Path

import pytest

from semel.fingerprint import FingerprintError, canonical_json, json_fingerprint, value_fingerprint

REFERENCE = Path(__file__).parents[2] / "docs" / "reference"
VECTORS = json.loads((REFERENCE / "fingerprint-vectors.json").read_text())
MIB = 1024 * 1024


@pytest.mark.parametrize("vector", VECTORS["accepted"], ids=lambda vector: vector["name"])
def test_accepted_vector(vector):
    canonical, ignore = vector["canonical"].encode(), vector["ignore_fields"]
    assert vector["fingerprint"] == "v1:" + hashlib.sha256(canonical).hexdigest()
    for text in vector["texts"]:
        assert canonical_json(text, ignore) == canonical
        assert json_fingerprint(text, ignore) == vector["fingerprint"]
        assert json_fingerprint(text.encode(), ignore) == vector["fingerprint"]


@pytest.mark.parametrize("vector", VECTORS["refused"], ids=lambda vector: vector["name"])
def test_refused_vector(vector):
    with pytest.raises(FingerprintError) as refusal:
        json_fingerprint(vector["text"], vector["ignore_fields"])
    assert refusal.value.field == vector["field"]
    assert str(refusal.value).startswith(vector["field"])


def test_the_reference_page_example_runs():
    (example,) = re.findall(
        r"```python\n(.*?)```", (REFERENCE / "fingerprint.md").read_text(), re.S
    )
    exec(example, {})


@pytest.mark.parametrize(
    ("at_limit", "past_limit", "named"),
    [
        ('"' + "é" * (MIB // 2 - 1) + '"', '"' + "é" * (MIB // 2 - 1) + '" ', "1 MiB"),
        ("[" * 100 + "]" * 100, "[" * MIB, "100 levels"),
        ('{"a":' * 100 + "1" + "}" * 100, '{"a":' * 101 + "1" + "}" * 101, "100 levels"),
        ('["\\"' + "[" * 200 + '"]', '["\\\\",' + "[" * 100 + "]" * 101, "100 levels"),
        ("9" * 1000, "9" * 1001, "1,000 characters"),
        ("0." + "1" * 998, "0." + "1" * (MIB - 2), "1,000 characters"),
        ("1e9999", "1e999999999", "-9999 to 9999"),
    ],
    ids=["size", "arrays", "objects", "brackets in strings", "digits", "fraction", "exponent"],
)
def test_limits(at_limit, past_limit, named):
    assert json_fingerprint(at_limit).startswith("v1:")
    with pytest.raises(FingerprintError, match=f"json_payload .*{named}"):
        json_fingerprint(past_limit)


@pytest.mark.parametrize(
    ("pointers", "named"),
    [(["/a"] * 101, "100 entries"), (["/" + "a" * 1024], "1,024"), ("/a", "not one string")],
)
def test_pointer_limits(pointers, named):
    assert canonical_json("[]", ["/" + "9" * 1023] * 100) == b"[]"
    with pytest.raises(FingerprintError, match=f"ignore_fields .*{named}"):
        json_fingerprint("[]", pointers)


@pytest.mark.parametrize(
    "text", ['{"secret":1,"secret":2}', '{"secret": secret}', b'"secret\xff"', '"secret\ud800"']
)
def test_a_refusal_does_not_carry_the_payload(text):
    with pytest.raises(FingerprintError) as refusal:
        json_fingerprint(text)
    assert "secret" not in str(refusal.value)
    assert refusal.value.__suppress_context__
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


def test_python_values_count_as_their_json():
    currency = enum.StrEnum("currency", {"EUR": "EUR"})
    size = enum.IntEnum("size", {"LARGE": 3})
    value = {currency.EUR: (0.1, Decimal("10.50"), 10**30, size.LARGE, True), "at": {"x": 1}}
    before = copy.deepcopy(value)
    assert value_fingerprint(value, ["/at/x"]) == json_fingerprint(
        '{"EUR": [0.1, 10.5, 1e30, 3, true], "at": {}}'
    )
    assert value == before


def test_python_values_without_json_are_refused():
    cycle = []
    cycle.append(cycle)
    for value in [float("inf"), Decimal("sNaN"), {1: 2}, {3}, b"", 10**5000, "\ud800", cycle]:
        with pytest.raises(FingerprintError):
            value_fingerprint(value)


@pytest.mark.parametrize("kept", ["1", '":"', r'"\u003a"', r'"\u003A"', "1" * 30])
@pytest.mark.parametrize("name", ['"a"', r'"\u0061"'])
def test_no_spelling_hides_a_duplicate_member(name, kept):
    with pytest.raises(FingerprintError, match="duplicate member"):
        canonical_json(f'[{{"a": 0, {name}: {kept}}}]')
