"""The fault run, on the workers of a real Citus."""

import pytest

from tests.faults.chaos import Plan, run
from tests.faults.faults import FAULTS


@pytest.mark.citus
@pytest.mark.timeout(900)
def test_no_promise_is_broken_while_workers_fail_and_shards_move():
    only = [name for name, fault in FAULTS.items() if fault.setups == ["citus"]]
    report = run(Plan(setup="citus", only=only, overlap=1, operations=5000, rate=60), print)
    print(report)
    assert set(report.recoveries) == set(only)
    assert (report.violations, report.problems) == ([], [])
