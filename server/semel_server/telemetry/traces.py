"""A span for each call, in its caller's trace. Imported only when an OTLP endpoint is set."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextvars import ContextVar

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import DEFAULT_OFF
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from semel_server.core.commands import Answer, Command
from semel_server.core.errors import Refusal
from semel_server.service.survey import KEY_HASH
from semel_server.telemetry.logs import LogWriter
from semel_server.telemetry.recorder import Recorder

# In seconds. A collector that is down must not hold up a restart.
_CLOSE_TIMEOUT = 2.0
# The other statuses are the caller's mistake or an expected answer.
_SERVERS_FAULTS = frozenset(["UNAVAILABLE", "INTERNAL", "DATA_LOSS"])

# Each call runs in a task of its own, and so sees only its own commands here.
_command: ContextVar[Command | None] = ContextVar("command", default=None)


class TracingRecorder(Recorder):
    """Traces the calls whose callers do, unless OTEL_TRACES_SAMPLER says otherwise."""

    def __init__(self, namespaces: Iterable[str], writer: LogWriter | None) -> None:
        super().__init__(namespaces, writer)
        self._starts_traces = bool(os.environ.get("OTEL_TRACES_SAMPLER"))
        self._provider = TracerProvider(
            sampler=None if self._starts_traces else DEFAULT_OFF,
            resource=Resource.create({"service.name": "semel"}).merge(
                OTELResourceDetector().detect()
            ),
            shutdown_on_exit=False,
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("semel")
        self._propagator = TraceContextTextMapPropagator()

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_CLOSE_TIMEOUT)

    def decided(self, command: Command, answer: Answer) -> None:
        super().decided(command, answer)
        _command.set(command)

    def refused(self, refusal: Refusal, command: Command | None) -> None:
        super().refused(refusal, command)
        _command.set(command)

    def forwarded(self, command: Command, region: str) -> None:
        super().forwarded(command, region)
        _command.set(command)

    def rpc_finished(
        self, method: str, status: str, seconds: float, traceparent: str, outcomes: Sequence[object]
    ) -> None:
        super().rpc_finished(method, status, seconds, traceparent, outcomes)
        if not self._starts_traces and (not traceparent or traceparent.endswith("-00")):
            return
        ended = time.time_ns()
        parent = self._propagator.extract({"traceparent": traceparent})
        span = self._tracer.start_span(
            method, parent, SpanKind.SERVER, start_time=ended - int(seconds * 1e9)
        )
        if span.is_recording():
            _describe(span, method, status, outcomes)
        span.end(ended)


def _describe(span: Span, method: str, status: str, outcomes: Sequence[object]) -> None:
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
        if command := _command.get():
            span.set_attribute("semel.namespace", command.policy.namespace)
            span.set_attribute("semel.key_hash", command.id[KEY_HASH].hex())


def _word(outcome: object) -> str:
    if isinstance(outcome, Answer):
        return outcome.verdict.value
    return outcome.reason.value if isinstance(outcome, Refusal) else "FORWARDED"
