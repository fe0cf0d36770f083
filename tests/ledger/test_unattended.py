"""With no retries and no operator, reconcilers finish every order. Nothing else does."""

import pytest

from tests.ledger.audit import UNSETTLED
from tests.ledger.run import Plan, run

pytestmark = pytest.mark.extended


def test_without_reconcilers_keys_stay_in_doubt():
    plan = Plan(1, rate=30, only=["killed"], unattended=True, reconcilers=False, settle_seconds=20)

    report = run(plan, print)

    print(report)
    assert report.complete and not report.passed
    assert report.audited[UNSETTLED]
