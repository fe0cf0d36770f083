"""What a row of the table is, how it is timed, and the inputs that rows share."""

import json
import random
import statistics
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Step = Callable[[str], object]
"""Makes one call with the key that it is given."""

# The largest leaves room for a response's headers in a stored result.
SIZES = {"100 B": 100, "10 KiB": 10 * 1024, "1 MiB": 1023 * 1024}


class Runs:
    """Counts the runs of the work in this process."""

    count = 0


@dataclass(frozen=True)
class Case:
    """One row. `runs` is how often the work runs in this process for a new key."""

    feature: str
    input: str
    bare: Step
    protected: Step
    replays: bool = True
    runs: int = 1


def orders(size: int) -> list[dict[str, Any]]:
    """Order lines, with text, whole numbers and fractions, in at most `size` bytes of JSON."""
    draw = random.Random(size).randrange
    lines: list[dict[str, Any]] = []
    while True:
        line = {
            "sku": f"{draw(16**12):012x}",
            "name": f"Item {draw(10**4)}",
            "count": draw(1, 100),
            "price": draw(10**5) / 100,
            "gift": not draw(2),
        }
        if (size := size - len(json.dumps(line)) - 2) < 0:
            return lines
        lines.append(line)


def measure(case: Case, seconds: float, least: int) -> list[float]:
    """Median milliseconds without Semel, for a first call, and for a replay if it has those.

    They take turns, so that a slow moment of the machine counts against each alike. A replay
    follows its first call at once, so it waits for any Complete that the first call did not.
    """
    steps = [case.bare, case.protected, *[case.protected] * case.replays]
    _turn(case, steps)  # To connect, and to fill caches.
    turns: list[list[float]] = []
    until = time.perf_counter() + seconds
    while len(turns) < least or time.perf_counter() < until:
        turns.append(_turn(case, steps))
    return [1000 * statistics.median(times) for times in zip(*turns, strict=True)]


def _turn(case: Case, steps: list[Step]) -> list[float]:
    key, times, before = str(uuid.uuid4()), [], Runs.count
    for step in steps:
        began = time.perf_counter()
        step(key)
        times.append(time.perf_counter() - began)
    if (runs := Runs.count - before) != 2 * case.runs:
        raise RuntimeError(f"{case.feature}: the work ran {runs} times, not {2 * case.runs}")
    return times
