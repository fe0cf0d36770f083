"""Compares variants of Semel that differ by a few percent.

Each block starts every variant afresh, on a database of its own. They take short turns under the
same load, so that all meet the same noise from the machine.
"""

import itertools
import math
import os
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.callers import callers
from benchmarks.rounds import Progress
from benchmarks.rows import BATCHERS, Load, Setup
from benchmarks.stacks import PLAIN_POSTGRES
from tests.support import release
from tests.support.postgres import Postgres
from tests.support.programs import ROOT
from tests.support.redis import Redis
from tests.support.server import SemelServer


class Variant(NamedTuple):
    # Whose client calls it.
    system: str = "semel"
    options: Callable[[], dict[str, Any]] = dict
    # What its database must then show, lest it pass for a variant that it is not.
    evidence: str = (
        "SELECT EXISTS (SELECT FROM semel_marks) AND bool_and(get_byte(body, 0) = 1)"
        " FROM semel_records"
    )


TODAY = "today"
_UNCHECKED = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "benchmarks.servers.unchecked"]
_UNTAGGED = [*_UNCHECKED[:-1], "benchmarks.servers.untagged"]
_KEYS = {"SEMEL_ENCRYPTION_KEYS": os.urandom(32).hex()}
VARIANTS = {
    TODAY: Variant(),
    "release": Variant(
        "release",
        lambda: {"launcher": release.SECOND.launcher()},
        "SELECT max(version) = 1 FROM semel_migrations",
    ),
    "unchecked": Variant(
        options=lambda: {"launcher": _UNCHECKED},
        evidence="SELECT NOT EXISTS (SELECT FROM semel_marks)",
    ),
    "sealed": Variant(
        options=lambda: {"env": _KEYS},
        evidence="SELECT bool_and(get_byte(body, 0) = 2) FROM semel_records",
    ),
    "untagged": Variant(
        options=lambda: {"env": _KEYS, "launcher": _UNTAGGED},
        evidence=r"SELECT bool_and(substr(body, 18, 2) = '\x0000') FROM semel_records",
    ),
}

_SEMEL = Setup("semel")
# What `make bench` compares with the last release, and the ratio that it hopes for.
LOADS: dict[str, tuple[Load, float | None]] = {
    "First calls, 1 process with one call": (Load(_SEMEL, "threads", callers=1), None),
    "First calls, 64 threads": (Load(_SEMEL, "threads"), 1.25),
    "First calls, 4 such processes": (Load(_SEMEL, "threads", processes=4, callers=1), None),
    "First calls, 64 tasks": (Load(_SEMEL, "tasks"), None),
    "Replays, 64 tasks": (Load(_SEMEL, "tasks", replay=True), None),
    "First calls in batches of 500": (Load(_SEMEL, "batches", callers=BATCHERS), 1.25),
    "RPCs through plain stubs, 64 tasks": (Load(_SEMEL, "stubs"), None),
}
_TURNS = 4

# By load and then by variant, the rate in each turn.
Rates = dict[Load, dict[str, list[float]]]


@dataclass
class Comparison:
    """`ratio` is the geometric mean over pairs of turns, and `error` its standard error."""

    title: str
    rate: float
    other_rate: float
    ratio: float
    error: float
    target: float | None = None


def block(names: Sequence[str], loads: Sequence[Load], turns: int, seconds: float) -> Rates:
    rates: Rates = {load: {name: [] for name in names} for load in loads}
    with ExitStack() as closing:
        postgres = closing.enter_context(Postgres(PLAIN_POSTGRES))
        urls = {name: postgres.create_database() for name in names}
        addresses = {}
        for name, url in urls.items():
            redis = closing.enter_context(Redis())
            server = SemelServer(url, redis.url, **VARIANTS[name].options())
            addresses[name] = closing.enter_context(server).address
        for driver, of_driver in itertools.groupby(loads, lambda load: load.driver):
            with ExitStack() as workers:
                loaders = {
                    name: workers.enter_context(callers(VARIANTS[name].system, driver, address))
                    for name, address in addresses.items()
                }
                for load in of_driver:
                    for loader in loaders.values():
                        loader.warm(load, seconds)
                    orders = itertools.cycle(itertools.permutations(names))
                    for name in itertools.chain(*itertools.islice(orders, turns)):
                        rates[load][name].append(loaders[name].measure(load, seconds)["rate"])
        for name, url in urls.items():
            if postgres.sql(VARIANTS[name].evidence, url=url) != [(True,)]:
                raise RuntimeError(f"{name}: its database fails `{VARIANTS[name].evidence}`")
    return rates


def compare(
    title: str, blocks: Sequence[Mapping[str, list[float]]], name: str, other: str
) -> Comparison:
    ours, theirs = ([rate for it in blocks for rate in it[side]] for side in (name, other))
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    ratio = math.exp(statistics.mean(logs))
    error = ratio * statistics.stdev(logs) / math.sqrt(len(logs))
    means = statistics.geometric_mean(ours), statistics.geometric_mean(theirs)
    return Comparison(title, *means, ratio, error)


def planned_seconds(rounds: int, seconds: float) -> float:
    return rounds * len(LOADS) * seconds * 2


def beside_the_release(rounds: int, seconds: float, progress: Progress) -> list[Comparison]:
    """A block for each round, in which each side has `seconds` of each load."""
    names, loads, blocks = [TODAY, "release"], [load for load, _ in LOADS.values()], []
    for number in range(rounds):
        progress(f"Beside the last release, block {number + 1} of {rounds}", 0)
        blocks.append(block(names, loads, _TURNS, seconds / _TURNS))
        progress("", planned_seconds(1, seconds))
        names.reverse()
    comparisons = []
    for title, (load, target) in LOADS.items():
        comparisons.append(compare(title, [rates[load] for rates in blocks], TODAY, "release"))
        comparisons[-1].target = target
    return comparisons
