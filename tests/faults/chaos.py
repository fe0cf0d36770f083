"""Runs callers against real servers while faults strike, then checks what the callers saw."""

import argparse
import asyncio
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from random import Random

from tests.faults import checker, citus_faults, history  # noqa: F401 (it registers faults)
from tests.faults.cluster import Cluster
from tests.faults.faults import FAULTS, Fault
from tests.faults.history import Status
from tests.faults.later_rules import Period
from tests.faults.losses import LOSSES
from tests.faults.mutants import MUTANTS
from tests.faults.recovery import PATIENCE, Probe, end_every_key
from tests.faults.report import Report
from tests.faults.store_setups import SETUPS
from tests.faults.workload import NAMESPACES
from tests.support import janitor
from tests.support.waiting import eventually

# In seconds. The longest outlasts every lease, and the server's patience with a store.
_FAULT_LENGTHS = (0.5, 1.0, 1.5, 3.0)
_REST = 0.5
# A run in which callers never got one of these has not tested the rules.
_NEEDED = {Status.REPLAY, Status.IN_PROGRESS, Status.HELD, Status.MISMATCH, Status.LEASE_LOST}


@dataclass(frozen=True)
class Plan:
    """A run goes on until it has had both `faults` and `operations`, or `seconds` have passed."""

    seed: int = 1
    setup: str = "postgres"
    # By default, each kind once.
    faults: int = 0
    operations: int = 10_000
    seconds: float = 900
    # How many faults may strike together.
    overlap: int = 3
    # Visits to a key each second, by each caller process. A visit takes about three operations.
    rate: float = 300
    recovery: float = PATIENCE
    only: Sequence[str] = tuple(FAULTS)
    mutant: str | None = None
    keep: Path | None = None

    @property
    def kinds(self) -> list[Fault]:
        return [FAULTS[name] for name in self.only if self.setup in FAULTS[name].setups]


def run(plan: Plan, say: Callable[[str], None]) -> Report:
    report = Report()
    histories = plan.keep or janitor.scratch_directory("history")
    with ExitStack() as cleanup:
        cluster = Cluster(cleanup, plan.setup, plan.mutant)
        cluster.start_callers(plan.seed, plan.rate, histories)
        try:
            _inject(plan, cluster, report, say)
        except AssertionError as error:
            error.add_note(cluster.last_words())
            raise
        for caller in cluster.callers:
            caller.terminate()
        for caller in cluster.callers:
            assert caller.wait() == 0, f"a caller failed:\n{caller.log()}"
        operations = history.read(histories.glob("*.jsonl"))
        report.answers.update(op.answer.status for op in operations)
        report.grants_in_doubt = sum(
            op.answer.previous_unknown for op in operations if op.answer.status is Status.ACQUIRED
        )
        keys = {op.request.key for op in operations}
        report.keys = len(keys)
        say(f"Ending {len(keys):,} keys, then checking the history.")
        cluster.redis.flush()  # a copy could hide a result that the store has lost
        cluster.known.calm_from = time.monotonic()
        asyncio.run(end_every_key(cluster.addresses, keys, histories / "end.jsonl"))
        operations += history.read([histories / "end.jsonl"])
        report.problems += _crashes(cluster)
    report.violations = checker.check(operations, NAMESPACES, cluster.known)
    report.lost_keys = checker.count_lost_keys(operations, cluster.known.losses)
    if missing := _NEEDED - set(report.answers):
        report.problems.append(f"no caller was ever told {', '.join(sorted(missing))}")
    return report


