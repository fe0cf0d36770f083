"""Semel's client: run a retried operation once, and hand every retry the first result."""

from semel import limits, receipts
from semel.attempt import AsyncAttempt, Attempt
from semel.client import AsyncClient, Client
from semel.consumer import Delivery
from semel.decorator import NOTHING_HAPPENED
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
from semel.keys import wire_scope
from semel.model import Checkpoint, Claim, Outcome, Record, Result, State
from semel.work import Work, current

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
    "UnavailableError",
    "UnknownNamespaceError",
    "Work",
    "current",
    "limits",
    "receipts",
    "wire_scope",
]
