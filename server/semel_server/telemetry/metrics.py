"""The server's metrics. Every label's values come from the configuration or from a fixed list."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import NamedTuple

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from semel_server.core.commands import Verdict
from semel_server.core.limits import SECOND
from semel_server.engine.store_link import StoreLink
from semel_server.service.admission import Admission
from semel_server.service.kept_endings import KeptEndings
from semel_server.service.reply_budget import ReplyBudget
from semel_server.stores.redis.front import RedisFront
from semel_server.telemetry.families import counter, gauge, histogram
from semel_server.telemetry.gauges import StoreGauges
from semel_server.telemetry.recorder import TelemetryRecorder

# The decisions that have a counter of their own.
_NAMED = {
    Verdict.CONFLICT: ("conflict", "Claims answered IN_PROGRESS."),
    Verdict.MISMATCH: ("mismatch", "Claims that reused a key with another payload."),
    Verdict.EXPIRED: ("expired", "Claims that came after their key's retention."),
    Verdict.TAKEOVER: ("takeover", "Grants after a lapsed lease."),
    Verdict.LATE_COMPLETE: ("late_complete", "Completes refused because the key had moved on."),
}


class Load(NamedTuple):
    """The sources of the load gauges."""

    admission: Admission
    streams: Sized
    replies: ReplyBudget
    kept: KeptEndings


class Metrics(Collector):
    """The Prometheus collector of the server's metrics.

    It runs on the ops port's threads, and so copies each dict before it walks it.
    """

    def __init__(
        self,
        recorder: TelemetryRecorder,
        store_gauges: StoreGauges,
        links: Sequence[StoreLink],
        front: RedisFront | None,
        load: Load,
    ) -> None:
        self._recorder = recorder
        self._store_gauges = store_gauges
        self._links = links
        self._front = front
        self._load = load

    def collect(self) -> Iterable[Metric]:
        return [*self._records(), *self._decisions(), *self._server(), *self._stores()]

    def _decisions(self) -> Iterator[Metric]:
        namespaces = self._recorder.namespaces.items()
        yield counter(
            "idempotency_decisions",
            "Decisions, by the word that the log uses.",
            "namespace decision",
            {(name, v.value): n for name, it in namespaces for v, n in it.decisions.items()},
        )
        yield counter(
            "idempotency_calls",
            "Operations that got a decision, by who sent them.",
            "namespace caller",
            {(name, who): n for name, it in namespaces for who, n in list(it.callers.items())},
        )
        yield counter(
            "idempotency_cache_hit",
            "Replays, by the tier that served them.",
            "namespace tier",
            {(name, "redis"): it.redis_hits for name, it in namespaces}
            | {(name, "store"): it.store_hits for name, it in namespaces},
        )
        for verdict, (word, text) in _NAMED.items():
            counts = {name: it.decisions[verdict] for name, it in namespaces}
            yield counter(f"idempotency_{word}", text, "namespace", counts)
        yield histogram(
            "idempotency_retry_retention_left_ratio",
            "The share of its retention that a key had left when a retry came. 0 is expired.",
            "namespace",
            {name: it.retention_left for name, it in namespaces},
        )

    def _records(self) -> Iterator[Metric]:
        counted = self._store_gauges.open_records.by_namespace().items()
        yield gauge(
            "idempotency_open_records",
            "Records in progress, in doubt, or held, in the whole store.",
            "namespace state",
            {(name, state): n for name, it in counted for state, n in it.counts.items()},
        )
        yield gauge(
            "idempotency_open_record_age_seconds",
            "The longest that any record has been in that state.",
            "namespace state",
            {(name, s): age / SECOND for name, it in counted for s, age in it.oldest.items()},
        )
        yield gauge(
            "idempotency_open_records_partial",
            "1 if there were too many open records to count them all, or a shard is down.",
            "namespace",
            {name: it.partial for name, it in counted},
        )
        yield gauge(
            "idempotency_stored_bytes",
            "The size of the namespace's records in the whole store, estimated from a sample.",
            "namespace",
            self._store_gauges.stored_bytes.by_namespace(),
        )

    def _server(self) -> Iterator[Metric]:
        recorder = self._recorder
        admission, streams, replies, kept = self._load
        yield counter(
            "semel_rpcs",
            "Calls that have ended, by gRPC status.",
            "method status",
            {(_short(method), status): n for (method, status), n in list(recorder.rpcs.items())},
        )
        yield histogram(
            "semel_rpc_duration_seconds",
            "Time from a call's start to its reply, with any wait that it asked for.",
            "method",
            {_short(method): it for method, it in list(recorder.rpc_seconds.items())},
        )
        yield counter(
            "semel_refusals",
            "Calls and operations refused without a decision.",
            "reason",
            {reason.value: n for reason, n in recorder.refusals.items()},
        )
        yield counter(
            "semel_forwarded",
            "Operations answered by their home region.",
            "namespace region",
            recorder.forwards,
        )
        yield GaugeMetricFamily(
            "semel_in_flight", "Admitted work, in operations.", admission.in_flight
        )
        yield GaugeMetricFamily("semel_parked", "Calls waiting on a key.", admission.parked)
        yield GaugeMetricFamily("semel_streams", "Open streams.", len(streams))
        yield GaugeMetricFamily(
            "semel_reply_bytes", "Replies held for their callers.", replies.held
        )
        yield GaugeMetricFamily(
            "semel_kept_endings", "Results and other endings that wait for the store.", kept.count
        )
        yield GaugeMetricFamily("semel_kept_bytes", "The memory that they take.", kept.size)
        yield CounterMetricFamily(
            "semel_kept_endings_dropped", "Endings that this server could not keep.", kept.dropped
        )
        yield gauge(
            "semel_reconciler_last_call_timestamp_seconds",
            "When a reconciler last listed or resolved records on this server.",
            "namespace",
            recorder.reconciler_calls,
        )
        yield GaugeMetricFamily(
            "semel_settings_refused",
            "1 while the settings file is refused, so the earlier callers and namespaces hold.",
            recorder.settings_refused,
        )
        yield CounterMetricFamily(
            "semel_log_lines_dropped",
            "Log lines lost because standard error did not take them.",
            recorder.writer.dropped if recorder.writer else 0,
        )

    def _stores(self) -> Iterator[Metric]:
        recorder = self._recorder
        links = list(self._links)
        up = {link.name: link.up for link in links}
        yield gauge("semel_store_up", "1 if the store answers.", "store", up)
        yield gauge(
            "semel_store_lost_writes",
            "1 from when the store is found to lack acknowledged writes until that is accepted.",
            "store",
            {link.name: link.finding is not None for link in links},
        )
        yield gauge(
            "semel_store_clock_step_seconds",
            "How far the store's clock has leapt ahead or, if negative, stepped back.",
            "store",
            {link.name: link.clock_error / SECOND for link in links},
        )
        if self._front is not None:
            yield GaugeMetricFamily("semel_redis_up", "1 if Redis answers.", self._front.up)
        yield histogram(
            "semel_store_call_duration_seconds",
            "Time that calls to a store took.",
            "call",
            recorder.store_seconds,
        )
        yield counter(
            "semel_store_errors", "Calls to a store that failed.", "call", recorder.store_errors
        )
        yield histogram(
            "semel_group_size",
            "Operations that went to the store together.",
            "",
            {(): recorder.group_sizes},
        )
        yield counter(
            "semel_reaped_rows",
            "Rows shrunk to tombstones or deleted.",
            "store",
            recorder.reaped_rows,
        )
        yield gauge(
            "semel_reaper_lag_seconds",
            "How overdue the oldest row was at the reaper's last pass.",
            "store",
            recorder.reaper_lag,
        )


def _short(method: str) -> str:
    return method.rpartition("/")[2]
