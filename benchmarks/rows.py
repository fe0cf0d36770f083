"""What is measured, and the target that each row is held to."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

CALLERS = 64
BATCHERS = 8
# The callers in each process, and the processes, from which a trial picks a system's best.
SWEEP = (1, 4, 16, 64, 256, 1024)
SWEEP_PROCESSES = (1, 2, 4)

SYSTEMS = {
    "semel": "Semel",
    "gateway": "Semel's gateway",
    "grpc_gateway": "Semel's gRPC gateway",
    "powertools": "Powertools",
    "dbos": "DBOS",
    "restate": "Restate",
    "stubs": "Plain stubs",
    "empty": "Empty grpcio server",
    "pgbench": "pgbench",
    "bare": "Handler alone",
}
# The drivers that are programs of their own, in sdks/.
LANGUAGES = ("typescript", "go", "java")
PEERS = {"powertools", "dbos", "restate"}
_ON_POSTGRES = {"semel", "dbos", "pgbench"}

Metric = Literal["rate", "p50_ms", "memory_mib"]


@dataclass(frozen=True, order=True)
class Setup:
    """The servers that a load needs."""

    system: str
    delayed: bool = False
    records: int = 0

    @property
    def label(self) -> str:
        return SYSTEMS[self.system] + (f", {self.records:,} records" if self.records else "")


@dataclass(frozen=True, order=True)
class Load:
    """One thing to time. `driver` names a function in the system's module in drivers/.

    Each of the `processes` has `callers` calls in flight.
    """

    setup: Setup
    driver: str
    replay: bool = False
    processes: int = 1
    callers: int = CALLERS


@dataclass(frozen=True)
class Target:
    """A bound on Semel's figure divided by another system's, or on each one's best."""

    relation: Literal["≥", "≤", "<"]
    bound: float
    metric: Metric = "rate"
    at_best: bool = False

    def met(self, ratio: float) -> bool:
        return {"≥": ratio >= self.bound, "≤": ratio <= self.bound, "<": ratio < self.bound}[
            self.relation
        ]


@dataclass(frozen=True)
class Entry:
    """A system in a row. With `sweep`, a trial picks its best driver, callers and processes."""

    load: Load
    targets: tuple[Target, ...] = ()
    sweep: tuple[str, ...] = ()

    def candidates(self) -> list[Load]:
        counts = (1,) if self.load.setup.system == "pgbench" else SWEEP_PROCESSES
        return [
            replace(self.load, driver=driver, processes=processes, callers=callers)
            for driver, processes, callers in product(self.sweep, counts, SWEEP)
        ]


@dataclass(frozen=True)
class Row:
    """The first entry is Semel's, which is compared with each of the others."""

    title: str
    entries: tuple[Entry, ...]
    metric: Metric = "rate"
    unit: str = "calls/s"


