"""`python -m benchmarks`."""

import json
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from benchmarks import chart, isolation, peers, report, results, scenario, turns
from benchmarks import rounds as measuring
from benchmarks.rows import LANGUAGES, PEERS, SYSTEMS, table
from sdks.builds import driver_command
from tests.support.programs import ROOT

_RECORDS = 5_000_000
_ROWS = [*table(_RECORDS), "release", "scenario"]

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command()
def main(
    rows: Annotated[str, typer.Option(help=f"Some of: {', '.join(_ROWS)}.")] = "all",
    systems: Annotated[str, typer.Option(help=f"Some of: {', '.join(SYSTEMS)}.")] = "all",
    rounds: Annotated[int, typer.Option(min=1, max=25, help="Times to measure each load.")] = 3,
    seconds: Annotated[float, typer.Option(min=0.1, max=60, help="Of each measurement.")] = 2.5,
    sweep: Annotated[bool, typer.Option(help="Also find each system's best concurrency.")] = True,
    records: Annotated[
        int, typer.Option(min=100, max=50_000_000, help="The scale row's larger table.")
    ] = _RECORDS,
    rate: Annotated[
        int, typer.Option(min=100, max=10_000, help="The scenario's requests a second.")
    ] = 2000,
    scenario_seconds: Annotated[
        float, typer.Option(min=0.5, max=600, help="The scenario's length.")
    ] = 60,
    output: Annotated[
        Path, typer.Option(file_okay=False, help="For results.json, results.md and chart.svg.")
    ] = ROOT / "build" / "bench",
) -> None:
    """Measure Semel beside its peers, on servers that this command starts on loopback."""
    names, chosen = _some("--rows", rows, _ROWS), _some("--systems", systems, SYSTEMS)
    picked = {name: row for name, row in table(records).items() if name in names}
    entries = [e for row in picked.values() for e in row.entries if e.load.setup.system in chosen]
    with_scenario = "scenario" in names and "semel" in chosen
    with_release = "release" in names and "semel" in chosen
    if not (entries or with_scenario or with_release):
        raise typer.BadParameter("none of those systems is in those rows")
    output.mkdir(parents=True, exist_ok=True)

    planned = measuring.planned_seconds(entries, rounds, seconds, sweep)
    planned += scenario.planned_seconds(scenario_seconds) if with_scenario else 0
    planned += turns.planned_seconds(rounds, seconds) if with_release else 0
    needed = {entry.load.setup.system for entry in entries}
    with _display(planned) as progress:
        for language in {entry.load.driver for entry in entries}.intersection(LANGUAGES):
            progress(f"Building the {language} callers", 0)
            driver_command(language, "benchmark")
        if needed & PEERS:
            progress("Installing the peers", 0)
            peers.install_libraries()
        if "restate" in needed:
            peers.install_restate()
            _isolate()
        found = measuring.measure(entries, rounds, seconds, sweep, progress)
        comparisons = turns.beside_the_release(rounds, seconds, progress) if with_release else []
        outcome = scenario.run(rate, scenario_seconds, progress) if with_scenario else None

    summary = results.Results(
        results.machine(),
        results.versions(),
        rounds,
        seconds,
        results.summarise(picked, found),
        list(found.trial.items()),
        outcome,
        comparisons,
    )
    text = report.markdown(summary)
    (output / "results.json").write_text(json.dumps(asdict(summary), indent=1) + "\n")
    (output / "results.md").write_text(text, encoding="utf-8")
    (output / "chart.svg").write_text(chart.svg(summary.rows), encoding="utf-8")
    print(text)
    typer.echo(f"Wrote results.json, results.md and chart.svg to {output}", err=True)


def _isolate() -> None:
    try:
        isolation.keep_to_loopback()
    except OSError as error:
        sys.exit(
            "Restate calls GitHub at start, so it runs only in a loopback-only network namespace,"
            f" which cannot be made here: {error}. Leave Restate out of --systems."
        )


def _some(option: str, text: str, known: Collection[str]) -> set[str]:
    names = set(text.lower().replace(",", " ").split())
    if unknown := names - {"all", *known}:
        raise typer.BadParameter(
            f"{min(unknown)!r} is not one of {', '.join(known)}", param_hint=option
        )
    return set(known) if "all" in names else names


@contextmanager
def _display(planned: float) -> Iterator[measuring.Progress]:
    """A bar on a terminal and lines elsewhere. It draws between measurements, never during one."""
    console, start = Console(stderr=True), time.monotonic()
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    description = TextColumn("{task.description}")
    with Progress(
        *columns, description, console=console, auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("", total=planned)

        def progress(text: str, done: float) -> None:
            bar.update(task, description=text or None, advance=done, refresh=True)
            if text and not console.is_terminal:
                share, elapsed = bar.tasks[0].percentage, time.monotonic() - start
                typer.echo(f"{share:3.0f}% {elapsed:4.0f} s  {text}", err=True)

        yield progress


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
