"""The `/metrics` page of any Semel process, with the metrics that they all have."""

from collections.abc import Iterable
from contextlib import suppress

from cryptography import x509
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

import semel
from semel_server.config.certificates import live_watchers
from semel_server.telemetry.families import gauge

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class MetricsPage(Collector):
    """Serves the collectors' metrics, with the process's version, certificates, CPU and memory."""

    def __init__(self, *collectors: Collector) -> None:
        self._registry = CollectorRegistry()
        for collector in (*collectors, self):
            self._registry.register(collector)
        ProcessCollector(registry=self._registry)

    def __call__(self) -> tuple[int, str, bytes]:
        return 200, _CONTENT_TYPE, generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        watchers = live_watchers()
        expiries = {}
        for watcher in watchers:
            for path, pem in watcher.in_use.items():
                with suppress(ValueError, x509.InvalidVersion):  # such as a private key
                    expiries[str(path)] = _expiry(pem)
        yield gauge("semel_build_info", "Always 1.", "version", {semel.__version__: 1})
        yield gauge(
            "semel_certificate_expiry_timestamp_seconds",
            "When the certificate that was loaded from this file expires.",
            "file",
            expiries,
        )
        yield gauge(
            "semel_certificates_refused",
            "1 while changed TLS files are refused, so the earlier ones stay in use.",
            "",
            {(): any(watcher.refused for watcher in watchers)},
        )


def _expiry(pem: bytes) -> float:
    """A chain ends with its first certificate to expire, and a bundle of roots with its last."""
    certificates = x509.load_pem_x509_certificates(pem)
    ends = [it.not_valid_after_utc.timestamp() for it in certificates]
    return max(ends) if all(it.subject == it.issuer for it in certificates) else min(ends)
