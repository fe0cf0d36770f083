"""Checks a route's settings for a gRPC upstream, and refuses those that do not apply to one."""

from collections.abc import Mapping
from typing import Any

from grpc import StatusCode

from semel._for_server.grpc import VERDICTS, Verdict

_HTTP_ONLY = ("methods", "key_header", "key", "key_only", "ignore_headers", "challenge")
# gRPC itself gives these to a call that has failed on its way, whether or not it ran.
_AMBIGUOUS = {
    StatusCode.CANCELLED,
    StatusCode.UNKNOWN,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.INTERNAL,
    StatusCode.UNAVAILABLE,
}


def check_for_grpc(protection: Any) -> None:
    """Raise ValueError for a setting that would do nothing, or be unsafe."""
    for name in _HTTP_ONLY:
        if getattr(protection, name):
            raise ValueError(f"{name}: is for an HTTP service, and the upstream is a gRPC one")
    if protection.classify is not None:
        verdicts_by_code(protection.classify)


def verdicts_by_code(table: object) -> dict[StatusCode, Verdict]:
    if not isinstance(table, Mapping):
        raise ValueError('classify: must be verdicts by status, as in { ABORTED = "retryable" }')
    verdicts = {}
    for name, given in table.items():
        if (code := StatusCode.__members__.get(str(name).strip().upper())) is None:
            raise ValueError(f"classify: {name!r} is no gRPC status, such as ABORTED")
        verdict = next((it for it in VERDICTS if it == str(given).strip().lower()), None)
        if verdict is None:
            raise ValueError(f"classify.{name}: the verdict must be one of {', '.join(VERDICTS)}")
        if code in _AMBIGUOUS and verdict != "unknown":
            raise ValueError(
                f"classify.{name}: this is also what a broken connection gives, after the call"
                " may have run; let the service send the trailer semel-outcome instead"
            )
        verdicts[code] = verdict
    return verdicts
