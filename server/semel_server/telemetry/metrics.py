"""The `/metrics` page. Every label's values come from the configuration or from a fixed list."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from semel_server.core.commands import Verdict
from semel_server.core.limits import SECOND
from semel_server.engine.store_link import StoreLink
from semel_server.service.admission import Admission
from semel_server.stores.redis.front import RedisFront
from semel_server.telemetry.gauges import OpenRecords
from semel_server.telemetry.recorder import Histogram, Recorder

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = TypeVar("Labels", bound=str | tuple[str, ...])

# The decisions that have a counter of their own.
_NAMED = {
    Verdict.CONFLICT: ("conflict", "Claims answered IN_PROGRESS."),
    Verdict.MISMATCH: ("mismatch", "Claims that reused a key with another payload."),
    Verdict.EXPIRED: ("expired", "Claims that came after their key's retention."),
    Verdict.TAKEOVER: ("takeover", "Grants after a lapsed lease."),
    Verdict.LATE_COMPLETE: ("late_complete", "Completes refused because the key had moved on."),
}


class Metrics(Collector):
    """Runs on the ops port's threads, and so copies each dict before it walks it."""

    def __init__(
        self,
        recorder: Recorder,
        open_records: OpenRecords,
        links: Sequence[StoreLink],
        front: RedisFront | None,
        admission: Admission,
    ) -> None:
        self._recorder = recorder
        self._open_records = open_records
        self._links = links
        self._front = front
        self._admission = admission
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def page(self) -> tuple[int, str, bytes]:
        return 200, _CONTENT_TYPE, generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        return [*self._records(), *self._decisions(), *self._server(), *self._stores()]

    def _decisions(self) -> Iterator[Metric]:
        namespaces = self._recorder.namespaces.items()
        yield _counter(
            "idempotency_decisions",
            "Decisions, by the word that the log uses.",
            "namespace decision",
            {(name, v.value): n for name, it in namespaces for v, n in it.decisions.items()},
        )
        yield _counter(
            "idempotency_cache_hit",
            "Replays, by the tier that served them.",
            "namespace tier",
            {(name, "redis"): it.redis_hits for name, it in namespaces}
            | {(name, "store"): it.store_hits for name, it in namespaces},
        )
        for verdict, (word, text) in _NAMED.items():
            counts = {name: it.decisions[verdict] for name, it in namespaces}
            yield _counter(f"idempotency_{word}", text, "namespace", counts)
        yield _histogram(
            "idempotency_retry_retention_left_ratio",
            "The share of its retention that a key had left when a retry came. 0 is expired.",
            "namespace",
            {name: it.retention_left for name, it in namespaces},
        )

    def _records(self) -> Iterator[Metric]:
        counted = self._open_records.by_namespace().items()
        yield _gauge(
            "idempotency_open_records",
            "Records in progress, in doubt, or held, in the whole store.",
            "namespace state",
            {(name, state): n for name, it in counted for state, n in it.counts.items()},
        )
        yield _gauge(
            "idempotency_open_record_age_seconds",
            "The longest that any record has been in that state.",
            "namespace state",
            {(name, s): age / SECOND for name, it in counted for s, age in it.oldest.items()},
        )
        yield _gauge(
            "idempotency_open_records_partial",
            "1 if there were too many open records to count them all.",
            "namespace",
            {name: it.partial for name, it in counted},
        )

    def _server(self) -> Iterator[Metric]:
        recorder = self._recorder
        yield _counter(
            "semel_rpcs",
            "Calls that have ended, by gRPC status.",
            "method status",
            {(_short(method), status): n for (method, status), n in list(recorder.rpcs.items())},
        )
        yield _histogram(
            "semel_rpc_duration_seconds",
            "Time from a call's start to its reply, with any wait that it asked for.",
            "method",
            {_short(method): it for method, it in list(recorder.rpc_seconds.items())},
        )
        yield _counter(
            "semel_refusals",
            "Calls and operations refused without a decision.",
            "reason",
            {reason.value: n for reason, n in recorder.refusals.items()},
        )
        yield _counter(
            "semel_forwarded",
            "Operations answered by their home region.",
            "namespace region",
            recorder.forwards,
        )
        yield GaugeMetricFamily(
            "semel_in_flight", "Admitted work, in operations.", self._admission.in_flight
        )
        yield GaugeMetricFamily("semel_parked", "Calls waiting on a key.", self._admission.parked)
        yield CounterMetricFamily(
            "semel_log_lines_dropped",
            "Log lines lost because standard error did not take them.",
            recorder.writer.dropped if recorder.writer else 0,
        )

    def _stores(self) -> Iterator[Metric]:
        recorder = self._recorder
        up = {link.name: link.up for link in self._links}
        yield _gauge("semel_store_up", "1 if the store answers.", "store", up)
        if self._front is not None:
            yield GaugeMetricFamily("semel_redis_up", "1 if Redis answers.", self._front.up)
        yield _histogram(
            "semel_store_call_duration_seconds",
            "Time that calls to a store took.",
            "call",
            recorder.store_seconds,
        )
        yield _counter(
            "semel_store_errors", "Calls to a store that failed.", "call", recorder.store_errors
        )
        yield _histogram(
            "semel_group_size",
            "Operations that went to the store together.",
            "",
            {(): recorder.group_sizes},
        )
        yield _counter(
            "semel_reaped_rows",
            "Rows shrunk to tombstones or deleted.",
            "store",
            recorder.reaped_rows,
        )
        yield _gauge(
            "semel_reaper_lag_seconds",
            "How overdue the oldest row was at the reaper's last pass.",
            "store",
            recorder.reaper_lag,
        )


def _short(method: str) -> str:
    return method.rpartition("/")[2]


def _listed(labels: str | tuple[str, ...]) -> Sequence[str]:
    return [labels] if isinstance(labels, str) else labels


def _counter(name: str, text: str, names: str, values: Mapping[Labels, float]) -> Metric:
    family = CounterMetricFamily(name, text, labels=names.split())
    for labels, value in list(values.items()):
        family.add_metric(_listed(labels), value)
    return family


def _gauge(name: str, text: str, names: str, values: Mapping[Labels, float]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=names.split())
    for labels, value in list(values.items()):
        family.add_metric(_listed(labels), value)
    return family


def _histogram(name: str, text: str, names: str, values: Mapping[Labels, Histogram]) -> Metric:
    family = HistogramMetricFamily(name, text, labels=names.split())
    for labels, histogram in list(values.items()):
        bounds = [*map(str, histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family.add_metric(_listed(labels), buckets, histogram.total)
    return family