def _inject(plan: Plan, cluster: Cluster, report: Report, say: Callable[[str], None]) -> None:
    dice = Random(plan.seed)
    probe = Probe(cluster.addresses, cluster.cleanup)

    def every_shard_serves() -> bool:
        return cluster.store.shards == 1 or cluster.all_stores_serve()

    probe.time_to_service(every_shard_serves)
    started = time.monotonic()

    def complain(problem: str) -> None:
        report.problems.append(problem)
        say(problem)

    for faults in _rounds(plan, Random(plan.seed)):
        time.sleep(_REST)
        report.seconds = time.monotonic() - started
        answered = sum(caller.answered for caller in cluster.callers)
        if report.faults >= (plan.faults or len(plan.kinds)) and answered >= plan.operations:
            return
        if report.seconds > plan.seconds:
            complain(f"out of time after {plan.seconds:g} s")
            return
        names = " + ".join(fault.name for fault in faults)
        say(f"{report.seconds:4.0f} s {answered:>10,} operations  {names}")
        struck, alarms = time.monotonic(), _alarms(cluster)
        cluster.one_fault = len(faults) == 1
        with ExitStack() as active:
            for fault in faults:
                active.enter_context(fault.inject(cluster, dice))
            time.sleep(dice.choice(_FAULT_LENGTHS))
        back_in = probe.time_to_service(every_shard_serves)
        if any(fault.target in ("server", "store", "regions") for fault in faults):
            cluster.known.cut_off.append(Period(struck, time.monotonic()))
        for fault in faults:
            report.recoveries[fault.name].append(back_in)
        alarmed = _alarms(cluster) > alarms
        if alarmed != any(fault.name in LOSSES for fault in faults):
            complain(f"{'a false' if alarmed else 'no'} alarm of lost writes: {names}")
        if back_in > plan.recovery:
            complain(f"service took {back_in:.1f} s to come back after {names}")
        _await_redis(cluster)
        cluster.store.mend()


def _rounds(plan: Plan, dice: Random) -> Iterator[list[Fault]]:
    """Deals every fault once in groups, then once alone, which shows its own time to recover."""
    for size in itertools.cycle((plan.overlap, 1)):
        deck = dice.sample(plan.kinds, len(plan.kinds))
        while deck:
            together = list({fault.target: fault for fault in deck}.values())[:size]
            deck = [fault for fault in deck if fault not in together]
            # The first to begin ends last, so a server may be away for all of a store's fault.
            together.sort(key=lambda fault: fault.target != "server")
            if any(fault.name in LOSSES for fault in together):
                # `recover` refuses to accept a loss until Redis is back.
                together.sort(key=lambda fault: fault.name == "redis_frozen")
            yield together


def _alarms(cluster: Cluster) -> int:
    return sum(len(node.server.events("store_lost_writes")) for node in cluster.nodes)


def _await_redis(cluster: Cluster) -> None:
    """Servers that had given Redis up for good would make its later faults prove nothing."""

    def hits() -> int:
        return int(cluster.redis.client.info("stats")["keyspace_hits"])

    before = hits()
    eventually(lambda: hits() > before, PATIENCE, what="Redis to answer retries again")


def _crashes(cluster: Cluster) -> Iterator[str]:
    for node in cluster.nodes:
        for entry in node.server.events():
            if "exception" in entry and entry["event"] != "library":
                yield f"a server logged an exception of its own: {entry}"
                break


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.faults.chaos", description=__doc__)
    option = parser.add_argument
    option("--seed", type=int, help="decides the faults and the callers' choices")
    option("--setup", choices=SETUPS, help=f"what the servers run on (default: {Plan.setup})")
    option("--faults", type=int, help="inject at least this many (default: each kind once)")
    option("--operations", type=int, help="go on until this many have been decided")
    option("--seconds", type=float, help=f"fail if that takes longer (default: {Plan.seconds})")
    option("--overlap", type=int, choices=range(1, 6), help="faults that may strike together")
    option("--rate", type=float, help="visits to a key each second, by each caller process")
    option("--recovery", type=float, help="fail if service takes more seconds to come back")
    option("--only", nargs="+", choices=FAULTS, metavar="FAULT", help="inject only these")
    option("--mutant", choices=MUTANTS, help="take a safeguard out of the servers")
    option("--keep", type=_new_directory, metavar="DIRECTORY", help="save the history there")
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    report = run(Plan(**given), lambda line: print(line, flush=True))
    print(f"\n{report}")
    return 1 if report.violations or report.problems else 0


def _new_directory(text: str) -> Path:
    path = Path(text).resolve()
    try:
        path.mkdir(parents=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return path


if __name__ == "__main__":
    sys.exit(main())
