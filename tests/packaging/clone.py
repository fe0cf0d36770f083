"""Runs make in a fresh clone, as a newcomer would."""

import sys

from tests.support.programs import program


def make(clone, *arguments):
    return [program("make"), "-C", clone, f"PYTHON={sys.executable}", *arguments]
