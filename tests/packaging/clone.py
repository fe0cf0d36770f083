"""Runs make in a fresh clone, as a newcomer would."""

import os
import sys

from tests.support.programs import program

# Without what `make test ARGS=…` hands down to the commands that it runs.
ENV = {k: v for k, v in os.environ.items() if k not in ("ARGS", "MAKEFLAGS", "MAKELEVEL")}


def make(clone, *arguments):
    return [program("make"), "-C", clone, f"PYTHON={sys.executable}", *arguments]