def table(records: int) -> dict[str, Row]:
    """Every row by name. `records` is the larger of the two table sizes."""
    rows = {
        "first": Row(
            "First calls, async decorator",
            (
                _swept("semel"),
                _swept("restate", Target("≥", 7, at_best=True)),
                _swept("dbos", Target("≥", 6)),
                _swept("powertools", Target("≥", 2, at_best=True)),
            ),
        ),
        "threads": Row(
            "First calls, sync decorator",
            (
                _entry("semel", "threads"),
                _swept("restate", Target("≥", 1.5)),
                _swept("dbos"),
                _swept("powertools"),
            ),
        ),
        "processes-1": _processes(1, 0.9),
        "processes-4": _processes(4, 1.1),
        "processes-16": _processes(16, 2),
        "replay": Row(
            "Replays, async decorator",
            (
                _swept("semel", replay=True),
                _swept("restate", Target("≥", 3, at_best=True), replay=True),
                _swept("dbos", replay=True),
                _swept("powertools", replay=True),
            ),
        ),
        "batch": Row(
            "First calls in batches of 500",
            (
                _entry("semel", "batches", callers=BATCHERS),
                _swept("pgbench", Target("≥", 2, at_best=True)),
            ),
        ),
        "unary": Row(
            "Plain unary stubs",
            (_entry("semel", "stubs"), _entry("empty", "tasks", Target("≥", 0.5))),
            unit="RPCs/s",
        ),
        "python": _against_stubs("Python", "tasks"),
        "typescript": _against_stubs("TypeScript", "typescript"),
        "go": _against_stubs("Go", "go"),
        "java": _against_stubs("Java", "java"),
        "lone": _lone("async", "tasks"),
        "lone-sync": _lone("sync", "threads"),
        "middleware": _middleware("16 callers", 16),
        "middleware-lone": _middleware("one caller", 1),
        "gateway": Row(
            "First calls over HTTP, through the gateway",
            (_swept("gateway"), _swept("restate", Target("≥", 2, at_best=True))),
        ),
        "gateway-grpc": Row(
            "First calls over gRPC, through the gateway",
            (_entry("grpc_gateway", "tasks"), _entry("gateway", "tasks")),
        ),
        "gateway-lone": Row(
            "A 50 ms handler through the gateway, one caller",
            (
                _entry("gateway", "http", callers=1),
                _entry("bare", "http", Target("≤", 1.12, "p50_ms"), callers=1),
            ),
            "p50_ms",
            "median ms",
        ),
        "scale": Row(
            "First calls as the table grows",
            (
                Entry(Load(Setup("semel", records=records), "tasks")),
                Entry(
                    Load(Setup("semel", records=records // 10), "tasks"),
                    (Target("≥", 0.8), Target("≤", 1.1, "memory_mib")),
                ),
            ),
        ),
    }
    main = ("first", "processes-4", "batch", "lone")
    return rows | {f"{name}-1ms": _delayed(rows[name]) for name in main}


def _entry(
    system: str, driver: str, *targets: Target, replay: bool = False, callers: int = CALLERS
) -> Entry:
    return Entry(Load(Setup(system), driver, replay, callers=callers), targets)


def _swept(system: str, *targets: Target, replay: bool = False) -> Entry:
    drivers = {
        "semel": ("tasks",),
        "gateway": ("tasks",),
        "restate": ("tasks",),
        "dbos": ("threads", "tasks"),
        "powertools": ("threads",),
        "pgbench": ("clients",),
    }[system]
    return Entry(Load(Setup(system), drivers[0], replay), targets, drivers)


def _processes(count: int, times_dbos: float) -> Row:
    """Processes with one call each, as under gunicorn or Celery."""

    def entry(system: str, driver: str, *targets: Target) -> Entry:
        return Entry(Load(Setup(system), driver, processes=count, callers=1), targets)

    entries = (
        entry("semel", "threads"),
        entry("restate", "tasks"),
        entry("dbos", "threads", Target("≥", times_dbos)),
        entry("powertools", "threads"),
    )
    return Row(f"First calls from {count} process{'es' * (count > 1)} with one call each", entries)


def _against_stubs(language: str, driver: str) -> Row:
    entries = (_entry("semel", driver), _entry("stubs", driver, Target("≥", 3)))
    return Row(f"First calls, the {language} client and plain stubs", entries)


def _middleware(load: str, callers: int) -> Row:
    entries = (
        _entry("semel", "http", callers=callers),
        _entry("bare", "http", Target("≤", 1.08, "p50_ms"), callers=callers),
    )
    return Row(f"A 50 ms handler through the middleware, {load}", entries, "p50_ms", "median ms")


def _lone(style: str, driver: str) -> Row:
    entries = (
        _entry("semel", driver, callers=1),
        _entry("empty", driver, callers=1),
        _entry("restate", "tasks", Target("<", 1, "p50_ms"), callers=1),
        _entry("dbos", "threads", callers=1),
        _entry("powertools", "threads", callers=1),
    )
    return Row(f"A lone first call, {style} decorator", entries, "p50_ms", "median ms")


def _delayed(row: Row) -> Row:
    """The row with a slower Postgres and no targets. Systems without one keep their figures."""
    entries = []
    for entry in row.entries:
        system = entry.load.setup.system
        load = replace(entry.load, setup=Setup(system, delayed=system in _ON_POSTGRES))
        entries.append(Entry(load, sweep=entry.sweep))
    return replace(row, title=f"{row.title}, Postgres 1 ms away", entries=tuple(entries))
