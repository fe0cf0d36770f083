"""Semel's client: run a retried operation once, and hand every retry the first result."""

from semel import limits, receipts
from semel._api.client import AsyncClient, Client
from semel._api.consumer import Delivery
from semel._api.tracking import Tracked, track
from semel._attempt.block import AsyncAttempt, Attempt
from semel._attempt.current import Work, current
from semel._attempt.observing import observed
from semel._attempt.reconciled import NOTHING_HAPPENED
from semel._values.keys import wire_scope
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
from semel.model import Checkpoint, Claim, Outcome, Record, Result, State, Unrecorded

__all__ = [
    "NOTHING_HAPPENED",
    "AlreadyFinishedError",
    "AsyncAttempt",
    "AsyncClient",
    "Attempt",
    "AuthError",
    "Checkpoint",
    "Claim",
    "Client",
    "Delivery",
    "ExpiredError",
    "InProgressError",
    "InvalidArgumentError",
    "LeaseLostError",
    "MismatchError",
    "Outcome",
    "OutcomeUnknownError",
    "ReceiptError",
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
    "limits",
    "observed",
    "receipts",
    "track",
    "wire_scope",
]
