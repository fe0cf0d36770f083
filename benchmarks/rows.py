"""What is measured, and the target that each row is held to."""

from dataclasses import dataclass, replace
from typing import Literal

CALLERS = 64
PROCESSES = 16
SWEEP = (1, 4, 16, 64, 256)

SYSTEMS = {
    "semel": "Semel",
    "gateway": "Semel's gateway",
    "grpc_gateway": "Semel's gRPC gateway",
    "release": "Semel 0.1.0",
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
    """One thing to time. `driver` names a function in the system's module in drivers/."""

    setup: Setup
    driver: str
    replay: bool = False
    callers: int = CALLERS


@dataclass(frozen=True)
class Target:
    """A bound on Semel's figure divided by another system's."""

    relation: Literal["≥", "≤", "<"]
    bound: float
    metric: Metric = "rate"
    against_best: bool = False

    def met(self, ratio: float) -> bool:
        return {"≥": ratio >= self.bound, "≤": ratio <= self.bound, "<": ratio < self.bound}[
            self.relation
        ]


@dataclass(frozen=True)
class Entry:
    """A system in a row. With `sweep`, a trial picks its best driver and number of callers."""

    load: Load
    targets: tuple[Target, ...] = ()
    sweep: tuple[str, ...] = ()

    def candidates(self) -> list[Load]:
        return [replace(self.load, driver=d, callers=n) for d in self.sweep for n in SWEEP]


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
                _entry("semel", "tasks"),
                _entry("release", "tasks", Target("≥", 1.2)),
                _peer("restate", Target("≥", 3)),
                _peer("dbos", Target("≥", 6)),
                _peer("powertools", Target("≥", 1, against_best=True)),
            ),
        ),
        "threads": Row(
            "First calls, sync decorator",
            (
                _entry("semel", "threads"),
                _entry("release", "threads"),
                _peer("restate", Target("≥", 1.5)),
                _peer("dbos"),
                _peer("powertools"),
            ),
        ),
        "processes": Row(
            f"First calls from {PROCESSES} processes with one call each",
            (
                _entry("semel", "processes", callers=PROCESSES),
                _entry("release", "processes", Target("≥", 1.3), callers=PROCESSES),
            ),
        ),
        "replay": Row(
            "Replays, async decorator",
            (
                _entry("semel", "tasks", replay=True),
                _entry("release", "tasks", replay=True),
                _peer("restate", Target("≥", 3, against_best=True), replay=True),
                _peer("dbos", replay=True),
                _peer("powertools", replay=True),
            ),
        ),
        "batch": Row(
            "First calls in batches of 500",
            (
                _entry("semel", "batches", callers=8),
                _entry("release", "batches", callers=8),
                _peer("pgbench", Target("≥", 2, against_best=True)),
            ),
        ),
        "unary": Row(
            "Plain unary stubs",
            (
                _entry("semel", "stubs"),
                _entry("release", "stubs"),
                _entry("empty", "tasks", Target("≥", 0.5)),
            ),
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
            (_entry("gateway", "tasks"), _peer("restate", Target("≥", 1.5))),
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
    main = ("first", "threads", "replay", "batch", "lone")
    return rows | {f"{name}-1ms": _delayed(rows[name]) for name in main}


def _entry(
    system: str, driver: str, *targets: Target, replay: bool = False, callers: int = CALLERS
) -> Entry:
    return Entry(Load(Setup(system), driver, replay, callers), targets)


def _peer(system: str, *targets: Target, replay: bool = False) -> Entry:
    drivers = {
        "restate": ("tasks",),
        "dbos": ("threads", "tasks"),
        "powertools": ("threads",),
        "pgbench": ("clients",),
    }[system]
    return Entry(Load(Setup(system), drivers[0], replay), targets, drivers)


def _against_stubs(language: str, driver: str) -> Row:
    entries = (_entry("semel", driver), _entry("stubs", driver, Target("≥", 3)))
    return Row(f"First calls, the {language} client and plain stubs", entries)


def _middleware(load: str, callers: int) -> Row:
    entries = (
        _entry("semel", "http", callers=callers),
        _entry("release", "http", callers=callers),
        _entry("bare", "http", Target("≤", 1.1, "p50_ms"), callers=callers),
    )
    return Row(f"A 50 ms handler through the middleware, {load}", entries, "p50_ms", "median ms")


def _lone(style: str, driver: str) -> Row:
    entries = (
        _entry("semel", driver, callers=1),
        _entry("release", driver, Target("≤", 0.7, "p50_ms"), callers=1),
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
        if system == "release":
            continue
        load = replace(entry.load, setup=Setup(system, delayed=system in _ON_POSTGRES))
        entries.append(Entry(load, sweep=entry.sweep))
    return replace(row, title=f"{row.title}, Postgres 1 ms away", entries=tuple(entries))
