"""The answers that a front door gives itself, without running the app."""

import enum
import logging
from contextlib import suppress

from grpc import StatusCode

from semel import (
    ExpiredError,
    InProgressError,
    MismatchError,
    OutcomeUnknownError,
    SemelError,
    current,
)
from semel._attempt.current import Work

log = logging.getLogger("semel")


class Problem(enum.Enum):
    """Each has an HTTP status, a gRPC status and a title."""

    KEY_MISSING = 400, StatusCode.INVALID_ARGUMENT, "This request needs an idempotency key"
    KEY_MALFORMED = 400, StatusCode.INVALID_ARGUMENT, "The idempotency key is malformed"
    BODY_UNREADABLE = 400, StatusCode.INVALID_ARGUMENT, "The request's body cannot be read"
    UNAUTHENTICATED = 401, StatusCode.UNAUTHENTICATED, "The request is not authenticated"
    IN_PROGRESS = 409, StatusCode.ABORTED, "A request with this key is still in progress"
    HELD = 409, StatusCode.FAILED_PRECONDITION, "A request with this key has an unknown outcome"
    LENGTH_REQUIRED = 411, StatusCode.INVALID_ARGUMENT, "This request needs a Content-Length"
    BODY_TOO_LARGE = 413, StatusCode.INVALID_ARGUMENT, "The request's body is too large"
    MISMATCH = 422, StatusCode.INVALID_ARGUMENT, "This key was used for a different request"
    EXPIRED = 422, StatusCode.INVALID_ARGUMENT, "This key was used, and its response has expired"
    UNAVAILABLE = 503, StatusCode.UNAVAILABLE, "The idempotency key cannot be checked"

    def __init__(self, status: int, code: StatusCode, title: str) -> None:
        self.status = status
        self.code = code
        self.title = title

    @property
    def slug(self) -> str:
        return self.name.lower().replace("_", "-")


class Refusal(Exception):
    """Ends a request before the app runs. The detail is safe to show to whoever sent it."""

    def __init__(self, problem: Problem, detail: str, retry_after: float | None = None) -> None:
        super().__init__(problem, detail)
        self.problem = problem
        self.detail = detail
        self.retry_after = retry_after


def is_unsettled(answer: str) -> bool:
    """Whether an app is passing on another front door's word that it has no outcome yet."""
    return Problem.IN_PROGRESS.title in answer or Problem.HELD.title in answer


def refusal_for(error: SemelError, claim: Work) -> Refusal:
    """Explain why a claim was not granted."""
    match error:
        case InProgressError():
            with suppress(LookupError):
                if (current().scope, current().key) == (claim.scope, claim.key):
                    raise RuntimeError(
                        "Semel is installed twice on this request's path, and waits for itself. "
                        "Remove one, or give each its own operation=."
                    )
            return Refusal(Problem.IN_PROGRESS, "Send it again shortly.", error.retry_after)
        case OutcomeUnknownError():
            return Refusal(
                Problem.HELD,
                "It may have taken effect, and will not run again until that is known.",
            )
        case MismatchError():
            return Refusal(Problem.MISMATCH, "Repeat the first request, or use a new key.")
        case ExpiredError():
            return Refusal(Problem.EXPIRED, "Find out what happened before you use a new key.")
    # An outage, or a wrong token or namespace. The cause is for the operator, not the sender.
    log.error("refused a request because its key could not be claimed: %s", error)
    return Refusal(Problem.UNAVAILABLE, "This attempt did not run. Retry with the same key.", 1)
