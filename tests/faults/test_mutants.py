"""The harness catches a server that lacks a safeguard. `make chaos` runs it on the real one."""

import pytest

from tests.faults.chaos import Plan, run
from tests.faults.mutants import MUTANTS

pytestmark = pytest.mark.extended

# For each mutant: faults that open its window wide, and rules that it must then break.
CASES = {
    "no_token_check": (["owners_paused"], {"one_valid_token"}),
    "no_version_guard": (
        ["store_replies_delayed", "owners_paused"],
        {"one_grant_per_attempt", "no_grant_after_a_finish"},
    ),
    "reply_before_commit": (["store_requests_dropped", "server_killed"], {"no_result_lost"}),
    "no_check_for_lost_writes": (["backup_restored"], {"no_grant_from_a_store_that_went_back"}),
    "kept_result_always_wins": (["store_requests_dropped", "owners_paused"], {"one_result"}),
}


@pytest.mark.parametrize("mutant", MUTANTS)
def test_the_checker_reports_a_mutant(mutant):
    faults, rules = CASES[mutant]

    report = run(Plan(mutant=mutant, only=faults, faults=2, operations=8000), print)

    print(report)
    assert rules <= {violation.rule for violation in report.violations}
