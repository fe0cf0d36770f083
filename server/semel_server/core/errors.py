"""The server's errors: refusals of calls, bad settings and store failures."""

from enum import StrEnum


class Reason(StrEnum):
    """The stable `google.rpc.ErrorInfo` reasons."""

    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    UNKNOWN_NAMESPACE = "UNKNOWN_NAMESPACE"
    LEASE_LOST = "LEASE_LOST"
    ALREADY_FINISHED = "ALREADY_FINISHED"
    NOT_IN_DOUBT = "NOT_IN_DOUBT"
    WORK_RAN = "WORK_RAN"
    NOT_FINISHED = "NOT_FINISHED"
    RECORD_CHANGED = "RECORD_CHANGED"
    PLACEMENT_CONFLICT = "PLACEMENT_CONFLICT"
    STORE_UNAVAILABLE = "STORE_UNAVAILABLE"
    STORE_LOST_WRITES = "STORE_LOST_WRITES"
    HOME_UNAVAILABLE = "HOME_UNAVAILABLE"
    OVERLOADED = "OVERLOADED"
    REPLY_TOO_LARGE = "REPLY_TOO_LARGE"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    CORRUPT_RECORD = "CORRUPT_RECORD"
    INTERNAL = "INTERNAL"


class Refusal(Exception):
    """An error for a caller. Its message never holds a key, a token or a payload."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message


INTERNAL = Refusal(Reason.INTERNAL, "the server failed; its log has the cause")


class ConfigError(Exception):
    """The server cannot start as configured. The message is one line, with no password."""


class StoreError(Exception):
    """A store did not confirm a call. If the call was a write, it may have been applied."""
