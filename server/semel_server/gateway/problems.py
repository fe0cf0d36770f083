"""The answers that the gateway gives as a proxy. Those about a key are the middleware's."""

import enum

from semel._for_server.http import problem_document
from semel_server.gateway.headers import RawHeaders


class GatewayProblem(enum.Enum):
    """Each has a status and a title."""

    MALFORMED = 400, "The request cannot be passed on"
    TOO_SLOW = 408, "The request was sent too slowly"
    HEADERS_TOO_LARGE = 431, "The request's headers are too large"
    INTERNAL = 500, "The gateway failed"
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


class Refused(Exception):
    """Ends a request with a problem. The detail is safe to show to whoever sent it."""

    def __init__(self, problem: GatewayProblem, detail: str) -> None:
        super().__init__(problem, detail)
        self.problem = problem
        self.detail = detail

    def answer(self) -> tuple[int, RawHeaders, bytes]:
        problem = self.problem
        passing = problem in (GatewayProblem.BUSY, GatewayProblem.UPSTREAM_UNREACHABLE)
        response = problem_document(
            problem.slug, problem.status, problem.title, self.detail, 1 if passing else None
        )
        headers = [(name.lower().encode(), value.encode()) for name, value in response.headers]
        return response.status, headers, response.body
