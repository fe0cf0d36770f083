"""Measures what a safeguard costs in first calls a second: `python -m benchmarks.costs`."""

import argparse

from benchmarks.rows import CALLERS, Load, Setup
from benchmarks.turns import TODAY, VARIANTS, block, compare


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
        blocks.append(block(names, [load], given.turns, given.seconds)[load])
        names.append(names.pop(0))
    for name in given.beside:
        found = compare(name, blocks, given.of, name)
        print(f"{given.of} is {found.ratio:.1%} of {name}, standard error {found.error:.1%}")


if __name__ == "__main__":
    main()
