"""Keys that are forgotten, edited or lost: each violation, and its lawful neighbour."""

import pytest

from tests.faults import checker
from tests.faults.checker import Circumstances
from tests.faults.history import ERASED, Answer, Kind, Status
from tests.faults.later_rules import Loss, Period
from tests.faults.story import Namespace
from tests.faults.test_checker import DONE, FIRST, KEY, complete, grant, lookup, op, owner, replay

pytestmark = pytest.mark.fast

FORGETS = Namespace(retention=5, forgets=True)
KEEPS = Namespace()
CALM = Circumstances()
CUT_OFF = Circumstances(cut_off=[Period(2.5, 4)])
LOST = Circumstances(losses=[Loss(Period(-1, 2), intact_until=1.5, accepted_at=10)])

ANEW = grant(6, 1, token="u1")
CORRECTED = op(2, Kind.EDIT, Answer(Status.OK), result="b")
ERASURE = op(2, Kind.EDIT, Answer(Status.OK), result=ERASED)

CASES = {
    "a result is forgotten early": (
        "no_early_forgetting",
        (FORGETS, CALM),
        [FIRST, DONE, grant(5.2, 1, token="u1")],
        [FIRST, DONE, ANEW],
    ),
    "a lost key is said to be absent": (
        "no_lost_key_is_called_absent",
        (KEEPS, LOST),
        [FIRST, lookup(3, Status.ABSENT)],
        [FIRST, lookup(11, Status.ABSENT)],
    ),
    "a grant is forgotten early": (
        "no_early_forgetting",
        (FORGETS, CALM),
        [FIRST, grant(4, 1, token="u1")],
        [FIRST, ANEW],
    ),
    "a forgotten key's owner is obeyed": (
        "nothing_outlives_its_key",
        (FORGETS, CALM),
        [FIRST, ANEW, complete(7, 1, "a")],
        [FIRST, ANEW, complete(7, 1, "a", Status.LEASE_LOST)],
    ),
    "a forgotten key's result replays": (
        "nothing_outlives_its_key",
        (FORGETS, CALM),
        [FIRST, DONE, ANEW, replay(7, "a")],
        [FIRST, DONE, replay(5, "a"), ANEW],
    ),
    "a corrected result replays": (
        "no_outdated_result",
        (KEEPS, CALM),
        [FIRST, DONE, CORRECTED, replay(3, "a")],
        [FIRST, DONE, CORRECTED, replay(2.05, "a"), replay(3, "b")],
    ),
    "an erased result replays once the store can be reached": (
        "no_outdated_result",
        (KEEPS, CUT_OFF),
        [FIRST, DONE, ERASURE, replay(5, "a")],
        [FIRST, DONE, ERASURE, replay(3, "a"), replay(5, ERASED)],
    ),
    "an erased key is free": (
        "an_edit_frees_no_key",
        (KEEPS, CALM),
        [FIRST, DONE, ERASURE, lookup(3, Status.ABSENT)],
        [FIRST, DONE, ERASURE, replay(3, ERASED)],
    ),
    "a lost result's key is granted before the loss is accepted": (
        "no_grant_from_a_store_that_went_back",
        (KEEPS, LOST),
        [FIRST, DONE, grant(3, 2, doubt=True)],
        [FIRST, DONE, lookup(3, Status.UNKNOWN), grant(11, 2, doubt=True)],
    ),
    "a lost grant is made again": (
        "no_grant_from_a_store_that_went_back",
        (KEEPS, LOST),
        [FIRST, grant(3, 1, token="u1")],
        [FIRST, owner(3, Kind.RENEW, 1, Status.LEASE_LOST), grant(11, 1, token="u1")],
    ),
    "a loss excuses nothing that came before it": (
        "one_result",
        (KEEPS, LOST),
        [FIRST, DONE, replay(1, "z")],
        [FIRST, DONE, replay(1, "a")],
    ),
}


def broken(operations, namespace, known):
    return {found.rule for found in checker.check(operations, {KEY.namespace: namespace}, known)}


@pytest.mark.parametrize(("rule", "setting", "unlawful", "lawful"), CASES.values(), ids=CASES)
def test_a_rule_tells_a_violation_from_its_lawful_neighbour(rule, setting, unlawful, lawful):
    assert rule in broken(unlawful, *setting)
    assert broken(lawful, *setting) <= {"answerable_in_the_end"}


def test_a_loss_excuses_no_key_that_was_finished_before_it():
    later = Circumstances(losses=[Loss(Period(5, 6), intact_until=5.5, accepted_at=10)])
    assert "no_grant_after_a_finish" in broken(
        [FIRST, DONE, grant(11, 1, token="u1")], KEEPS, later
    )
