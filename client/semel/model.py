"""The service's answers, in Python types."""

import enum
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, TypeVar, overload

import msgspec

from semel import _json

T = TypeVar("T")

Span = float | timedelta
"""Seconds, or a timedelta."""
OnUnknown = Literal["retry", "hold", "reconcile"]
FailureKind = Literal["retryable", "final", "unknown"]
Source = Literal["work", "reconciled", "adopted", "receipt"]
"""Where a result came from. "work" is said only after finding that no earlier attempt acted."""
ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]


class Outcome(enum.Enum):
    """What a Claim decided."""

    ACQUIRED = 1
    REPLAY = 2
    IN_PROGRESS = 3
    MISMATCH = 4
    EXPIRED = 5
    HELD = 6


class State(enum.Enum):
    """The state of a key's record."""

    ABSENT = 1
    STARTED = 2
    COMPLETED = 3
    FAILED = 4
    UNKNOWN = 5
    EXPIRED = 6


class Result(msgspec.Struct, frozen=True):
    """What an operation produced. An empty result is a result."""

    code: int = 0
    headers: Sequence[tuple[str, str]] = ()
    body: bytes = b""
    failed: bool = False
    omitted: bool = False

    @classmethod
    def from_json(cls, value: object, *, code: int = 0) -> "Result":
        """Returns a result whose body is `value` as JSON."""
        return cls(code=code, body=_json.encode(value))

    @overload
    def json(self) -> Any: ...
    @overload
    def json(self, type: type[T]) -> T: ...
    def json(self, type: Any = Any) -> Any:
        """Reads the body as JSON, into `type` if one is given."""
        return _json.decode(self.body, type)

    @property
    def size(self) -> int:
        """The bytes that count against `limits.RESULT_BYTES`."""
        size = len(self.body)
        for name, value in self.headers:
            size += len(name.encode()) + len(value.encode())
        return size


class Checkpoint(msgspec.Struct, frozen=True):
    """A recovery point. The one with the highest sequence is handed to later attempts."""

    sequence: int
    data: bytes


class Claim(msgspec.Struct, frozen=True):
    """The answer to a Claim. `outcome` says which fields are set. Spans are in seconds."""

    outcome: Outcome
    token: str = ""
    attempt: int = 0
    lease: float = 0.0
    previous_unknown: bool = False
    checkpoint: Checkpoint | None = None
    result: Result | None = None
    expires_at: datetime | None = None
    retry_after: float = 0.0

    def __repr__(self) -> str:
        # The token is a secret, and reprs end up in logs.
        return f"Claim(outcome={self.outcome}, attempt={self.attempt})"


class Record(msgspec.Struct, frozen=True):
    """The answer to a Lookup. All times are the store's.

    `matches` says whether the key was used for the payload that the Lookup gave, if it gave one.
    `downstream_key` is that of the step in the label "semel.step", and empty without one.
    """

    state: State
    attempt: int
    previous_unknown: bool
    held: bool
    result: Result | None
    checkpoint: Checkpoint | None
    matches: bool | None
    message: str
    created_at: datetime | None
    updated_at: datetime | None
    lease_expires_at: datetime | None
    expires_at: datetime | None
    forgotten_at: datetime | None
    labels: Mapping[str, str] = {}
    downstream_key: str = ""


class Unrecorded(msgspec.Struct, frozen=True):
    """Counts of the endings and withdrawals that Semel has not yet stored, for one process."""

    results: int = 0
    """Results, and other endings of attempts, that are on their way."""
    withdrawals: int = 0
    """Claims that got no answer, and are being taken back."""
    size: int = 0
    """The bytes of memory that both take, of 64 MiB at most."""
    dropped: int = 0
    """How many of either have been given up because they did not fit."""
    abandoned: int = 0
    """How many results have been given up by `close` or an exit."""
    oldest: float = 0.0
    """The longest that one of the results has been on its way, in seconds."""


class Findings(msgspec.Struct, frozen=True):
    """How many keys a reconciler has asked about, by what came of it."""

    happened: int = 0
    """Settled with a result, which retries replay."""
    nothing_happened: int = 0
    """Freed, so that the next retry runs the work."""
    not_known: int = 0
    """Left in doubt, because `find` or `after=` raised or took too long."""
    unusable: int = 0
    """Left in doubt, because no retry could use the answer, or the record contradicts it."""
    overtaken: int = 0
    """The record changed meanwhile: its owner came back, or someone else settled it."""
