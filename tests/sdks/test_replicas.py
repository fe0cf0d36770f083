"""Node and Go keep every result while one of two real servers freezes, drains or dies."""

import uuid

import pytest

from sdks.conformance.driver import Driver, command_for
from tests.support.waiting import eventually

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]

CALLS = 40
PATIENT = {"timeout_ms": 60_000, "record_timeout_ms": 60_000}
ONCE = {"operation": "charge", "scope": "", "payload": "1", "on_unknown": "hold"}


@pytest.mark.parametrize("language", ["typescript", "go"])
def test_work_under_way_is_recorded_by_the_other_replica(language, make_server, database, request):
    servers = [make_server(database), make_server(database)]
    driver = Driver(command_for(language))
    request.addfinalizer(driver.stop)
    env = {"SEMEL_ADDRESS": ",".join(server.address for server in servers)}
    driver.send({"call": "", "do": "open", "env": env} | PATIENT)

    def tell_all(keys, do, event, **fields):
        for key in keys:
            driver.send({"call": key, "do": do, "key": key, "value": f'"{key}"', **fields})
        events = [driver.receive(key, 120) for key in keys]
        assert [answer["event"] for answer in events] == [event] * CALLS, events
        return events

    first, second = servers
    for disturb, recover in [
        (first.terminate, lambda: (first.wait(), first.start())),
        (second.kill, second.start),
        (first.freeze, first.thaw),
    ]:
        keys = [uuid.uuid4().hex for _ in range(CALLS)]
        tell_all(keys, "once", "work", **ONCE)
        disturb()
        tell_all(keys, "return", "returned")
        replays = tell_all(keys, "once", "returned", **ONCE)
        assert [replay["value"] for replay in replays] == [f'"{key}"' for key in keys]
        recover()


def test_keepalive_drops_a_frozen_server_while_no_call_is_made(make_server, make_proxy, request):
    server, proxies = make_server(), {}
    for language in ("python", "typescript", "go"):
        proxy = proxies[language] = make_proxy(server.address)
        driver = Driver(command_for(language))
        request.addfinalizer(driver.stop)
        driver.send({"call": "", "do": "open", "env": {"SEMEL_ADDRESS": proxy.address}} | PATIENT)
        driver.send({"call": "1", "do": "once", "key": language} | ONCE)
        assert driver.receive("1", 120)["event"] == "work"
        driver.send({"call": "1", "do": "return", "value": "1"})
        assert driver.receive("1", 120)["event"] == "returned"
    assert not any(proxy.is_unused for proxy in proxies.values())
    server.freeze()
    request.addfinalizer(server.thaw)
    for language, proxy in proxies.items():
        eventually(
            lambda p=proxy: p.is_unused or p.connections > 1, 50, what=f"{language} to hang up"
        )
