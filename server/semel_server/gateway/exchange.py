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
    """What all exchanges share."""

    budget: Budget
    client_timeout: float
    limit: int
    """Of the exchanges that are not late, and again of those that are."""
    in_flight: dict["Exchange", asyncio.Task[object] | None] = field(default_factory=dict)
    late: set["Exchange"] = field(default_factory=set)
    """Those whose clients have been told of a timeout, and whose answers are still awaited."""

    def check_room(self) -> None:
        """An exchange outlives a client that hangs up, so a limit on connections is not enough."""
        if len(self.in_flight) - len(self.late) > self.limit:
            raise Refused(GatewayProblem.BUSY, "It has too many requests in progress.")

    @property
    def too_many_late(self) -> bool:
        """No more work may begin under a key."""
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
        """The rules have taken the request, and so record its response, even to observe."""

    @property
    @abstractmethod
    def late(self) -> bool:
        """The client waits no longer, so what the upstream sends now is only stored."""

    @abstractmethod
    def dismiss_client(self, refused: Refused) -> None:
        """End the client's wait. The request goes on, so that its answer can be stored."""
