"""The checker reports each safeguard that is patched out. `make ledger` runs with all of them."""

import re

import pytest

from tests.ledger.checker import NEEDLESS_DOUBT
from tests.ledger.mutants import MUTANTS
from tests.ledger.run import Plan, run

pytestmark = pytest.mark.extended

# For each mutant: an application, the fault that needs the safeguard, and what the checker says.
CASES = {
    "results_given_up": ("django", "semel_away", r"finished, and its owner .* was alive"),
    "server_keeps_nothing": ("django", "killed_in_outage", "a server that had its result"),
    "exit_does_not_wait": ("node", "recycled_in_outage", "finished.* exited without waiting"),
    "only_atexit_waits": ("celery", "recycled_in_outage", "finished.* exited without waiting"),
    "claims_not_withdrawn": ("node", "standby_away", "never began, and its owner .* was alive"),
    "late_answers_dropped": ("node", "slow_service", "its owner .* was alive"),
    "batch_claimed_at_once": ("nats", "killed", "claimed before its turn"),
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_the_checker_reports_a_mutant(mutant):
    app, fault, why = CASES[mutant]

    # A fault may strike just when no work needs the safeguard, as between a consumer's batches.
    for seed in (1, 2, 3):
        plan = Plan(payments=1, rate=30, seed=seed, apps=[app], only=[fault], mutant=mutant)
        print(report := run(plan, print))
        if not report.passed:
            break

    assert report.complete and not report.passed
    assert any(re.search(why, it.why) for it in report.problems if it.count == NEEDLESS_DOUBT)
