"""Checks single fields of a request. Errors name the field and the limit, never the value."""

import re
from collections.abc import Mapping

from google.protobuf.duration_pb2 import Duration

from semel._for_server import problem_with_labels
from semel.v1 import idempotency_pb2 as pb
from semel_server.core import limits
from semel_server.core.commands import Policy
from semel_server.core.errors import Reason, Refusal
from semel_server.core.record import Checkpoint, Labels, Result, Source

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def invalid(message: str) -> Refusal:
    return Refusal(Reason.INVALID_ARGUMENT, message)


def text(field: str, value: str, shortest: int, longest: int) -> str:
    """One line of text."""
    if not shortest <= len(value) <= longest:
        raise invalid(f"{field} must be {shortest} to {longest} characters, not {len(value)}")
    if not value.isprintable() and _CONTROL.search(value):
        raise invalid(f"{field} must have no control characters, such as NUL or a line break")
    return value


def message(value: str) -> str:
    if len(value) > limits.MESSAGE_CHARACTERS:
        raise invalid(
            f"message must be at most {limits.MESSAGE_CHARACTERS} characters, not {len(value)}"
        )
    return value


def labels(value: Mapping[str, str]) -> Labels:
    if problem := problem_with_labels(value):
        raise invalid(problem)
    return tuple(sorted(value.items()))


def source(value: int) -> int:
    if value not in list(Source):
        raise invalid("source must be a value of the enum Source")
    return value


def lease(value: Duration) -> int:
    return _span(value, limits.MIN_LEASE, limits.MAX_LEASE, "lease must be 100 ms to 24 h")


def retention(value: Duration, policy: Policy) -> int:
    longest = max(policy.retention, policy.max_retention)
    rule = (
        f"retention must be 0 to {longest // limits.SECOND} s;"
        f" raise max_retention of the namespace {policy.namespace} for more"
    )
    return _span(value, 0, longest, rule)


def wait(value: Duration) -> float:
    """In seconds."""
    return _span(value, 0, limits.MAX_WAIT, "wait must be 0 to 60 s") / limits.SECOND


def result(value: pb.Result, *, failed: bool = False) -> Result:
    headers = value.headers
    if len(headers) > limits.RESULT_HEADERS:
        raise invalid(f"result.headers must be at most {limits.RESULT_HEADERS}, not {len(headers)}")
    pairs = tuple([(header.name, header.value) for header in headers]) if headers else ()
    checked = Result(value.code, pairs, value.body, failed or value.failed, value.omitted)
    if checked.size > limits.RESULT_BYTES:
        raise invalid(
            f"result must be at most 1 MiB ({limits.RESULT_BYTES} bytes) with its headers, not"
            f" {checked.size}; send it again with omitted set and no body"
        )
    return checked


def checkpoint(value: pb.Checkpoint) -> Checkpoint:
    checked = Checkpoint(value.sequence, value.data)
    if checked.sequence < 0:
        raise invalid("checkpoint.sequence must be 0 or more")
    if len(checked.data) > limits.CHECKPOINT_BYTES:
        raise invalid(
            f"checkpoint.data must be at most 64 KiB ({limits.CHECKPOINT_BYTES} bytes),"
            f" not {len(checked.data)}"
        )
    return checked


def _span(value: Duration, shortest: int, longest: int, rule: str) -> int:
    nanoseconds = value.seconds * 1_000_000_000 + value.nanos
    if not shortest * 1000 <= nanoseconds <= longest * 1000:
        raise invalid(rule)
    return nanoseconds // 1000
