"""The clock of a real Postgres steps under running servers."""

import pytest

from tests.service.core.harness import DAY, HOUR
from tests.stores.losses.deployment import UNAVAILABLE
from tests.support.faketime import SteppingClock
from tests.support.postgres import Postgres
from tests.support.waiting import eventually

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def stepping():
    postgres = Postgres({"fsync": "off"})
    clock = SteppingClock()
    clock.give_to(postgres)
    with postgres:
        yield postgres, clock


@pytest.fixture
def clock(stepping):
    stepping[1].set(0)
    return stepping[1]


@pytest.fixture
def deployment(stepping, clock, deploy):
    return deploy(stepping[0].create_database())


def test_a_leap_ahead_is_an_outage_that_loses_nothing(stepping, clock, deployment):
    first = deployment.serve(reaper_rest=0.05)
    first.finish("finished")
    token = first.start("running", lease=HOUR)
    clock.set(9 * DAY)
    assert first.claim("finished") == first.claim("running") == UNAVAILABLE
    eventually(lambda: first.gauge("semel_store_clock_step_seconds") > 8 * DAY)
    assert "leapt" in deployment.semel("recover").stdout

    # A server that has known no other time takes the first one's word.
    second = deployment.serve(reaper_rest=0.05)
    first.process.kill()
    assert second.claim("finished") == UNAVAILABLE
    assert "clock" in second.process.get("/readyz")[1]
    clock.set(0)
    eventually(lambda: second.claim("finished") == b"done")
    assert second.claim("running") == "IN_PROGRESS"
    second.complete("running", token)
    assert deployment.semel("recover").returncode == 0


def test_an_operator_can_accept_a_leap(clock, deployment):
    server = deployment.serve()
    server.finish("finished")
    clock.set(2 * DAY)
    assert server.claim("finished") == UNAVAILABLE
    eventually(lambda: server.gauge("semel_store_clock_step_seconds"))
    deployment.decide("--accept-clock")
    eventually(lambda: server.claim("finished") == "EXPIRED")


def test_time_goes_on_steadily_through_a_step_back_and_its_return(clock, deployment):
    first = deployment.serve()
    first.start("before", lease=1)
    clock.set(-9 * DAY)
    first.start("after", lease=1)
    for key in ("before", "after"):
        eventually(lambda key=key: first.claim(key) == "ACQUIRED")
    second = deployment.serve()
    second.finish("finished")
    second.start("running", lease=HOUR)
    assert "stepped back" in deployment.semel("doctor").stdout

    clock.set(0)
    for server in (first, second):
        assert (server.claim("finished"), server.claim("running")) == (b"done", "IN_PROGRESS")
        eventually(lambda server=server: server.gauge("semel_store_clock_step_seconds") == 0)
        server.assert_no_alarm()
