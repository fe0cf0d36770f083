"""A reconciler's log lines and metrics, in the server's style."""

import logging
from collections.abc import Iterable

from msgspec.structs import asdict
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

import semel
from semel._for_server import Finding
from semel_server.telemetry.families import counter, gauge

log = logging.getLogger(__name__)


class LoggedReconciler(semel.AsyncReconciler):
    """A reconciler that logs events with fields, as the log drops a library's arguments."""

    def _log_finding(self, key: str, attempt: int, finding: Finding, why: str) -> None:
        fields = {"operation": self.operation, "key_hash": key, "attempt": attempt}
        level = logging.WARNING if finding in ("not_known", "unusable") else logging.INFO
        log.log(level, "finding", extra={**fields, "finding": finding, "why": why})

    def _log_outage(self, error: semel.SemelError) -> None:
        log.warning("reconciler_waiting", extra={"operation": self.operation, "why": str(error)})


class ReconcilerMetrics(Collector):
    """The Prometheus collector for reconcilers. The ops port's threads read it."""

    def __init__(self) -> None:
        self.reconcilers: dict[tuple[str, str], semel.AsyncReconciler] = {}
        """By namespace and operation."""

    def collect(self) -> Iterable[Metric]:
        if not (every := dict(self.reconcilers)):
            return
        yield counter(
            "semel_reconciler_findings",
            "Keys that the reconciler has asked about, by what came of it.",
            "namespace operation finding",
            {
                (*names, finding): number
                for names, it in every.items()
                for finding, number in asdict(it.findings).items()
            },
        )
        yield gauge(
            "semel_reconciler_unsettled",
            "Keys that its last round left in doubt.",
            "namespace operation",
            {names: it.unsettled for names, it in every.items()},
        )
        yield gauge(
            "semel_reconciler_last_round_timestamp_seconds",
            "When a round last reached its end, or 0.",
            "namespace operation",
            {names: it.last_round_at or 0 for names, it in every.items()},
        )
