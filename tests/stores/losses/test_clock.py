"""The clock of a real store steps under running servers."""

from types import SimpleNamespace

import pytest

from tests.service.core.harness import DAY, HOUR
from tests.stores.losses.deployment import TIMINGS, UNAVAILABLE
from tests.support import patient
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


@pytest.mark.parametrize("absence", ["frozen", "not started"])
def test_a_server_that_missed_a_step_back_and_its_return_expires_nothing(
    absence, clock, deployment
):
    witness = deployment.serve()
    witness.finish("finished")
    witness.start("running", lease=HOUR)
    if absence == "frozen":
        late = deployment.serve()
        late.process.freeze()
    clock.set(-9 * DAY)
    eventually(lambda: witness.gauge("semel_store_clock_step_seconds") < -8 * DAY)
    witness.process.kill()
    clock.set(0)
    if absence == "frozen":
        late.process.thaw()
    else:
        late = deployment.serve()

    assert eventually(lambda: {late.claim("finished")} - {UNAVAILABLE}) == {b"done"}
    assert eventually(lambda: {late.claim("running")} - {UNAVAILABLE}) == {"IN_PROGRESS"}
    eventually(lambda: "stepped back" not in deployment.semel("doctor").stdout)


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_a_leap_of_a_clock_that_server_and_store_share_loses_nothing(
    store, stepping, clock, tmp_path, deploy
):
    machine = SimpleNamespace(as_user=[])
    clock.give_to(machine)
    launcher = (*machine.as_user, *patient.launcher(**TIMINGS, reaper_rest=0.05))
    url = f"sqlite:///{tmp_path}/semel.db" if store == "sqlite" else stepping[0].create_database()
    deployment = deploy(url)
    server = deployment.serve(launcher=launcher)
    server.finish("finished")
    server.start("running", lease=HOUR)

    def assert_nothing_is_lost(step):
        eventually(lambda: abs(server.gauge("semel_store_clock_step_seconds") - step) < HOUR)
        # A whole lease, so the reaper has had its turns, and time is seen to go on.
        server.start(f"short {step}", lease=1)
        eventually(lambda: server.claim(f"short {step}") == "ACQUIRED")
        eventually(lambda: server.claim("finished") == b"done")
        eventually(lambda: server.claim("running") == "IN_PROGRESS")

    clock.set(9 * DAY)
    assert_nothing_is_lost(9 * DAY)
    assert "leapt ahead" in deployment.semel("recover").stdout
    assert "before exporting" in deployment.semel("export", "--store", url).stderr
    server.process.kill()
    server = deployment.serve(launcher=launcher)
    assert_nothing_is_lost(9 * DAY + 1)
    clock.set(0)
    assert_nothing_is_lost(0)
