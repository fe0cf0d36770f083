"""Takes the measurements: a trial to find each system's best concurrency, then the rounds."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from itertools import groupby

from benchmarks import stacks
from benchmarks.callers import Callers, callers
from benchmarks.fill import filled
from benchmarks.rows import CALLERS, SWEEP, Entry, Load
from tests.support.postgres import Postgres

# One round's figures for one load. CPU time is in microseconds a call, under "cpu_ROLE".
Sample = dict[str, float]
# Told what is starting, if anything, and how many more seconds of the planned load are done.
Progress = Callable[[str, float], None]

_TRIAL_SECONDS = 0.7
_WARM_SECONDS = 0.5
# These take a connection for each caller, and have only so many.
_MOST_CALLERS = {"dbos": CALLERS, "powertools": 256, "pgbench": 256, "gateway": 512}


@dataclass
class Measurements:
    samples: dict[Load, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    trial: dict[Load, float] = field(default_factory=dict)

    def usual(self, entry: Entry) -> Load:
        """The entry's load, with whichever driver was faster at the usual number of callers."""
        return self._fastest(entry, [c for c in entry.candidates() if _is_usual(c)])

    def best(self, entry: Entry) -> Load:
        return self._fastest(entry, entry.candidates())

    def worth_trying(self, load: Load) -> bool:
        """More callers only until the rate has peaked, and more processes only near that peak."""
        if load.processes * load.callers > _MOST_CALLERS.get(load.setup.system, math.inf):
            return False
        alone = [replace(load, processes=1, callers=callers) for callers in SWEEP]
        rates = {it.callers: self.trial[it] for it in alone if it in self.trial}
        if load.processes > 1:
            peak = max(rates, key=rates.__getitem__)
            return load.callers in (peak, peak // 4)
        if load.callers <= CALLERS:
            return True
        return rates.get(load.callers // 4, 0) >= 0.9 * max(rates.values())

    def _fastest(self, entry: Entry, candidates: list[Load]) -> Load:
        tried = [load for load in candidates if load in self.trial]
        return max(tried, key=self.trial.__getitem__, default=entry.load)


def _is_usual(load: Load) -> bool:
    return (load.processes, load.callers) == (1, CALLERS)


def planned_seconds(entries: Collection[Entry], rounds: int, seconds: float, sweep: bool) -> float:
    """About how long `measure` keeps load on. The trial rules out about half of its loads."""
    swept = {entry.load: entry for entry in entries if entry.sweep and sweep}
    trials = sum(len(entry.candidates()) // 2 for entry in swept.values())
    loads = len({entry.load for entry in entries}) + len(swept)
    return trials * min(seconds, _TRIAL_SECONDS) + rounds * loads * seconds


def measure(
    entries: Collection[Entry], rounds: int, seconds: float, sweep: bool, progress: Progress
) -> Measurements:
    found = Measurements()
    if sweep:
        candidates = {load for entry in entries for load in entry.candidates()}
        promising = filter(found.worth_trying, sorted(candidates))
        for load, sample in _pass("Trial", promising, min(seconds, _TRIAL_SECONDS), {}, progress):
            found.trial[load] = sample["rate"]
    loads = sorted({pick(entry) for entry in entries for pick in (found.usual, found.best)})
    with ExitStack() as closing:
        clusters = {}
        for records in sorted({load.setup.records for load in loads} - {0}):
            progress(f"Storing {records:,} records", 0)
            clusters[records] = closing.enter_context(filled(records))
        setups = sorted({load.setup for load in loads})
        for number in range(rounds):
            # Each round starts with a different system, so that drift favours none.
            shift = number * len(setups) // rounds
            order = setups[shift:] + setups[:shift]
            ordered = [load for setup in order for load in loads if load.setup == setup]
            name = f"Round {number + 1} of {rounds}"
            for load, sample in _pass(name, ordered, seconds, clusters, progress):
                found.samples[load].append(sample)
    return found


def _pass(
    name: str,
    loads: Iterable[Load],
    seconds: float,
    clusters: Mapping[int, Postgres],
    progress: Progress,
) -> Iterator[tuple[Load, Sample]]:
    """Only one system's servers run at a time, so none pays for another's background work."""
    for setup, of_setup in groupby(loads, lambda load: load.setup):
        label = f"{name}: {setup.label}{' +1 ms' if setup.delayed else ''}"
        progress(f"{label}, starting", 0)
        with stacks.running(setup, clusters) as servers:
            for driver, of_driver in groupby(of_setup, lambda load: load.driver):
                front = (
                    stacks.with_handler(servers, setup.system)
                    if driver == "http" or setup.system in stacks.BEHIND_GATEWAY
                    else nullcontext(servers)
                )
                with front as stack, callers(setup.system, driver, stack.address) as them:
                    for load in of_driver:
                        kind = "replays" if load.replay else "first calls"
                        shape = f"{load.callers} at once in {load.processes}"
                        progress(f"{label}, {kind}, {driver}, {shape}", 0)
                        yield load, _sample(stack, them, load, seconds)
                        progress("", seconds)


def _sample(stack: stacks.Stack, them: Callers, load: Load, seconds: float) -> Sample:
    def cpu() -> dict[str, float]:
        servers = {role: stacks.cpu_seconds(pid) for role, pid in stack.pids.items()}
        return {"caller": them.cpu_seconds(), **servers}

    # A new JVM spends its first seconds compiling, on the cores that the servers need.
    them.warm(load, seconds * 10 if load.driver == "java" else min(seconds / 2, _WARM_SECONDS))
    before = cpu()
    sample = them.measure(load, seconds)
    for role, after in cpu().items():
        sample[f"cpu_{role}"] = 1e6 * (after - before[role]) / sample["calls"]
    if "server" in stack.pids:
        sample["memory_mib"] = stacks.memory_mib(stack.pids["server"])
    if stack.added_ms is not None:
        sample["added_ms"] = stack.added_ms
    return sample
