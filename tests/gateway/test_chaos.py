import pytest

from tests.gateway.chaos import pay_under_faults

pytestmark = pytest.mark.extended


def test_no_second_run_and_no_changed_answer_while_everything_is_killed():
    report = pay_under_faults(1500)
    assert (report.second_runs, report.changed) == ([], set())
    assert all(report.runs[key] == 1 for key in report.acknowledged)
    assert {body.split()[0] for _, _, body in report.acknowledged.values()} == {b"node", b"go"}
    assert len(report.acknowledged) > len(report.held) > 0
    assert all(report.events[it] for it in ("hang-ups", "kills of gateway", "resent by nginx"))


def test_the_check_fails_for_a_gateway_that_only_observes():
    report = pay_under_faults(100, ["--observe"])
    assert report.second_runs and report.changed
