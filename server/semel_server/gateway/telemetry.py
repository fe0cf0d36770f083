"""The gateway's metrics, and its log line for each request."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from msgspec import Struct
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

import semel
from semel.asgi import Scope
from semel_server.gateway.budget import Budget
from semel_server.gateway.headers import values
from semel_server.gateway.problems import GatewayProblem
from semel_server.gateway.transit import Transit
from semel_server.telemetry.families import CONTENT_TYPE, counter, gauge, histogram
from semel_server.telemetry.logs import LogWriter
from semel_server.telemetry.recorder import SECONDS, Histogram

_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")


class _RequestLine(Struct, gc=False, omit_defaults=True):
    """It has the route's name and not the path, in which clients put keys and tokens too."""

    time: datetime
    level: str
    event: str
    decision: str
    status: int
    route: str = ""
    method: str = ""
    ms: float = 0.0
    attempt: int = 0
    problem: str = ""
    cause: str = ""
    trace_id: str = ""


class Telemetry(Collector):
    """Is changed only on the event loop, and read from the ops port's threads."""

    def __init__(
        self, writer: LogWriter | None, budget: Budget, connections: Callable[[], int]
    ) -> None:
        self._writer = writer if writer and writer.level <= logging.INFO else None
        self._budget = budget
        self._connections = connections
        self._requests: Counter[tuple[str, str, str]] = Counter()
        self._problems: Counter[tuple[str, str]] = Counter()
        self._seconds: dict[tuple[str, str], Histogram] = defaultdict(lambda: Histogram(SECONDS))
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def request(self, route: str, scope: Scope, transit: Transit, seconds: float) -> None:
        if transit.forwarded:
            decision = "ran" if transit.attempt else "passed"
        else:
            decision = "replayed" if transit.replayed else "refused"
        self._count(route, decision, transit.status, transit.problem)
        self._seconds[route, decision].observe(seconds)
        if self._writer:
            trace = _TRACEPARENT.match(b"".join(values(scope["headers"], b"traceparent")))
            line = _RequestLine(
                datetime.now(UTC),
                "info",
                "request",
                decision,
                transit.status,
                route,
                scope["method"],
                round(seconds * 1000, 2),
                transit.attempt,
                transit.problem,
                transit.cause,
                trace[1].decode() if trace else "",
            )
            self._writer.put(line)

    def unread_request(self, problem: GatewayProblem) -> None:
        """A connection refused a request before it had a route."""
        self._count("", "refused", problem.status, problem.slug)
        if self._writer:
            line = _RequestLine(datetime.now(UTC), "info", "request", "refused", problem.status)
            line.problem = problem.slug
            self._writer.put(line)

    def _count(self, route: str, decision: str, status: int, problem: str) -> None:
        self._requests[route, decision, f"{status // 100}xx" if status else "none"] += 1
        if problem:
            self._problems[route, problem] += 1

    def page(self) -> tuple[int, str, bytes]:
        return 200, CONTENT_TYPE, generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        yield counter(
            "semel_gateway_requests", "Requests.", "route decision status", self._requests
        )
        yield counter(
            "semel_gateway_problems",
            "Answers that the gateway gave in place of the upstream's.",
            "route problem",
            self._problems,
        )
        yield counter(
            "semel_gateway_observed",
            "What enforcing would have done, on routes that only observe.",
            "operation would",
            {
                (operation, would): number
                for operation, counts in semel.observed().items()
                for would, number in counts.items()
            },
        )
        yield histogram(
            "semel_gateway_request_seconds",
            "From a request's headers to the end of its response.",
            "route decision",
            self._seconds,
        )
        for name, text, value in (
            ("connections", "Clients' open connections.", self._connections()),
            ("buffered_bytes", "Bytes of the budget that are in use.", self._budget.used),
            ("max_buffered_bytes", "The budget.", self._budget.limit),
        ):
            yield gauge(f"semel_gateway_{name}", text, "", {(): value})
