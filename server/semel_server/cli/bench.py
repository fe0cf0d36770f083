"""`semel bench`: load a deployment through the client, and check what comes back."""

import math
import uuid
from dataclasses import asdict, dataclass
from typing import Annotated

import typer
import uvloop

import semel
from semel_server import loadgen
from semel_server.cli.output import CommandError, Json, note, print_json, print_table
from semel_server.cli.remote import Address, Namespace, namespace_or_none

_OPERATION = "semel-bench"


@dataclass
class BenchReport:
    scope: str
    callers: int
    seconds: float
    calls: int
    calls_per_second: float
    latency_ms: dict[str, float]
    keys: int
    runs: int
    duplicate_runs: int
    wrong_results: int
    errors: dict[str, int]


def bench(
    address: Address = None,
    namespace: Namespace = None,
    callers: Annotated[
        int, typer.Option(min=1, max=1000, metavar="N", help="Calls in flight at once.")
    ] = 64,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="S", help="How long to keep calling.")
    ] = 10,
    retries: Annotated[
        str, typer.Option(metavar="SHARE", help="Calls that repeat a recent key: 20% or 0.2.")
    ] = "20%",
    result_size: Annotated[
        int,
        typer.Option(
            min=16, max=semel.limits.RESULT_BYTES, metavar="BYTES", help="Of each stored result."
        ),
    ] = 256,
    json: Json = False,
) -> None:
    """Load a server, and report throughput, latency, errors and duplicate runs.

    Keys go in a new scope of their own. Their records stay until the namespace's retention ends.
    The exit status is 1 after any error, duplicate run or wrong result.
    """
    if math.isnan(seconds):
        raise typer.BadParameter("must be a number", param_hint="--seconds")
    ledger = loadgen.Ledger(result_size, _share(retries))
    client = semel.AsyncClient(address and address.strip(), namespace=namespace_or_none(namespace))
    try:
        report = uvloop.run(_load(client, ledger, callers, seconds))
    except semel.SemelError as error:
        raise CommandError(str(error)) from None
    if json:
        print_json(asdict(report))
    else:
        _show(report)
    if report.errors or report.duplicate_runs or report.wrong_results:
        raise typer.Exit(1)


def _share(text: str) -> float:
    text = text.strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise typer.BadParameter("must be from 0 to 1, or from 0% to 100%", param_hint="--retries")
    return share


async def _load(
    client: semel.AsyncClient, ledger: loadgen.Ledger, callers: int, seconds: float
) -> BenchReport:
    run = uuid.uuid4().hex
    scope = semel.wire_scope(_OPERATION, run)

    @client.idempotent(_OPERATION, key=lambda key: key, scope=run, on_unknown="retry")
    async def work(key: str) -> str:
        return ledger.work(key)

    async def step() -> None:
        key, _ = ledger.pick()
        ledger.check(key, await work(key))

    async with client:
        await step()  # Connects, and stops here if the address, token or namespace is wrong.
        note(f"Calling for {seconds:g} s in the scope {scope}.")
        note("Its records stay until the namespace's retention ends.")
        tally = await loadgen.drive(step, callers, seconds)
    for name, example in tally.examples.items():
        note(f"First {name}: {example}")
    return BenchReport(
        scope=scope,
        callers=callers,
        seconds=tally.seconds,
        calls=len(tally.latencies),
        calls_per_second=tally.rate,
        latency_ms=loadgen.milliseconds(tally.latencies),
        keys=ledger.keys,
        runs=ledger.runs,
        duplicate_runs=ledger.duplicates,
        wrong_results=ledger.wrong_results,
        errors=dict(tally.errors),
    )


def _show(report: BenchReport) -> None:
    latency = "  ".join(f"{name} {value:.2f}" for name, value in report.latency_ms.items())
    errors = ", ".join(f"{count:,} {name}" for name, count in report.errors.items())
    print_table(
        [
            ("Calls", f"{report.calls:,} in {report.seconds:.1f} s, {report.callers} at a time"),
            ("Throughput", f"{report.calls_per_second:,.0f} calls/s"),
            ("Latency (ms)", latency or "no call succeeded"),
            ("Keys", f"{report.keys:,}"),
            ("Duplicate runs", f"{report.duplicate_runs:,}"),
            ("Wrong results", f"{report.wrong_results:,}"),
            ("Errors", errors or "0"),
        ]
    )
