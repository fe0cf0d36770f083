"""Judges a history against the promises. It knows nothing of the server but what callers saw.

An operation takes effect at some moment between `sent` and `received`. One without an answer may
take effect at any later time, or never. A rule reports only what no such ordering can explain.
If the store is sent a write twice, the server may lose to the copy and answer by what came after.

A key that is forgotten, edited or lost with its store rightly changes its story. It is held to
all of `rules` up to that moment, and to `later_rules` throughout.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.faults import later_rules, rules
from tests.faults.history import ERASED, Key, Kind, Operation, Status
from tests.faults.later_rules import Loss, Period
from tests.faults.story import CLOCK_SLACK, Evidence, Namespace, Story


class Violation(NamedTuple):
    rule: str
    key: Key
    evidence: tuple[Operation, ...]


@dataclass
class Circumstances:
    """What the harness did, as far as the promises depend on it."""

    # When the faults ended.
    calm_from: float = 0.0
    losses: list[Loss] = field(default_factory=list)
    # When some server may have been unable to reach its store.
    cut_off: list[Period] = field(default_factory=list)
    # In seconds: how far the servers' idea of the store's time may have been out.
    slack: float = CLOCK_SLACK


def check(
    operations: Iterable[Operation], namespaces: Mapping[str, Namespace], known: Circumstances
) -> list[Violation]:
    """The first violation of each rule on each key."""
    by_key: defaultdict[Key, list[Operation]] = defaultdict(list)
    for op in sorted(operations, key=lambda op: op.sent):
        by_key[op.request.key].append(op)
    violations = []
    for key, its_operations in by_key.items():
        story = Story(its_operations, namespaces[key.namespace], known.calm_from, known.slack)
        for rule, found in _apply_rules(story, known):
            if evidence := next(found, None):
                violations.append(Violation(rule, key, evidence))
    return violations


def count_lost_keys(operations: Iterable[Operation], losses: list[Loss]) -> int:
    """How many keys a loss ends the story of, since it may have taken one of their writes."""
    return len({op.request.key for op in operations if _first_loss([op], losses)})


def _first_loss(operations: list[Operation], losses: list[Loss]) -> Loss | None:
    return next((loss for loss in losses if any(map(loss.lost.overlaps, operations))), None)


def _apply_rules(whole: Story, known: Circumstances) -> Iterator[tuple[str, Evidence]]:
    def applied(rule, *arguments):
        return rule.__name__, rule(*arguments)

    loss = _first_loss(whole.operations, known.losses)
    # A loss can undo a finish. An erasure then takes the checkpoint, which holds the key.
    erased = any(op.request.result == ERASED for op in whole.operations)
    if not (loss and erased and whole.operations[-1].answer.status is Status.HELD):
        yield applied(rules.answerable_in_the_end, whole)
    yield applied(rules.no_unexpected_error, whole)
    story = whole
    if loss:
        yield applied(later_rules.no_grant_from_a_store_that_went_back, whole, loss)
        yield applied(later_rules.no_lost_key_is_called_absent, whole, loss)
        story = whole.until(loss.intact_until)
    changes_at = math.inf
    if story.namespace.forgets and story.operations:
        yield applied(later_rules.no_early_forgetting, story)
        yield applied(later_rules.nothing_outlives_its_key, story)
        changes_at = story.operations[0].sent + story.namespace.retention - story.slack
    if edits := [op.sent for op in story.operations if op.request.kind is Kind.EDIT]:
        yield applied(later_rules.no_outdated_result, story, known.cut_off)
        yield applied(later_rules.an_edit_frees_no_key, story)
        changes_at = edits[0]
    if changes_at < math.inf:
        story = story.until(changes_at)
    for rule in rules.ONE_LIFE:
        yield applied(rule, story)
