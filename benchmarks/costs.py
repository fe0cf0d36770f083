"""Measures differences of a few percent in first calls a second: `python -m benchmarks.costs`.

Each block starts today's server and each of the others afresh, on databases of their own. They take
short turns under the same load, so that all meet the same noise from the machine.
"""

import argparse
import itertools
import math
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from benchmarks.callers import Callers, callers
from benchmarks.rows import CALLERS, Load, Setup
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
        lambda: {"launcher": release.FIRST.launcher()},
        "SELECT to_regclass('semel_marks') IS NULL",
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


def block(names: Sequence[str], load: Load, turns: int, seconds: float) -> dict[str, float]:
    """Each variant's first calls a second, as the geometric mean of its turns."""
    with ExitStack() as closing:
        postgres = closing.enter_context(Postgres(PLAIN_POSTGRES))
        urls = {name: postgres.create_database() for name in names}
        loaders: dict[str, Callers] = {}
        for name, url in urls.items():
            variant, redis = VARIANTS[name], closing.enter_context(Redis())
            server = closing.enter_context(SemelServer(url, redis.url, **variant.options()))
            loaders[name] = closing.enter_context(
                callers(variant.system, load.driver, server.address)
            )
            loaders[name].warm(load, 1)
        rates: dict[str, list[float]] = {name: [] for name in names}
        for order in itertools.islice(itertools.cycle(itertools.permutations(names)), turns):
            for name in order:
                rates[name].append(loaders[name].measure(load, seconds)["rate"])
        for name, url in urls.items():
            if postgres.sql(VARIANTS[name].evidence, url=url) != [(True,)]:
                raise RuntimeError(f"{name}: its database fails `{VARIANTS[name].evidence}`")
    return {name: statistics.geometric_mean(rates[name]) for name in names}


def main() -> None:
    others = [name for name in VARIANTS if name != TODAY]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    option = parser.add_argument
    option("--of", choices=list(VARIANTS), default=TODAY, help="the server that is measured")
    option("--beside", nargs="+", choices=others, default=others, help="what to compare with")
    option("--callers", type=int, default=CALLERS, help="tasks that call at once")
    option("--blocks", type=int, choices=range(2, 101), default=10, metavar="2..100")
    option("--turns", type=int, default=24, help="for each server, in each block")
    option("--seconds", type=float, default=0.3, help="the length of a turn")
    given = parser.parse_args()
    names = list(dict.fromkeys([given.of, *given.beside]))
    load = Load(Setup("semel"), "tasks", callers=given.callers)
    blocks = []
    for _ in range(given.blocks):
        blocks.append(block(names, load, given.turns, given.seconds))
        print(", ".join(f"{name} {blocks[-1][name]:,.0f}" for name in VARIANTS if name in names))
        names.append(names.pop(0))
    for name in given.beside:
        ratios = [rates[given.of] / rates[name] for rates in blocks]
        error = statistics.stdev(ratios) / math.sqrt(len(ratios))
        share = statistics.mean(ratios)
        print(f"{given.of} is {share:.1%} of {name}, standard error {error:.1%}")


if __name__ == "__main__":
    main()
