"""Turns plain counts into Prometheus's families, for the server's page and the gateway's."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from semel_server.telemetry.recorder import Histogram

Labels = TypeVar("Labels", bound=str | tuple[str, ...])


def _listed(labels: str | tuple[str, ...]) -> Sequence[str]:
    return [labels] if isinstance(labels, str) else labels


def counter(name: str, text: str, names: str, values: Mapping[Labels, float]) -> Metric:
    family = CounterMetricFamily(name, text, labels=names.split())
    for labels, value in list(values.items()):
        family.add_metric(_listed(labels), value)
    return family


def gauge(name: str, text: str, names: str, values: Mapping[Labels, float]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=names.split())
    for labels, value in list(values.items()):
        family.add_metric(_listed(labels), value)
    return family


def histogram(name: str, text: str, names: str, values: Mapping[Labels, Histogram]) -> Metric:
    family = HistogramMetricFamily(name, text, labels=names.split())
    for labels, histogram in list(values.items()):
        bounds = [*map(str, histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family.add_metric(_listed(labels), buckets, histogram.total)
    return family
