"""Node and Go keep every result while one of two real servers freezes, drains or dies."""

import uuid

import pytest

from sdks.conformance.driver import Driver, command_for

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]

CALLS = 40


@pytest.mark.parametrize("language", ["typescript", "go"])
def test_work_under_way_is_recorded_by_the_other_replica(language, make_server, database, request):
    servers = [make_server(database), make_server(database)]
    driver = Driver(command_for(language))
    request.addfinalizer(driver.stop)
    env = {"SEMEL_ADDRESS": ",".join(server.address for server in servers)}
    driver.send(
        {"call": "", "do": "open", "env": env, "timeout_ms": 60_000, "record_timeout_ms": 60_000}
    )

    def tell_all(keys, do, event, **fields):
        for key in keys:
            driver.send({"call": key, "do": do, "key": key, "value": f'"{key}"', **fields})
        events = [driver.receive(key, 120) for key in keys]
        assert [answer["event"] for answer in events] == [event] * CALLS, events
        return events

    once = {"operation": "charge", "scope": "", "payload": "1", "on_unknown": "hold"}
    first, second = servers
    for disturb, recover in [
        (first.terminate, lambda: (first.wait(), first.start())),
        (second.kill, second.start),
        (first.freeze, first.thaw),
    ]:
        keys = [uuid.uuid4().hex for _ in range(CALLS)]
        tell_all(keys, "once", "work", **once)
        disturb()
        tell_all(keys, "return", "returned")
        replays = tell_all(keys, "once", "returned", **once)
        assert [replay["value"] for replay in replays] == [f'"{key}"' for key in keys]
        recover()
