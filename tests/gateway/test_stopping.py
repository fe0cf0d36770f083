"""A gateway that is told to stop loses no answer in silence."""

import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing as closed

import psutil
import pytest

from semel._values.keys import key_hash
from tests.gateway.daemons import Listener
from tests.gateway.harness import (
    Customer,
    Service,
    gateway_on_a_thread,
    problem,
    replayed,
    response,
)
from tests.gateway.test_process import SHOP
from tests.support.gateway import GatewayProcess
from tests.support.ports import free_port
from tests.support.waiting import eventually

PAID = response(201, b"paid")


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


@pytest.fixture
def start_shop(closing, gate):
    """Its service answers once the gate opens."""

    def start_shop(*flags):
        service = closing(Service([gate, PAID]))
        return Customer(closing(GatewayProcess("--upstream", service.url, *SHOP, *flags)), service)

    return start_shop


def finish_during(outage, shop, gate, count):
    """Starts so many payments, begins the outage, and lets them finish. Returns their keys."""
    keys = [f"{shop.key}-{number}" for number in range(count)]
    with ThreadPoolExecutor(count) as pool:
        answers = [pool.submit(shop.post, key=key) for key in keys]
        eventually(lambda: shop.service.runs == count)
        outage()
        gate.set()
        assert [answer.result().text for answer in answers] == ["paid"] * count
    assert shop.metric("semel_gateway_unrecorded_results") == count
    assert shop.metric("semel_gateway_unrecorded_age_seconds") > 0
    return keys


def errors(gateway):
    return [line["detail"] for line in gateway.events("recording") if line["level"] == "error"]


def test_a_drain_waits_for_a_late_answer(grpc_addr, closing, gate, client):
    service = closing(Service([gate, PAID]))
    with gateway_on_a_thread(grpc_addr, upstream=service.url, upstream_timeout="1s") as gateway:
        shop = Customer(gateway)
        assert problem(shop.post()) == (504, "upstream-timeout")
        threading.Timer(2, gate.set).start()  # after the time that a drain gives to waiting clients
    assert client.lookup(shop.key, operation="shop", scope="ann").result.body == b"paid"


def test_an_exit_names_each_result_that_it_abandons(start_shop, gate, make_proxy, grpc_addr):
    network = make_proxy(grpc_addr)
    shop = start_shop("--address", network.address, "--record-timeout", "1s")
    keys = finish_during(network.cut, shop, gate, 3)
    assert shop.gateway.stop() == 1
    assert [sum(key_hash(key) in it for it in errors(shop.gateway)) for key in keys] == [1, 1, 1]
    assert "results that could not be recorded: 3" in shop.gateway.log()
    assert shop.key not in shop.gateway.log() and "shop:ann" not in shop.gateway.log()


@pytest.mark.extended
def test_results_outlast_a_deploy_while_postgres_is_down(
    start_shop, gate, make_postgres, make_server
):
    postgres = make_postgres()
    server = make_server(postgres.create_database())
    shop = start_shop("--address", server.address)
    keys = finish_during(postgres.stop, shop, gate, 20)
    shop.gateway.send_signal(signal.SIGTERM)
    eventually(lambda: "waiting up to" in shop.gateway.log())
    server.kill()  # Now only the gateway knows the results.
    postgres.start()
    server.start()
    assert (shop.gateway.wait(), errors(shop.gateway)) == (0, [])
    shop.gateway.start()
    assert (sum(replayed(shop.post(key=key)) for key in keys), shop.service.runs) == (20, 20)


@pytest.mark.extended
@pytest.mark.parametrize("store_returns", [True, False])
def test_an_embedded_server_outlasts_the_wait(start_shop, gate, store_returns):
    patience = "60s" if store_returns else "2s"
    shop = start_shop("--embedded", f"127.0.0.1:{free_port()}", "--record-timeout", patience)
    with closed(sqlite3.connect(shop.gateway.directory / "semel.db")) as other:
        [key] = finish_during(lambda: other.execute("BEGIN EXCLUSIVE"), shop, gate, 1)
        shop.gateway.send_signal(signal.SIGTERM)
        eventually(lambda: "waiting up to" in shop.gateway.log())
        if not store_returns:
            assert (shop.gateway.wait(), len(errors(shop.gateway))) == (1, 1)
            return
    assert shop.gateway.wait() == 0
    shop.gateway.start()
    assert replayed(shop.post(key=key))


@pytest.mark.extended
def test_sigterm_waits_for_a_late_answer_with_an_embedded_server(start_shop, gate):
    shop = start_shop("--embedded", f"127.0.0.1:{free_port()}", "--upstream-timeout", "1s")
    assert problem(shop.post()) == (504, "upstream-timeout")
    shop.gateway.send_signal(signal.SIGTERM)
    [draining] = eventually(lambda: shop.gateway.events("gateway_draining"))
    gate.set()
    assert (draining["late_answers_due"], shop.gateway.wait()) == (1, 0)
    assert [line["status"] for line in shop.gateway.events("late_answer")] == [201]
    shop.gateway.start()
    assert (shop.post().text, shop.service.runs) == ("paid", 1)


SHIPPING = """
import os, pathlib, signal, time
here = pathlib.Path(__file__).parent
stop = signal.getsignal(signal.SIGTERM)
signal.signal(signal.SIGTERM, lambda *args: (stop(*args), (here / "stopping").touch()))

def app(environ, start_response):
    with (here / "shipped").open("a") as shipped:
        print(environ["PATH_INFO"], file=shipped)
    if environ["PATH_INFO"] == "/die":
        os._exit(1)
    while not (here / "go").exists():
        time.sleep(0.01)
    start_response("201 Created", [])
    return [b"shipped"]
"""


@pytest.mark.extended
def test_a_reset_from_gunicorn_does_not_show_that_nothing_ran(closing, tmp_path, grpc_addr):
    """A queued request that is never read, and one that acts and dies, look the same."""
    (tmp_path / "shipping.py").write_text(SHIPPING)
    command = [sys.executable, "-m", "gunicorn", "--chdir", tmp_path, "shipping:app", "-b"]
    gunicorn = closing(Listener("gunicorn", lambda port: [*command, f"127.0.0.1:{port}"]))
    flags = ("--upstream", gunicorn.address, *SHOP, "--address", grpc_addr)
    shop, shipped = Customer(closing(GatewayProcess(*flags))), tmp_path / "shipped"

    def post(path):
        return shop.post(path, key=shop.key + path, content=b"x" * 20_000)

    def calls():
        sockets = psutil.Process(shop.gateway.pid).net_connections()
        return sum(it.status == "ESTABLISHED" and it.raddr.port == gunicorn.port for it in sockets)

    died = post("/die")
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(post, "/running")
        eventually(lambda: "/running" in shipped.read_text())
        queued = pool.submit(post, "/queued")
        eventually(lambda: calls() == 2)
        gunicorn.send_signal(signal.SIGTERM)
        eventually(lambda: (tmp_path / "stopping").exists())
        (tmp_path / "go").touch()
    assert (running.result().text, shipped.read_text().split()) == ("shipped", ["/die", "/running"])
    assert problem(died) == problem(queued.result()) == (502, "upstream-failed")
    assert problem(post("/die")) == problem(post("/queued")) == (409, "held")
    lines = eventually(
        lambda: shop.gateway.events("request")[4:] and shop.gateway.events("request")
    )
    assert [line["cause"] for line in lines if line["status"] == 502] == ["ClientOSError"] * 2
