"""Compares Semel's records with the provider's books, once a run is over.

Like the checker, it imports nothing from Semel. `records.py` reads the records for it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tests.ledger.checker import LOST_EFFECT, SECOND_EFFECT, WRONG_REPLAY, Problem
from tests.ledger.journal import Note

WRONG_VERDICT = "wrong verdicts"
UNSETTLED = "keys left unsettled"
UNATTENDED_COUNTS = (SECOND_EFFECT, LOST_EFFECT, WRONG_REPLAY, UNSETTLED, WRONG_VERDICT)

# Work with a receipt counts as run once its row has committed.
_EFFECT_OF = {"fastapi": "row", "orders": "row"}


class Record(NamedTuple):
    payment: str
    operation: str
    verdict: str
    at_least: int
    at_most: int | None
    is_open: bool = False
    """It is in doubt or in progress."""
    result: str | None = None
    """None if it has none, and empty if the body was not read."""
    reconciled: bool = False


class Books:
    """Give it every note."""

    def __init__(self) -> None:
        self._wanted: dict[str, str] = {}
        self._owed: set[str] = set()
        self._effects: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        self._repeats: Counter[tuple[str, str]] = Counter()

    def read(self, note: Note) -> None:
        if note.kind == "opened":
            self._wanted[note.payment] = note.detail
        elif note.kind == "repeat":
            self._repeats[note.payment, note.step] += 1
        elif note.kind == "effect":
            self._effects[note.payment, note.step].append(note.detail)
        if note.kind in ("accepted", "answered", "effect"):
            self._owed.add(note.payment)

    def wrong_verdicts(self, records: Sequence[Record]) -> Iterator[Problem]:
        """A call that the provider knew as a repeat is a run too."""
        judged = set()
        for record in records:
            judged.add(name := _effect_name(record))
            runs = len(self._effects.get(name, ())) + self._repeats[name]
            if runs < record.at_least or (record.at_most is not None and runs > record.at_most):
                said = f"{record.verdict} ({record.at_least} to {record.at_most})"
                why = f"{record.operation} {said}, and the provider counts {runs}"
                yield Problem(WRONG_VERDICT, record.payment, why, [])
        for payment, step in self._effects.keys() - judged:
            if step not in _EFFECT_OF:
                yield Problem(WRONG_VERDICT, payment, f"{step} happened, and has no record", [])

    def unfinished(self, records: Sequence[Record]) -> Iterator[Problem]:
        """An order that was acknowledged, queued or begun must have each of its effects once."""
        for payment in self._owed:
            for step in self._wanted[payment].split(","):
                if (times := len(self._effects.get((payment, step), ()))) != 1:
                    count = SECOND_EFFECT if times else LOST_EFFECT
                    yield Problem(count, payment, f"{step} happened {times} times", [])
        for record in records:
            effects = self._effects.get(_effect_name(record), ())
            if record.is_open:
                yield Problem(UNSETTLED, record.payment, f"{record.operation} is open", [])
            elif bool(effects) != (record.result is not None):
                has = "no result, and happened" if effects else "a result, and never happened"
                yield Problem(WRONG_REPLAY, record.payment, f"{record.operation} has {has}", [])
            elif record.result and not _names(record, effects[0]):
                why = f"{record.operation} replays {record.result}, and made {effects[0]}"
                yield Problem(WRONG_REPLAY, record.payment, why, [])


def _names(record: Record, effect: str) -> bool:
    """A consumer's result says only that its message was handled."""
    return record.operation == "nats" or effect in str(record.result).strip('"').split("+")


def _effect_name(record: Record) -> tuple[str, str]:
    return record.payment, _EFFECT_OF.get(record.operation, record.operation)
