"""Semel's client: run a retried operation once, and hand every retry the first result."""

from semel import limits, receipts
from semel._api.client import AsyncClient, Client
from semel._api.consumer import Delivery
from semel._api.reconciling.loop import AsyncReconciler, Reconciler
from semel._api.tracking import Tracked, track
from semel._attempt.block import AsyncAttempt, Attempt
from semel._attempt.current import Work, current
from semel._attempt.doubt import Doubt
from semel._attempt.observing import observed
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._values.keys import downstream_key, wire_scope
from semel.errors import (
    AlreadyFinishedError,
    AuthError,
    ExpiredError,
    InProgressError,
    InvalidArgumentError,
    LeaseLostError,
    MismatchError,
    OutcomeUnknownError,
    ReceiptError,
    ResultOmittedError,
    SemelError,
    StoredError,
    UnavailableError,
    UnknownNamespaceError,
)
from semel.model import Checkpoint, Claim, Findings, Outcome, Record, Result, State, Unrecorded

# The only source of the version. After changing it, run `make version`.
__version__ = "0.3.0"

__all__ = [
    "NOTHING_HAPPENED",
    "AlreadyFinishedError",
    "AsyncAttempt",
    "AsyncClient",
    "AsyncReconciler",
    "Attempt",
    "AuthError",
    "Checkpoint",
    "Claim",
    "Client",
    "Delivery",
    "Doubt",
    "ExpiredError",
    "Findings",
    "InProgressError",
    "InvalidArgumentError",
    "LeaseLostError",
    "MismatchError",
    "Outcome",
    "OutcomeUnknownError",
    "ReceiptError",
    "Reconciler",
    "Record",
    "Result",
    "ResultOmittedError",
    "SemelError",
    "State",
    "StoredError",
    "Tracked",
    "UnavailableError",
    "UnknownNamespaceError",
    "Unrecorded",
    "Work",
    "current",
    "downstream_key",
    "limits",
    "observed",
    "receipts",
    "track",
    "wire_scope",
]
