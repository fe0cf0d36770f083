"""What the server keeps about one key.

Records are stored as arrays, so the order of fields and the numbers of enum members are part of
the stored format: add only at the end, with a default. Times are the store's, in microseconds
since the epoch.

The first release's records end at `history`, so each of the later fields defaults to the safe
reading. The structs forbid unknown fields only so that `codec` notices them and keeps them.
"""

from enum import IntEnum
from functools import cache
from hashlib import sha256

from msgspec import Struct


class Status(IntEnum):
    STARTED = 1
    FINISHED = 2
    RETRYABLE = 3
    UNKNOWN = 4
    TOMBSTONE = 5


class Action(IntEnum):
    """What an entry of the history says happened."""

    GRANTED = 1
    TAKEN_OVER = 2
    COMPLETED = 3
    FAILED_RETRYABLE = 4
    FAILED_FINAL = 5
    FAILED_UNKNOWN = 6
    LATE_COMPLETE_REFUSED = 7
    RESOLVED_WITH_RESULT = 8
    RESOLVED_AS_NOT_RUN = 9
    REDACTED = 10
    CORRECTED = 11
    ERASED = 12
    RAN_UNPROTECTED = 13


class Source(IntEnum):
    """Where a result came from, as its sender said."""

    UNSPECIFIED = 0
    WORK = 1
    RECONCILED = 2
    ADOPTED = 3
    RECEIPT = 4


# Names and values, in order of name.
Labels = tuple[tuple[str, str], ...]


class Stored(Struct, frozen=True, array_like=True, gc=False, forbid_unknown_fields=True):
    """The base of a record and its parts."""


class Result(Stored, frozen=True):
    code: int = 0
    headers: tuple[tuple[str, str], ...] = ()
    body: bytes = b""
    failed: bool = False
    omitted: bool = False

    @property
    def size(self) -> int:
        """The bytes that count against the limit."""
        if not self.headers:
            return len(self.body)
        return len(self.body) + sum([len(f"{n}{v}".encode()) for n, v in self.headers])


class Checkpoint(Stored, frozen=True):
    sequence: int
    data: bytes


class Event(Stored, frozen=True):
    at: int
    # An Action, or a number that a later release gave to one.
    action: int
    attempt: int
    who: str
    where: str
    note: str = ""
    # A Source, or a number that a later release gave to one.
    source: int = 0
    # The code of a result that was refused as late.
    code: int = 0
    # The grant's caller was to find out what earlier attempts did. None where nobody noted that.
    reconciling: bool | None = None


class Counts(Struct, frozen=True, array_like=True, gc=False):
    """How many attempts ended in each way. Each attempt is in one of the first four counts."""

    # They sent a result of their own work.
    reported: int = 0
    not_run: int = 0
    unknown: int = 0
    # Their outcome was unknown until someone found that nothing had happened.
    ruled_out: int = 0
    late: int = 0
    # Someone found that the work had happened, without saying which attempt did it.
    found: bool = False


class Tally(Struct, frozen=True, array_like=True, gc=False):
    """A summary of a record's runs, which outlasts the events that are cut from its history.

    `rules.runs` makes and reads it.
    """

    # The last event that it covers.
    at: int = 0
    action: int = 0
    attempt: int = 0
    # The counts of the first attempts, and then a byte of facts for each later one.
    counted: int = 0
    counts: Counts = Counts()
    facts: bytes = b""
    source: int = 0


class Observed(Struct, frozen=True, array_like=True, gc=False):
    """Counts the runs that began without a grant, because their callers only observe."""

    runs: int = 0
    # The latest of those Claims, so that a resend is not counted again.
    attempt_ids: tuple[str, ...] = ()


class Record(Stored, frozen=True):
    namespace: str
    scope: str
    key: str
    fingerprint: str
    status: Status
    attempt: int
    created_at: int
    updated_at: int
    expires_at: int
    forget_at: int
    token: str = ""
    attempt_id: str = ""
    lease: int = 0
    lease_ends_at: int = 0
    # An attempt before the current one lapsed or failed as unknown.
    previous_unknown: bool = False
    hold: bool = False
    result: Result | None = None
    checkpoint: Checkpoint | None = None
    message: str = ""
    # The attempts and tokens of earlier owners, to recognise a late Complete.
    revoked: tuple[tuple[int, str], ...] = ()
    history: tuple[Event, ...] = ()
    strict_fingerprint: str = ""
    # Every attempt that has ended said that nothing saw its payload.
    unbound: bool = False
    # Every attempt whose outcome is open commits with a receipt, so a retry can settle the doubt.
    has_receipt: bool = False
    # The result is an HTTP response.
    http: bool = False
    # The longest retention that a grant asked for, or 0.
    retention: int = 0
    # An erasure took the checkpoint, so no attempt can know how far the work got.
    checkpoint_erased: bool = False
    # An attempt whose outcome is open is known to have had no receipt, so finding none proves
    # nothing. Where neither this nor `has_receipt` is set, its caller did not say.
    lacks_receipt: bool = False
    # The attempt ids of Claims that their callers took back, to refuse one that lands late.
    withdrawn: tuple[str, ...] = ()
    # The attempts and attempt ids of leases that were taken over, to recognise a late withdrawal.
    taken_over: tuple[tuple[int, str], ...] = ()
    labels: Labels = ()
    # Set once a caller that only observes has used the key.
    observed: Observed | None = None
    # The attempt that was the latest at an erasure. What it sends afterwards is erased too.
    erased_attempt: int = 0
    # Set once the history has been cut.
    tally: Tally | None = None


ID_BYTES = 32


@cache
def namespace_prefix(namespace: str) -> bytes:
    """The start of every id in a namespace."""
    return sha256(namespace.encode()).digest()[:4]


def key_digest(key: str) -> bytes:
    """The part of an id that follows the namespace's prefix. Logs show it in place of the key."""
    return sha256(key.encode()).digest()[:8]


def revision(record: Record) -> str:
    """A hash of a record's state. Every change adds to its history or moves `updated_at`."""
    marks = [(event.at, int(event.action)) for event in record.history]
    return sha256(f"{record.created_at} {record.updated_at} {marks}".encode()).hexdigest()[:16]


def record_id(namespace: str, scope: str, key: str) -> bytes:
    """The 32 bytes under which a record is stored.

    The longest triple would not fit in a Postgres index, hence a hash. Its layout makes a
    namespace, and a key across its scopes, each one range of ids. No part may hold NUL, so no two
    triples join to the same text.
    """
    whole = sha256(f"{namespace}\0{scope}\0{key}".encode()).digest()
    return namespace_prefix(namespace) + key_digest(key) + whole[:20]
