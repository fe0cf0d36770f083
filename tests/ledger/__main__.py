"""python -m tests.ledger [--payments N] [--faults N] ..."""

import argparse
import sys
from functools import partial
from pathlib import Path

from tests.ledger.faults import FAULTS
from tests.ledger.mutants import MUTANTS
from tests.ledger.roster import APPS
from tests.ledger.run import Plan, run

parser = argparse.ArgumentParser(
    prog="python -m tests.ledger",
    description="Real applications take payments under faults, and every effect is counted.",
    argument_default=argparse.SUPPRESS,
)
option = parser.add_argument
option("--payments", type=int, help="make at least this many, and go on until the faults end")
option("--faults", type=int, help="by default, each kind once")
option("--seed", type=int, help="chooses the faults and their targets, but not the timing")
option("--apps", nargs="+", choices=APPS, help="run only these")
option("--only", nargs="+", choices=FAULTS, help="use only these kinds of fault")
option("--unattended", action="store_true", help="nobody retries, and reconcilers settle keys")
option(
    "--no-reconcilers", action="store_false", dest="reconcilers", help="shows that it then fails"
)
option("--mutant", choices=MUTANTS, help="patch this safeguard out")
option("--rate", type=float, help="the most payments to begin in a second")
option("--seconds", type=float, help=f"stop and fail after this long (default {Plan.seconds})")
option("--keep", type=Path, metavar="DIRECTORY", help="copy the journal and the logs there")

report = run(Plan(**vars(parser.parse_args())), partial(print, flush=True))
print(report)
sys.exit(not report.passed)
