"""Durations in the configuration."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from semel_server.config.spans import parse_span
from semel_server.core.limits import FOREVER

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

MICROSECONDS = {"ms": 10**3, "s": 10**6, "min": 6 * 10**7, "h": 36 * 10**8, "days": 864 * 10**8}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("100ms", 0.1),
        ("1m", 60),
        ("1h30m", 5400),
        ("1.5 Days", 129_600),
        ("\t2w\n", 1_209_600),
        ("30\xa0s", 30),
        ("36500d", 3_153_600_000),
        ("0s", 0),
        ("0", 0),
        (0, 0),
    ],
)
def test_spellings(text, seconds):
    assert parse_span(text) == seconds * 1_000_000


def test_forever():
    assert parse_span(" Forever ") == FOREVER


@pytest.mark.parametrize(
    "text",
    ["", "30", 30, 1.5, False, None, "-1s", "1,5h", "1h30", "1M", "1 month", "1e3s", "36501d", "h"],
)
def test_what_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match="write"):
        parse_span(text)


def test_a_long_near_miss_is_refused():
    with pytest.raises(ValueError, match="not a duration"):
        parse_span("1s " * 50_000 + "!")


@seeded
@given(
    st.lists(
        st.tuples(st.integers(0, 5_000_000), st.sampled_from(list(MICROSECONDS))),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(["", " ", "  \t"]),
    st.sampled_from([str.lower, str.upper]),
)
def test_parts_add_up_exactly(parts, gap, case):
    text = gap.join(f"{n // 1000}.{n % 1000:03}{gap}{case(unit)}" for n, unit in parts)
    assert parse_span(text) == sum(n * MICROSECONDS[unit] // 1000 for n, unit in parts)


@seeded
@given(st.text() | st.text("0159.,-+e msMhdw\0\n٣", max_size=30))
def test_any_text_is_a_span_or_a_one_line_error(text):
    try:
        span = parse_span(text)
    except ValueError as error:
        assert str(error).isprintable()
        assert "write" in str(error)
    else:
        assert isinstance(span, int)
        assert 0 <= span <= FOREVER
