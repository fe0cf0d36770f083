"""The fingerprint against an oracle that is written from the specification with exact fractions."""

import json
from decimal import Decimal
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from semel.fingerprint import FingerprintError, canonical_json, json_fingerprint, value_fingerprint

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)

texts = st.text(max_size=5) | st.text('~/01-"\\[]{}\0\n\x7f\uffff😀', max_size=3)
numbers = st.builds(
    lambda digits, exponent: Decimal(f"{digits}e{exponent}"),
    st.integers(-200, 200) | st.integers(-(10**22), 10**22),
    st.integers(-25, 25),
)
documents = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=12,
)


def oracle(value, ignored=(), path=()):
    if isinstance(value, dict):
        members = [
            f"{oracle(name)}:{oracle(value[name], ignored, (*path, name))}"
            for name in sorted(value, key=str.encode)
            if (*path, name) not in ignored
        ]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        items = [
            "null" if (*path, str(i)) in ignored else oracle(item, ignored, (*path, str(i)))
            for i, item in enumerate(value)
        ]
        return "[" + ",".join(items) + "]"
    if not isinstance(value, Decimal):
        return json.dumps(value, ensure_ascii=False)
    exact, exponent = Fraction(value), 0
    if exact.denominator == 1 and abs(exact) < 10**20:
        return str(exact)
    while exact.denominator != 1:
        exact, exponent = exact * 10, exponent - 1
    while exact % 10 == 0:
        exact, exponent = exact / 10, exponent + 1
    return f"{exact}e{exponent}"


def spell(value, random):
    """One of the many JSON texts of a value."""
    space = random.choice(["", " ", "\r\n\t"])
    if isinstance(value, dict):
        names = random.sample(list(value), len(value))
        members = [f"{spell(name, random)}{space}:{spell(value[name], random)}" for name in names]
        return "{" + space + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + f",{space}".join(spell(item, random) for item in value) + "]" + space
    if isinstance(value, Decimal):
        return format(value, random.choice(["f", "e", "E", ".30f", ".30e"]))
    return space + json.dumps(value, ensure_ascii=random.random() < 0.5)


def paths(value):
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (str(step),)
            yield from ((str(step), *rest) for rest in paths(item))


@seeded
@given(documents, st.randoms(use_true_random=False))
def test_every_spelling_gives_the_oracles_form(document, random):
    text = spell(document, random)
    assert canonical_json(text) == oracle(document).encode()
    assert json_fingerprint(text) == value_fingerprint(document)


@seeded
@given(documents)
def test_the_canonical_form_keeps_the_whole_value(document):
    canonical = canonical_json(oracle(document))
    assert json.loads(canonical, parse_float=Decimal, parse_int=Decimal) == document


@seeded
@given(documents, st.data())
def test_pointers_leave_out_what_they_name_and_nothing_else(document, data):
    anywhere = st.lists(texts, min_size=1, max_size=3).map(tuple)
    ignored = data.draw(
        st.lists(st.sampled_from([("x",), *paths(document)]) | anywhere, max_size=4)
    )
    escapes = str.maketrans({"~": "~0", "/": "~1"})
    pointers = ["".join("/" + step.translate(escapes) for step in path) for path in ignored]
    expected = oracle(document, ignored)
    assert canonical_json(oracle(document), pointers) == expected.encode()
    assert value_fingerprint(document, pointers) == json_fingerprint(expected)


@seeded
@given(st.integers(95, 105), texts)
def test_strings_never_confuse_the_depth_limit(depth, text):
    document = text
    for _ in range(depth):
        document = [text, document]
    try:
        json_fingerprint(json.dumps(document))
    except FingerprintError:
        assert depth > 100
    else:
        assert depth <= 100


@seeded
@given(documents, st.integers(0, 200), st.binary(max_size=2))
def test_damaged_text_is_refused_or_read_as_the_oracle_reads_it(document, at, damage):
    text = oracle(document).encode()
    at %= len(text)
    text = text[:at] + damage + text[at + 1 :]
    try:
        canonical = canonical_json(text)
    except FingerprintError as error:
        assert error.field == "json_payload"
    else:
        parsed = json.loads(text, parse_float=Decimal, parse_int=Decimal)
        assert canonical == oracle(parsed).encode()
