"""How often a record's work ran, as far as its history proves.

Each event adds a fact about one attempt. The attempts are then counted in order, since a finding
speaks for all the attempts before it. A history is bounded, so before it is cut its facts go into
the record's `tally`.
"""

from typing import NamedTuple

from msgspec.structs import replace

from semel_server.core.record import Action, Counts, Event, Record, Source, Status, Tally

# What can be known of one attempt. These bits are part of the stored format.
_RECONCILING = 1  # it was to act only if it found that no earlier attempt had
_NOT_RUN = 2  # it said that nothing happened
_RESULT = 4  # it sent a result
_OWN_WORK = 8  # and said that this was of its own work
_FOUND = 16  # or said that it was of other work
_LATE = 32  # and that result was refused
_RESOLVED_AS_RUN = 64
_RESOLVED_AS_NOT_RUN = 128

# Older attempts are only counted. The record has long forgotten their tokens.
_ATTEMPTS_KEPT = 64

_GRANTS = (Action.GRANTED, Action.TAKEN_OVER)
_STORED = (Action.COMPLETED, Action.FAILED_FINAL, Action.RESOLVED_WITH_RESULT)
_FACT_OF: dict[int, int] = {
    Action.COMPLETED: _RESULT,
    Action.FAILED_FINAL: _RESULT,
    Action.LATE_COMPLETE_REFUSED: _RESULT | _LATE,
    Action.FAILED_RETRYABLE: _NOT_RUN,
    Action.RESOLVED_WITH_RESULT: _RESOLVED_AS_RUN,
    Action.RESOLVED_AS_NOT_RUN: _RESOLVED_AS_NOT_RUN,
}


class Runs(NamedTuple):
    """The least and the most times that a record's work can have run."""

    at_least: int
    # If every finding was right, and no caller only observed.
    at_most: int
    counts: Counts
    # The Source of the stored result.
    source: int


def runs_of(record: Record) -> Runs:
    tally = tally_of(record)
    counts = _count(tally.counts, tally.facts)
    at_least = max(counts.reported, int(counts.found or record.status is Status.FINISHED))
    at_most = max(counts.reported + counts.unknown, at_least)
    # Only one attempt can commit a receipt. One that was resolved may have had none.
    if record.has_receipt and not any(fact & _RESOLVED_AS_NOT_RUN for fact in tally.facts):
        at_least, at_most = min(at_least, 1), min(at_most, 1)
    unprotected = record.observed.runs if record.observed else 0
    return Runs(at_least, at_most + unprotected, counts, tally.source)


def tally_of(record: Record) -> Tally:
    """The record's tally, brought up to its last event."""
    tally = record.tally or Tally()
    counts, source = tally.counts, tally.source
    # An earlier release may have cut events that no tally covers. Their attempts stay unknown.
    facts = bytearray(tally.facts.ljust(record.attempt - tally.counted, b"\0"))
    events = _after(tally, record.history)
    for event in events:
        place = event.attempt - tally.counted - 1
        if place >= 0:
            facts[place] |= _fact(record, event, facts[place - 1] if place else _NOT_RUN)
        elif event.action == Action.LATE_COMPLETE_REFUSED:
            counts = replace(counts, reported=counts.reported + 1, late=counts.late + 1)
        if event.action in _STORED:
            source = event.source
    if not events:
        return replace(tally, facts=bytes(facts))
    last, old = events[-1], max(len(facts) - _ATTEMPTS_KEPT, 0)
    counts = _count(counts, bytes(facts[:old]))
    return Tally(
        last.at, last.action, last.attempt, tally.counted + old, counts, bytes(facts[old:]), source
    )


def _after(tally: Tally, history: tuple[Event, ...]) -> tuple[Event, ...]:
    last = tally.at, tally.action, tally.attempt
    for position, event in enumerate(history):
        if (event.at, event.action, event.attempt) == last:
            return history[position + 1 :]
    return tuple(event for event in history if event.at >= tally.at)


def _fact(record: Record, event: Event, previous: int) -> int:
    if event.action in _GRANTS:
        if event.reconciling is not None:
            return _RECONCILING if event.reconciling else 0
        # An earlier release did not note it, but gave a held key to no other caller.
        after_doubt = not previous & (_NOT_RUN | _RESOLVED_AS_NOT_RUN)
        return _RECONCILING if record.hold and after_doubt else 0
    fact = _FACT_OF.get(event.action, 0)
    if fact & _RESULT and event.source:
        fact |= _OWN_WORK if event.source == Source.WORK else _FOUND
    return fact


def _count(before: Counts, facts: bytes) -> Counts:
    reported, not_run, unknown = before.reported, before.not_run, before.unknown
    ruled_out, late, found = before.ruled_out, before.late, before.found
    for fact in facts:
        if fact & _FOUND or fact & (_NOT_RUN | _RESULT) == _NOT_RUN:
            not_run += 1
        elif fact & _RECONCILING and not fact & _OWN_WORK:
            # Either an earlier attempt acted or this one did.
            ruled_out, unknown = ruled_out + bool(unknown), max(unknown, 1)
        elif fact & _RESULT:
            reported += 1
            if fact & _RECONCILING:
                ruled_out, unknown = ruled_out + unknown, 0
        else:
            unknown += 1
        if fact & _RESOLVED_AS_NOT_RUN:
            ruled_out, unknown = ruled_out + unknown, 0
        late += bool(fact & _LATE)
        found = found or bool(fact & (_RESULT | _RESOLVED_AS_RUN))
    return Counts(reported, not_run, unknown, ruled_out, late, found)
