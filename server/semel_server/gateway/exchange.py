"""What an HTTP request and a gRPC call have in common while they are in the gateway."""

import asyncio
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from semel_server.gateway.budget import Budget, BudgetShare
from semel_server.gateway.headers import RawHeaders
from semel_server.gateway.problems import GatewayProblem, Refused


@dataclass
class Traffic:
    """The requests in flight, and the limits that they share."""

    budget: Budget
    client_timeout: float
    limit: int
    """The most exchanges in flight. Late ones are counted apart, against the same number."""
    in_flight: dict["Exchange", asyncio.Task[object] | None] = field(default_factory=dict)
    late: set["Exchange"] = field(default_factory=set)
    """The exchanges whose clients were told of a timeout, and whose answers are still awaited."""

    def check_room(self) -> None:
        """Raise Refused if too many requests are in flight.

        An exchange outlives a client that hangs up, so a limit on connections is not enough.
        """
        if len(self.in_flight) - len(self.late) > self.limit:
            raise Refused(GatewayProblem.BUSY, "It has too many requests in progress.")

    @property
    def too_many_late(self) -> bool:
        """Whether so many late answers are awaited that no more work may begin under a key."""
        return len(self.late) >= self.limit


class Exchange(ABC):
    """One request and its answer, as the time limits, the drain and the telemetry see them."""

    forwarded = False
    """The request has reached the proxy. Until then, whatever is read or sent is held whole."""
    attempt = 0
    """Not 0 if the upstream runs under a key."""
    status: int | str = 0
    """What the client was sent: HTTP's number, or the name of gRPC's code."""
    late_status: int | str = 0
    """The status of an answer that came whole after the client's wait had ended."""
    replayed = False
    problem = ""
    cause = ""

    def __init__(self, traffic: Traffic, method: str, headers: RawHeaders) -> None:
        self.began = time.perf_counter()
        self.traffic = traffic
        self.method = method
        self.headers = headers
        self.share = BudgetShare(traffic.budget)

    @property
    @abstractmethod
    def keyed(self) -> bool:
        """Whether the request has a key, so that its response is recorded, even to observe."""

    @property
    @abstractmethod
    def late(self) -> bool:
        """Whether the client's wait has ended, so that the upstream's answer is only stored."""

    @abstractmethod
    def dismiss_client(self, refused: Refused) -> None:
        """End the client's wait. The request goes on, so that its answer can be stored."""
