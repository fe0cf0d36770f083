"""The gateway's metrics, and its log line for each request."""

import logging
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sized
from datetime import UTC, datetime

from msgspec import Struct
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

import semel
from semel_server.gateway.exchange import Exchange, Traffic
from semel_server.gateway.headers import values
from semel_server.gateway.problems import GatewayProblem
from semel_server.gateway.reconciling.reporting import ReconcilerMetrics
from semel_server.telemetry.families import counter, gauge, histogram
from semel_server.telemetry.logs import LogWriter
from semel_server.telemetry.process import MetricsPage
from semel_server.telemetry.recorder import SECONDS, Histogram

log = logging.getLogger(__name__)

_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")


class _RequestLine(Struct, gc=False, omit_defaults=True):
    """The log line for one request.

    It has the route's name and not the path, in which clients put keys and tokens too.
    """

    time: datetime
    level: str
    event: str
    decision: str
    status: int | str
    route: str = ""
    method: str = ""
    ms: float = 0.0
    attempt: int = 0
    problem: str = ""
    cause: str = ""
    trace_id: str = ""


class Telemetry(Collector):
    """Counts and logs the gateway's requests.

    It is changed only on the event loop, and read from the ops port's threads.
    """

    def __init__(
        self, writer: LogWriter | None, traffic: Traffic, client: semel.AsyncClient
    ) -> None:
        self._writer = writer if writer and writer.level <= logging.INFO else None
        self._traffic = traffic
        self._client = client
        self.connections: Callable[[], Sized] = tuple
        self._late: Counter[tuple[str, str]] = Counter()
        self._requests: Counter[tuple[str, str, str]] = Counter()
        self._problems: Counter[tuple[str, str]] = Counter()
        self._seconds: dict[tuple[str, str], Histogram] = defaultdict(lambda: Histogram(SECONDS))
        self.reconcilers = ReconcilerMetrics()
        self.page = MetricsPage(self, self.reconcilers)

    def request(self, route: str, exchange: Exchange) -> None:
        """Count and log a request whose client has had its answer, or has left."""
        seconds = time.perf_counter() - exchange.began
        if exchange.forwarded:
            decision = "ran" if exchange.attempt else "passed"
        else:
            decision = "replayed" if exchange.replayed else "refused"
        self._count(route, decision, exchange.status, exchange.problem)
        self._seconds[route, decision].observe(seconds)
        if self._writer:
            line = _RequestLine(
                datetime.now(UTC),
                "info",
                "request",
                decision,
                exchange.status,
                route,
                exchange.method,
                round(seconds * 1000, 2),
                exchange.attempt,
                exchange.problem,
                exchange.cause,
                _trace_id(exchange),
            )
            self._writer.put(line)

    def late_request(self, route: str, exchange: Exchange) -> None:
        """Count and log the end of a request whose client had been told that it timed out."""
        ms = round((time.perf_counter() - exchange.began) * 1000, 2)
        line = {"route": route, "ms": ms, "trace_id": _trace_id(exchange)}
        self._late[route, "answered" if exchange.late_status else "unanswered"] += 1
        if exchange.late_status:
            log.info("late_answer", extra=line | {"status": exchange.late_status})
        else:
            log.warning("no_late_answer", extra=line | {"cause": exchange.cause})

    def unread_request(self, problem: GatewayProblem) -> None:
        """Count and log a request that its connection refused."""
        self._count("", "refused", problem.status, problem.slug)
        if self._writer:
            line = _RequestLine(datetime.now(UTC), "info", "request", "refused", problem.status)
            line.problem = problem.slug
            self._writer.put(line)

    def _count(self, route: str, decision: str, status: int | str, problem: str) -> None:
        kind = f"{status // 100}xx" if isinstance(status, int) else status
        self._requests[route, decision, kind if status else "none"] += 1
        if problem:
            self._problems[route, problem] += 1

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
            "What enforcing would have done, on routes that only observe. Also `no_key`, on any.",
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
        yield counter(
            "semel_gateway_late_requests",
            "Requests that went on after their client's 504, by how they ended.",
            "route outcome",
            self._late,
        )
        budget, waiting = self._traffic.budget, self._client.unrecorded()
        yield counter(
            "semel_gateway_dropped_results",
            "Results and withdrawals given up, because too much was waiting to be recorded.",
            "",
            {(): waiting.dropped},
        )
        for name, text, value in (
            ("connections", "Clients' open connections.", len(self.connections())),
            ("late_answers_due", "Requests that go on after a 504.", len(self._traffic.late)),
            ("unrecorded_results", "Results that wait to be recorded.", waiting.results),
            ("unrecorded_age_seconds", "The longest that one has waited.", waiting.oldest),
            ("unrecorded_withdrawals", "Claims that wait to be withdrawn.", waiting.withdrawals),
            ("unrecorded_bytes", "The memory that those two take.", waiting.size),
            ("buffered_bytes", "Bytes of the budget that are in use.", budget.used),
            ("max_buffered_bytes", "The budget.", budget.limit),
        ):
            yield gauge(f"semel_gateway_{name}", text, "", {(): value})


def relog_recording(record: logging.LogRecord) -> bool:
    """A filter for the client's logger, which gives its lines about unrecorded results an event.

    The log drops a library's arguments, and here the first says which result is meant. It ends with
    the scope, which holds the account and so is left out.
    """
    if record.module != "recorder" or not (isinstance(record.args, tuple) and record.args):
        return True
    subject, *others = record.args
    message = record.msg % (str(subject).partition(" in scope ")[0], *others)
    log.log(record.levelno, "recording", extra={"detail": message})
    return False


def _trace_id(exchange: Exchange) -> str:
    trace = _TRACEPARENT.match(b"".join(values(exchange.headers, b"traceparent")))
    return trace[1].decode() if trace else ""
