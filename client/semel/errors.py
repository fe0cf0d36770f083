"""Everything that the client raises. Each error can be pickled, as task queues do."""

from typing import Any

import grpc


class SemelError(Exception):
    """The base of Semel's errors.

    `reason` is a stable name such as "LEASE_LOST", and `code` the gRPC status, if there was one.
    `unrecorded` means that the work succeeded but its result could not be stored. `value` is
    then what the work returned.
    """

    reason: str = ""
    code: grpc.StatusCode | None = None
    unrecorded: bool = False
    value: Any = None


class InProgressError(SemelError):
    """Another attempt owns the key. Ask again in `retry_after` seconds."""

    reason = "IN_PROGRESS"

    def __init__(self, message: str, *, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class MismatchError(SemelError):
    """The key was first used with another payload."""

    reason = "MISMATCH"


class ExpiredError(SemelError):
    """The key was used, and its result is no longer kept."""

    reason = "EXPIRED"


class OutcomeUnknownError(SemelError):
    """An earlier attempt may have acted. The key is held until someone finds out."""

    reason = "HELD"


class StoredError(SemelError):
    """The replay of a final failure. `data` holds what `error_data=` chose."""

    reason = "STORED_ERROR"

    def __init__(self, type_name: str, message: str, data: dict[str, Any]) -> None:
        super().__init__(type_name, message, data)
        self.type_name = type_name
        self.message = message
        self.data = data

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}" if self.message else self.type_name


class ResultOmittedError(SemelError):
    """The operation has finished, but its result was not stored or cannot be rebuilt."""

    reason = "RESULT_OMITTED"


class LeaseLostError(SemelError):
    """This attempt no longer owns the key."""

    reason = "LEASE_LOST"


class AlreadyFinishedError(LeaseLostError):
    """This attempt has already ended in another way."""

    reason = "ALREADY_FINISHED"


class UnavailableError(SemelError):
    """The service gave no answer in time. A write may have landed."""

    reason = "UNAVAILABLE"


class InvalidArgumentError(SemelError, ValueError):
    """An input or a setting is malformed or over its limit. Nothing was changed."""

    reason = "INVALID_ARGUMENT"


class UnknownNamespaceError(SemelError):
    """The server has no such namespace."""

    reason = "UNKNOWN_NAMESPACE"


class AuthError(SemelError):
    """The bearer token is missing or unknown, or lacks the namespace or the role."""


class ReceiptError(SemelError):
    """A receipt cannot protect work on this connection, so the work was not committed."""

    reason = "RECEIPT"
