"""Semel with one safeguard patched out, which the checker must notice."""

import os
from collections.abc import Callable

MUTANTS: dict[str, tuple[str, Callable[[], None]]] = {}


def apply(side: str) -> None:
    """Patches this process, which is a `client` or a `server`, if the run's mutant is there."""
    if name := os.environ.get("LEDGER_MUTANT"):
        where, patch = MUTANTS[name]
        if where == side:
            patch()
