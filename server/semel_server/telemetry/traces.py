"""A span for each call, in its caller's trace. Imported only when tracing is on."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import entry_points

from opentelemetry.propagate import get_global_textmap
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import DEFAULT_OFF
from opentelemetry.trace import Span, SpanKind, StatusCode

from semel_server.core.commands import Answer, Command
from semel_server.core.errors import Refusal
from semel_server.service.survey import KEY_HASH
from semel_server.telemetry.logs import LogWriter
from semel_server.telemetry.recorder import TelemetryRecorder

# In seconds. A collector that is down must not hold up a restart.
_CLOSE_TIMEOUT = 2.0
# The other statuses are the caller's mistake or an expected answer.
_SERVERS_FAULTS = frozenset(["UNAVAILABLE", "INTERNAL", "DATA_LOSS"])


class TracingRecorder(TelemetryRecorder):
    """A recorder that also makes a span for each call.

    It traces the calls whose callers do, unless OTEL_TRACES_SAMPLER says otherwise.
    """

    def __init__(
        self, namespaces: Iterable[str], writer: LogWriter | None, exporters: Iterable[str]
    ) -> None:
        super().__init__(namespaces, writer)
        self._starts_traces = bool(os.environ.get("OTEL_TRACES_SAMPLER"))
        self._provider = TracerProvider(
            sampler=None if self._starts_traces else DEFAULT_OFF,
            resource=Resource.create({"service.name": "semel"}).merge(
                OTELResourceDetector().detect()
            ),
            shutdown_on_exit=False,
        )
        for exporter in list(map(_exporter, exporters)):
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("semel")
        self._propagator = get_global_textmap()
        self._fields = {name.lower() for name in self._propagator.fields}

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_CLOSE_TIMEOUT)

    def rpc_finished(
        self,
        method: str,
        status: str,
        seconds: float,
        trace_headers: Mapping[str, str],
        outcomes: Sequence[object],
        command: Command | None,
    ) -> None:
        super().rpc_finished(method, status, seconds, trace_headers, outcomes, command)
        if not self._starts_traces and (
            self._fields.isdisjoint(trace_headers)
            or trace_headers.get("traceparent", "").endswith("-00")
        ):
            return
        ended = time.time_ns()
        parent = self._propagator.extract(trace_headers)
        span = self._tracer.start_span(
            method, parent, SpanKind.SERVER, start_time=ended - int(seconds * 1e9)
        )
        if span.is_recording():
            _describe(span, method, status, outcomes, command)
        span.end(ended)


def _exporter(name: str) -> SpanExporter:
    """The installed exporter that OTEL_TRACES_EXPORTER calls by this name."""
    wanted = "otlp_proto_grpc" if name == "otlp" else name
    for entry in entry_points(group="opentelemetry_traces_exporter", name=wanted):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise LookupError(f"OTEL_TRACES_EXPORTER names {name!r}, which is not installed")


def _describe(
    span: Span, method: str, status: str, outcomes: Sequence[object], command: Command | None
) -> None:
    service, _, name = method.partition("/")
    span.set_attributes(
        {"rpc.system": "grpc", "rpc.service": service, "rpc.method": name, "semel.status": status}
    )
    if status in _SERVERS_FAULTS:
        span.set_status(StatusCode.ERROR, status)
    if len(outcomes) > 1:
        span.set_attribute("semel.operations", len(outcomes))
        for word, count in Counter(map(_word, outcomes)).items():
            span.set_attribute(f"semel.decisions.{word}", count)
    elif outcomes:
        (outcome,) = outcomes
        span.set_attribute("semel.decision", _word(outcome))
        if isinstance(outcome, Answer):
            span.set_attribute("semel.tier", "redis" if outcome.cached else "store")
            span.set_attribute("semel.attempt", outcome.record.attempt if outcome.record else 0)
        if command is not None:
            span.set_attribute("semel.namespace", command.policy.namespace)
            span.set_attribute("semel.key_hash", command.id[KEY_HASH].hex())


def _word(outcome: object) -> str:
    if isinstance(outcome, Answer):
        return outcome.verdict.value
    return outcome.reason.value if isinstance(outcome, Refusal) else "FORWARDED"
