"""The options with which `semel list` and `semel resolve` choose records."""

from datetime import UTC, datetime
from typing import Annotated

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from semel.v1 import admin_pb2 as pb
from semel_server.cli.output import CommandError, option

Operation = Annotated[str | None, option("NAME", "Only this operation, for any account.")]
Label = Annotated[list[str] | None, option("NAME=VALUE", "Only with this label. May be repeated.")]
Since = Annotated[
    str | None, option("TIME", "In that state from this time on, as in 2027-01-31T09:00 (UTC).")
]
Until = Annotated[str | None, option("TIME", "In that state from before this time.")]
OlderThan = Annotated[str | None, option("SPAN", "In that state at least this long, as in 10m.")]


def filters(
    operation: str | None,
    labels: list[str] | None,
    since: str | None,
    until: str | None,
    older_than: str | None,
) -> pb.ListRequest:
    # An unset shell variable must not widen what is chosen.
    if operation is not None and not operation.strip():
        raise CommandError("--operation must not be empty")
    request = pb.ListRequest(
        operation=operation and operation.strip(),
        labels=_labels(labels or []),
        since_from=_time("--since", since),
        since_until=_time("--until", until),
        older_than=duration("--older-than", older_than),
    )
    if until and request.since_until.ToMicroseconds() <= request.since_from.ToMicroseconds():
        raise CommandError("--until must be later than --since")
    return request


def duration(flag: str, text: str | None) -> Duration | None:
    if text is None:
        return None
    from semel_server.config.spans import parse_span

    span = Duration()
    try:
        span.FromMicroseconds(parse_span(text))
    except ValueError as error:
        raise CommandError(f"{flag}: {error}") from None
    return span


def _labels(pairs: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise CommandError("--label must look like order=42")
        if labels.setdefault(name.strip(), value) != value:
            raise CommandError("--label gives one name two values, and no record has both")
    return labels


def _time(flag: str, text: str | None) -> Timestamp | None:
    if text is None:
        return None
    time = Timestamp()
    try:
        moment = datetime.fromisoformat(text.upper().strip().removesuffix("UTC").strip())
        time.FromDatetime(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    except (ValueError, OverflowError):
        raise CommandError(
            f"{flag} must look like 2027-01-31, 2027-01-31T09:00 or 2027-01-31T10:00+01:00"
        ) from None
    return time
