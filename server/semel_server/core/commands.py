"""The commands that the rules decide, and their answers. Commands arrive already validated."""

from enum import Enum, StrEnum

from msgspec import Struct

from semel_server.core.limits import DAY, HOUR, SECOND
from semel_server.core.record import Checkpoint, Labels, Record, Result


class Policy(Struct, frozen=True, gc=False):
    """A namespace's settings, with spans in microseconds."""

    namespace: str
    lease: int = 30 * SECOND
    retention: int = DAY
    tombstone: int = 7 * DAY
    cache: int = HOUR
    hold: bool = False
    # The most that a Claim may ask for, where that is more than `retention`.
    max_retention: int = 0


class Actor(Struct, frozen=True, gc=False):
    """Who sent a command, and to which server."""

    who: str
    where: str


class OnUnknown(Enum):
    RETRY = "retry"
    HOLD = "hold"
    RECONCILE = "reconcile"


class Command(Struct, frozen=True, gc=False):
    id: bytes
    policy: Policy
    scope: str
    key: str
    actor: Actor


class Claim(Command, frozen=True):
    fingerprint: str
    # The token that a new grant would get. It is drawn outside, to keep the rules pure.
    token: str
    lease: int
    attempt_id: str = ""
    on_unknown: OnUnknown = OnUnknown.RETRY
    strict_fingerprint: str = ""
    has_receipt: bool = False
    http: bool = False
    retention: int = 0
    labels: Labels = ()
    # The caller runs the work whatever the answer is.
    observed: bool = False


class Finish(Command, frozen=True):
    """A Complete, or a Fail as final, whose result has `failed` set."""

    token: str
    result: Result
    message: str = ""
    # A `record.Source`.
    source: int = 0


class Abandon(Command, frozen=True):
    """A Fail as retryable or as unknown. With `attempt_id` in place of a token, a withdrawal."""

    token: str
    unknown: bool
    message: str = ""
    unbind: bool = False
    attempt_id: str = ""


class Renew(Command, frozen=True):
    token: str
    lease: int
    checkpoint: Checkpoint | None = None


class Lookup(Command, frozen=True):
    """With a fingerprint, it also asks whether a Claim with that would match."""

    fingerprint: str = ""
    strict_fingerprint: str = ""


class Resolve(Command, frozen=True):
    """A finding on an attempt in doubt: its result, or None if nothing happened."""

    attempt: int
    result: Result | None
    reason: str
    # The `record.revision` that the operator saw, here and below. Empty accepts any.
    revision: str = ""
    # A program decided, so it may not overrule what a person may.
    reconciler: bool = False
    # The payload that the finding is about, if it names one.
    fingerprint: str = ""
    strict_fingerprint: str = ""


class Redact(Command, frozen=True):
    reason: str
    revision: str = ""


class Correct(Command, frozen=True):
    """An operator replaces a finished key's result."""

    result: Result
    reason: str
    revision: str = ""


class Erase(Command, frozen=True):
    """Removes the result, message, checkpoint and labels of one record, in any state."""

    reason: str


class Verdict(StrEnum):
    """What was decided. The values are the words that logs use."""

    MISS = "MISS"  # the first grant
    RETRY = "RETRY"  # a grant after a failed attempt
    TAKEOVER = "TAKEOVER"  # a grant after a lapsed lease
    RESENT = "RESENT"  # the same grant again
    HIT = "HIT"
    CONFLICT = "CONFLICT"
    MISMATCH = "MISMATCH"
    EXPIRED = "EXPIRED"
    HELD = "HELD"
    COMPLETED = "COMPLETED"
    FAILED = "FAILED"
    WITHDRAWN = "WITHDRAWN"
    RENEWED = "RENEWED"
    LOOKUP = "LOOKUP"
    RESOLVED = "RESOLVED"
    RECONCILED = "RECONCILED"  # resolved by a reconciler
    REDACTED = "REDACTED"
    CORRECTED = "CORRECTED"
    ERASED = "ERASED"
    # The rest reach the caller as errors.
    LEASE_LOST = "LEASE_LOST"
    LATE_COMPLETE = "LATE_COMPLETE"  # LEASE_LOST, with evidence that the work ran twice
    ALREADY_FINISHED = "ALREADY_FINISHED"
    NOT_IN_DOUBT = "NOT_IN_DOUBT"
    OWNER_MAY_RENEW = "OWNER_MAY_RENEW"  # NOT_IN_DOUBT to a reconciler, just after an outage
    WORK_RAN = "WORK_RAN"
    NOT_FINISHED = "NOT_FINISHED"
    RECORD_CHANGED = "RECORD_CHANGED"
    NOT_HTTP = "NOT_HTTP"  # an operator's result for an HTTP request lacks its status or type


# After these, every copy of the record's earlier result is wrong.
REPLACES_RESULT = frozenset([Verdict.REDACTED, Verdict.CORRECTED, Verdict.ERASED])


class Answer(Struct, gc=False):
    """A verdict, and the record as it stood afterwards."""

    verdict: Verdict
    record: Record | None
    now: int
    # While the key is in progress: how long until time alone would change the answer.
    pending_for: int = 0
    # The engine fills in the rest.
    version: int = 0
    # If Redis gave the answer: when its copy was read from the store.
    copied_at: int = 0

    @property
    def cached(self) -> bool:
        return self.copied_at != 0
