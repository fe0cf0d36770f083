"""The answers that a middleware or interceptor gives itself, without running the app."""

import enum
import logging

from semel._values.keys import key_hash
from semel.errors import (
    ExpiredError,
    InProgressError,
    MismatchError,
    OutcomeUnknownError,
    SemelError,
)

log = logging.getLogger("semel")

PROBLEM_HEADER = "Idempotency-Problem"


class Problem(enum.Enum):
    """Why a request is refused. The value is its title."""

    KEY_MISSING = "This request needs an idempotency key"
    KEY_MALFORMED = "The idempotency key is malformed"
    BODY_UNREADABLE = "The request's body cannot be read"
    UNAUTHENTICATED = "The request is not authenticated"
    IN_PROGRESS = "A request with this key is still in progress"
    HELD = "A request with this key has an unknown outcome"
    LENGTH_REQUIRED = "This request needs a Content-Length"
    BODY_TOO_LARGE = "The request's body is too large"
    MISMATCH = "This key was used for a different request"
    EXPIRED = "This key was used, and its response has expired"
    UNAVAILABLE = "The idempotency key cannot be checked"

    @property
    def slug(self) -> str:
        return self.name.lower().replace("_", "-")


_UNSETTLED = (Problem.IN_PROGRESS, Problem.HELD)


class Refusal(Exception):
    """Raised to refuse a request before the app runs. The detail is safe to show to its sender."""

    def __init__(
        self,
        problem: Problem,
        detail: str,
        retry_after: float | None = None,
        challenge: str | None = None,
    ) -> None:
        super().__init__(problem, detail)
        self.problem = problem
        self.detail = detail
        self.retry_after = retry_after
        self.challenge = challenge


class NoAccount(Refusal):
    """The request has no credential at all, so it is a guest's if the route serves guests."""

    def __init__(self, detail: str, challenge: str | None = None) -> None:
        super().__init__(Problem.UNAUTHENTICATED, detail, challenge=challenge)


def is_unsettled(slug: str, text: str) -> bool:
    """Whether an app is relaying another Semel's "in progress" or "unknown outcome" refusal.

    `slug` is the answer's problem header. Its `text` counts too, because a handler that relays
    an answer often copies the status and the body, and no headers.
    """
    return any(slug == problem.slug or problem.value in text for problem in _UNSETTLED)


def refusal_for(error: SemelError, compared: str, key: str = "") -> Refusal:
    """Explain why a claim was not granted. `compared` lists what a retry must repeat."""
    match error:
        case InProgressError():
            return Refusal(Problem.IN_PROGRESS, "Send it again shortly.", error.retry_after)
        case OutcomeUnknownError():
            detail = "It may have taken effect, and will not run again until that is known."
            advice = f" When you ask about it, quote {key_hash(key)}." if key else ""
            return Refusal(Problem.HELD, detail + advice)
        case MismatchError():
            return Refusal(
                Problem.MISMATCH,
                f"Repeat the first request, or use a new key. A retry has the same {compared}.",
            )
        case ExpiredError():
            return Refusal(Problem.EXPIRED, "Find out what happened before you use a new key.")
    # An outage, or a wrong token or namespace. The cause is for the operator, not the sender.
    log.error("refused a request because its key could not be claimed: %s", error)
    return Refusal(Problem.UNAVAILABLE, "This attempt did not run. Retry with the same key.", 1)
