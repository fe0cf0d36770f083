"""Runs the real servers through seeded faults on virtual time, and checks every promise."""

import argparse
import gc
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.mutants import MUTANTS, mutated
from tests.simulation.run import ROUNDS, simulate

# Faults that strike one message each.
_MISHAPS = ("request_lost", "request_late", "reply_lost", "reply_late")


def _seeds(text):
    first, colon, end = text.partition(":")
    try:
        seeds = range(int(first), int(end) if colon else int(first) + 1)
    except ValueError:
        seeds = None
    if not seeds:
        raise argparse.ArgumentTypeError("give one seed, or FROM:TO with TO left out")
    return seeds


def _one(mutant, rounds, sharded, seed, *, tracing=False):
    began = time.process_time()
    try:
        with mutated(mutant):
            outcome = simulate(seed, rounds=rounds, tracing=tracing, sharded=sharded)
            return outcome, time.process_time() - began
    except Exception as error:
        error.add_note(f"in seed {seed}")
        raise


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    option = parser.add_argument
    option("--seeds", type=_seeds, default=range(600), metavar="FROM:TO", help="default: 0:600")
    option("--jobs", type=int, default=1, help="processes to share the seeds among")
    option("--rounds", type=int, default=ROUNDS, help="rounds of faults in each seed")
    option("--mutant", choices=MUTANTS, help="take a safeguard out of the servers")
    option("--sharded", action="store_true", help="strike one of a namespace's two shards")
    option("--trace", action="store_true", help="print the first seed's trace, even if it passes")
    given = parser.parse_args()
    one = partial(_one, given.mutant, given.rounds, given.sharded)
    # The collector would otherwise spend much of the run on the imported modules.
    gc.freeze()
    gc.set_threshold(50_000)

    faults, excuses, totals, failed = Counter(), Counter(), Counter(), []
    with ProcessPoolExecutor(given.jobs) as pool:
        outcomes = (
            pool.map(one, given.seeds, chunksize=20) if given.jobs > 1 else map(one, given.seeds)
        )
        for seed, (outcome, cpu) in zip(given.seeds, outcomes, strict=True):
            faults += outcome.faults
            excuses += outcome.excuses
            totals.update(operations=outcome.operations, seconds=outcome.seconds, cpu=cpu)
            if outcome.problems:
                failed.append(seed)
                print(f"seed {seed}: {': '.join(outcome.problems[0])}", flush=True)

    if failed or given.trace:
        seed = given.seeds[0] if given.trace else failed[0]
        print(f"\nThe trace of seed {seed}:", *one(seed, tracing=True)[0].trace, sep="\n")
    mishaps = sum(faults[name] for name in _MISHAPS)
    print(
        f"\n{len(given.seeds):,} seeds, {faults.total():,} faults ({mishaps:,} of them lost or late"
        f" messages), {totals['operations']:,} operations and {totals['seconds']:,.0f} virtual"
        f" seconds, in {totals['cpu']:,.0f} s of CPU."
    )
    for excuse, count in excuses.most_common():
        print(f"  excused {count:,} times: {excuse}")
    print(f"{len(failed)} failed. Repeat one with --seeds N." if failed else "No violation.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
