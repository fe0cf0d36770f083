import pytest

from sdks.conformance.driver import CLIENTS, command_for
from sdks.conformance.runner import Runner
from sdks.conformance.scenario import load

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]

SCENARIOS = {scenario.name: scenario for scenario in load()}


@pytest.fixture(scope="module", params=CLIENTS)
def runner(request):
    with Runner(command_for(request.param)) as runner:
        yield runner


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_client_conforms(runner, name):
    runner.run(SCENARIOS[name])


def test_no_scenario_hides_another_of_its_name():
    assert len(SCENARIOS) == len(load())


@pytest.fixture(scope="module")
def broken():
    with Runner(command_for("broken")) as runner:
        yield runner


def test_the_broken_client_passes_where_it_is_not_broken(broken):
    broken.run(SCENARIOS["another payload is refused"])


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("integers beyond 2^53 stay apart", "MismatchError"),
        ("another scope or operation is another record", "charge:acct_1"),
        ("any other error holds the key", "OutcomeUnknownError"),
        ("an outcome that the client does not know is no grant", "SemelError"),
        ("a grant whose reply is lost is given again", '"attempt": 1'),
        ("a Complete whose reply is lost is sent again", "run"),
        ("a value that JSON would lose finishes the key as omitted", "ResultOmittedError"),
    ],
)
def test_the_broken_client_fails_at_its_mistake(broken, name, step):
    with pytest.raises(AssertionError, match=f"^at [^\n]*{step}.*: (got|last saw)"):
        broken.run(SCENARIOS[name])
