"""Chooses what a serving process records, from its settings and OpenTelemetry's variables."""

import atexit
import logging
import os

from semel_server.config import Config
from semel_server.telemetry.logs import configure_logging
from semel_server.telemetry.recorder import TelemetryRecorder

log = logging.getLogger(__name__)

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def start_telemetry(config: Config) -> TelemetryRecorder:
    """Take over the process's logging. Lines and spans are flushed when it exits."""
    writer = configure_logging(config.log_level)
    if exporters := _exporters():
        # Platforms set these variables for every process, so they must not stop the server.
        try:
            from semel_server.telemetry.traces import TracingRecorder

            recorder = TracingRecorder(config.served_namespaces, writer, exporters)
        except ModuleNotFoundError:
            log.warning("tracing_off", extra={"cause": "the `otel` extra is not installed"})
        except Exception:
            cause = "OpenTelemetry refuses the value of an OTEL_* variable"
            log.warning("tracing_off", extra={"cause": cause}, exc_info=True)
        else:
            atexit.register(recorder.close)
            return recorder
    return TelemetryRecorder(config.served_namespaces, writer)


def _exporters() -> list[str]:
    """The span exporters that OTEL_TRACES_EXPORTER names, or else OTLP if it has an endpoint."""
    named = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if named:
        return [] if "none" in named else named
    return ["otlp"] if any(map(os.environ.get, _ENDPOINTS)) else []
