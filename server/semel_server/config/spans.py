"""Spans of time as people write them: "100ms", "1h30m", "1.5 days", "forever"."""

import re
from decimal import Decimal

from semel_server.core.limits import DAY, FOREVER, HOUR, MILLISECOND, SECOND

_UNITS = {
    name: length
    for names, length in (
        ("ms millisecond milliseconds", MILLISECOND),
        ("s sec secs second seconds", SECOND),
        ("m min mins minute minutes", 60 * SECOND),
        ("h hr hrs hour hours", HOUR),
        ("d day days", DAY),
        ("w week weeks", 7 * DAY),
    )
    for name in names.split()
}
_PART = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?([a-z]+) ?")
_WHOLE = re.compile(f"(?:{_PART.pattern})+")
_LONGEST = 36_500 * DAY


def parse_span(text: object) -> int:
    """Parse a duration into microseconds, or raise ValueError. Only zero may lack a unit."""
    if str(text).strip() == "0":
        return 0
    if isinstance(text, str):
        # A capital M often means months, so it is not read as minutes.
        if re.search(r"[0-9]\s*M(?![A-Za-z])", text):
            raise ValueError(f'{text!r} is ambiguous; write minutes as "m" and months in days')
        words = " ".join(text.lower().split())
        if words == "forever":
            return FOREVER
        parts = _PART.findall(words) if _WHOLE.fullmatch(words) else []
        if parts and all(unit in _UNITS for _, unit in parts):
            span = int(sum(Decimal(number) * _UNITS[unit] for number, unit in parts))
            if span > _LONGEST:
                raise ValueError(f'{text!r} is over 100 years; write "forever"')
            return span
    raise ValueError(f'{text!r} is not a duration; write one like "500ms", "30s", "24h" or "7d"')
