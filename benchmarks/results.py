"""From samples to medians, ratios and verdicts."""

import os
import platform
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version

import psutil

from benchmarks import peers
from benchmarks.rounds import Measurements, Sample
from benchmarks.rows import Entry, Load, Metric, Row, Target
from benchmarks.scenario import Scenario
from benchmarks.turns import Comparison
from tests.support.daemon import run
from tests.support.programs import program


@dataclass
class Line:
    """One load in a row. `best` marks a system's best concurrency."""

    label: str
    load: Load
    best: bool
    samples: list[Sample]
    medians: dict[str, float]

    def spread(self, metric: str) -> tuple[float, float]:
        values = [sample[metric] for sample in self.samples]
        return min(values), max(values)


@dataclass
class Verdict:
    """Ratios are Semel's median over the other's: as the row has them, and each at its best."""

    against: str
    target: Target
    ratio: float
    ratio_at_best: float | None
    met: bool


@dataclass
class RowResult:
    name: str
    title: str
    metric: Metric
    unit: str
    lines: list[Line]
    verdicts: list[Verdict]
    # Whether the first line is the row's subject, which --systems can leave out.
    has_subject: bool


@dataclass
class Results:
    machine: str
    versions: dict[str, str]
    rounds: int
    seconds: float
    rows: list[RowResult]
    trial: list[tuple[Load, float]]
    scenario: Scenario | None
    comparisons: list[Comparison] = field(default_factory=list)


def summarise(rows: Mapping[str, Row], found: Measurements) -> list[RowResult]:
    results = []
    for name, row in rows.items():
        measured = [(entry, lines) for entry in row.entries if (lines := _lines(entry, found))]
        if not measured:
            continue
        has_subject = measured[0][0] is row.entries[0]
        verdicts = [
            _verdict(target, measured[0][1], lines)
            for entry, lines in measured
            for target in entry.targets
            if has_subject
        ]
        every = [line for _, lines in measured for line in lines]
        results.append(
            RowResult(name, row.title, row.metric, row.unit, every, verdicts, has_subject)
        )
    return results


def machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    return f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB"


def versions() -> dict[str, str]:
    def of(name: str) -> str:
        return str(re.findall(r"\d+(?:\.\d+)+", run(program(name), "--version"))[0])

    return {
        "Semel": version("semel"),
        "Python": platform.python_version(),
        "grpcio": version("grpcio"),
        "Postgres": of("postgres"),
        "Redis": of("redis-server"),
        **peers.versions(),
    }


def _lines(entry: Entry, found: Measurements) -> list[Line]:
    """The entry at the row's concurrency, then at its best if the trial found another."""
    lines = []
    for load in dict.fromkeys([found.usual(entry), found.best(entry)]):
        if samples := found.samples.get(load):
            medians = {key: statistics.median(s[key] for s in samples) for key in samples[0]}
            lines.append(Line(load.setup.label, load, False, samples, medians))
    if lines and lines[0].load in found.trial and entry.sweep:
        # The rounds are longer than the trial, so they have the last word.
        max(lines, key=lambda line: line.medians["rate"]).best = True
    return lines


def _verdict(target: Target, subject: list[Line], other: list[Line]) -> Verdict:
    def ratio(ours: Line, theirs: Line) -> float:
        return ours.medians[target.metric] / theirs.medians[target.metric]

    usual = ratio(subject[0], other[0])
    our_best = next((line for line in subject if line.best), subject[0])
    at_best = next((ratio(our_best, line) for line in other if line.best), None)
    judged = at_best if target.at_best and at_best is not None else usual
    return Verdict(other[0].label, target, usual, at_best, target.met(judged))
