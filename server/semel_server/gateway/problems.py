"""The gateway's own error responses. Those about a key come from the middleware."""

import enum

from semel._for_server.grpc import Verdict
from semel._for_server.http import problem_document
from semel_server.gateway.headers import RawHeaders


class GatewayProblem(enum.Enum):
    """The errors that the gateway itself answers with, each with an HTTP status and a title."""

    MALFORMED = 400, "The request cannot be passed on"
    TOO_SLOW = 408, "The request was sent too slowly"
    HEADERS_TOO_LARGE = 431, "The request's headers are too large"
    INTERNAL = 500, "The gateway failed"
    UNKNOWN_METHOD = 501, "The gateway does not know this method's types"
    UPSTREAM_UNREACHABLE = 502, "The service cannot be reached"
    UPSTREAM_FAILED = 502, "The service gave no valid answer"
    BUSY = 503, "The gateway is busy"
    UPSTREAM_TIMEOUT = 504, "The service did not answer in time"

    def __init__(self, status: int, title: str) -> None:
        self.status = status
        self.title = title

    @property
    def slug(self) -> str:
        return self.name.lower().replace("_", "-")

    @property
    def retry_after(self) -> int | None:
        """The seconds to send as Retry-After, for a problem that is temporary."""
        return 1 if self in (GatewayProblem.BUSY, GatewayProblem.UPSTREAM_UNREACHABLE) else None


class Refused(Exception):
    """Ends a request with a problem. The detail is safe to show to whoever sent it."""

    def __init__(self, problem: GatewayProblem, detail: str) -> None:
        super().__init__(problem, detail)
        self.problem = problem
        self.detail = detail

    def answer(self, cors: RawHeaders, *, closing: bool = False) -> tuple[int, RawHeaders, bytes]:
        """The status, headers and body to send, whether the app or the connection sends them."""
        problem = self.problem
        response = problem_document(
            problem.slug, problem.status, problem.title, self.detail, problem.retry_after
        )
        headers = [(name.lower().encode(), value.encode()) for name, value in response.headers]
        if closing or problem is GatewayProblem.TOO_SLOW:
            headers.append((b"connection", b"close"))
        return response.status, headers + cors, response.body


def instead_of_upstream(problem: GatewayProblem, *, may_have_run: bool) -> tuple[Refused, Verdict]:
    """The answer when the upstream has given none, and what it means for the key."""
    if may_have_run:
        return Refused(problem, "The request may have taken effect."), "unknown"
    return Refused(problem, "This attempt did not run."), "unused"
