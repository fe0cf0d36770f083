"""The results as Markdown, padded so that it also reads well in a terminal."""

import statistics
from collections.abc import Sequence

from benchmarks.results import Line, Results, RowResult
from benchmarks.scenario import RETRIES, Scenario, Side
from benchmarks.turns import Comparison
from tests.support import release

TIMES = "\N{MULTIPLICATION SIGN}"
_ROLES = ("caller", "gateway", "app", "server", "postgres", "redis", "delay")


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in results.versions.items())
    parts = [f"{results.machine}. {versions}."]
    if results.rows:
        parts.append(
            f"Each figure is the median of {results.rounds} {TIMES} {results.seconds:g} s, with the"
            " lowest and highest round. CPU time is in µs for each call or RPC."
        )
    if any(row.verdicts for row in results.rows):
        parts += ["### Targets", _targets(results.rows)]
    for row in results.rows:
        parts += [f"### {row.title}", _figures(row)]
        if added := [s["added_ms"] for x in row.lines for s in x.samples if "added_ms" in s]:
            parts.append(
                f"The relay added {statistics.median(added):.2f} ms to a round trip. Systems"
                " without Postgres have no delay."
            )
    if results.comparisons:
        parts += [f"### Beside version {release.SECOND.version}", _comparisons(results.comparisons)]
    if results.scenario:
        parts += _scenario(results.scenario)
    return "\n\n".join(parts) + "\n"


def number(value: float) -> str:
    """Three significant digits below 100, and whole numbers from there."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def callers(line: Line) -> str:
    kind = {"tasks": "task", "threads": "thread", "clients": "client"}.get(line.load.driver)
    text = f"{line.load.callers} {kind or 'caller'}{'' if line.load.callers == 1 else 's'}"
    if line.load.processes > 1:
        text = f"{line.load.processes} {TIMES} {text}"
    return f"{text} (best)" if line.best else text


def _targets(rows: Sequence[RowResult]) -> str:
    body = []
    for row in rows:
        for verdict in row.verdicts:
            target = verdict.target
            title = f"{row.title}: server memory" if target.metric == "memory_mib" else row.title
            best = ", each at its best" if target.at_best and verdict.ratio_at_best else ""
            body.append(
                [
                    title,
                    f"{target.relation} {target.bound:g}{TIMES} {verdict.against}{best}",
                    _ratio(verdict.ratio),
                    _ratio(verdict.ratio_at_best),
                    _word(verdict.met),
                ]
            )
    return _table(["Work", "Target", "Ratio", "Each at its best", "Result"], body)


def _figures(row: RowResult) -> str:
    extras = {"p50_ms": "p50 ms", "p99_ms": "p99 ms"} | {f"cpu_{r}": f"CPU {r}" for r in _ROLES}
    if any(line.load.setup.records for line in row.lines):
        extras["memory_mib"] = "Server MiB"
    shown = [k for k in extras if k != row.metric and any(k in x.medians for x in row.lines)]
    body = []
    for line in row.lines:
        value = line.medians[row.metric]
        compared = row.has_subject and line.label != row.lines[0].label
        body.append(
            [
                line.label,
                callers(line),
                number(value),
                " to ".join(map(number, line.spread(row.metric))),
                _ratio(row.lines[0].medians[row.metric] / value if compared else None),
                *(number(line.medians[key]) if key in line.medians else "" for key in shown),
            ]
        )
    head = ["System", "Callers", row.unit, "Spread", "Semel / this", *(extras[k] for k in shown)]
    return _table(head, body)


def _comparisons(comparisons: Sequence[Comparison]) -> str:
    body = [
        [
            it.title,
            number(it.rate),
            number(it.other_rate),
            f"{_ratio(it.ratio)} ± {it.error:.2f}",
            f"≥ {_ratio(it.target)}" if it.target else "",
            _word(it.ratio >= it.target) if it.target else "",
        ]
        for it in comparisons
    ]
    return _table(["A second", "Today", "Then", "Ratio", "Target", "Result"], body)


def _scenario(scenario: Scenario) -> list[str]:
    def cells(name: str, side: Side) -> list[str]:
        latencies = [
            number(kind[key]) if kind else ""
            for kind in (side.first, side.retry)
            for key in ("mean", "p99")
        ]
        return [
            name,
            f"{side.requests:,}",
            f"{side.duplicates:,} ({side.duplicates / side.requests:.1%})",
            f"{side.wrong_results:,}",
            f"{sum(side.errors.values()):,}",
            *latencies,
        ]

    head = ["", "Requests", "Duplicate runs", "Wrong results", "Errors"]
    head += ["First mean ms", "First p99 ms", "Retry mean ms", "Retry p99 ms"]
    return [
        f"### {scenario.rate:,} requests a second for {scenario.seconds:g} s,"
        f" {RETRIES:.0%} of them retries",
        _table(head, [cells("Without Semel", scenario.without), cells("With", scenario.protected)]),
        f"{scenario.finished_retries:,} further retries of finished work caused"
        f" {sum(scenario.statements.values()):,} Postgres statements. The server's timers ran"
        f" {sum(scenario.background_statements.values()):,} meanwhile. The target of no duplicate,"
        f" error or such statement is {_word(scenario.met)}.",
    ]


def _word(met: bool) -> str:
    return "met" if met else "**missed**"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}{TIMES}"


def _table(head: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    used = [i for i in range(len(head)) if any(cells[i] for cells in body)]
    widths = {i: max(3, *(len(cells[i]) for cells in (head, *body))) for i in used}
    rule = ["-" * widths.get(i, 0) for i in range(len(head))]
    return "\n".join(
        "| " + " | ".join(cells[i].ljust(widths[i]) for i in used) + " |"
        for cells in (head, rule, *body)
    )
