"""Streams that the server or a proxy ends lose no call."""

import pytest

import semel
from semel_server.app.background import BackgroundServer
from semel_server.config import Config
from semel_server.config.model import CallerConfig
from semel_server.service.access import token_digest
from tests.client.test_connections import traffic
from tests.gateway.daemons import Nginx
from tests.support.patient import patient_timings
from tests.support.waiting import eventually


def callers(*tokens):
    digests = [token_digest(token) for token in tokens]
    return {"shop": CallerConfig(token_sha256=digests, namespaces=["default"], role="write")}


@pytest.fixture
def server(database):
    addresses = {"listen": "127.0.0.1:0", "ops_listen": "127.0.0.1:0"}
    config = Config(**addresses, store=database, callers=callers("old", "new"))
    with BackgroundServer(config, timings=patient_timings()) as server:
        yield server


def test_streams_that_reach_their_age_go_unseen(server, make_side, threads, key):
    streams, seen = server.server.streams, set()
    streams.longest_life = 0.1
    with traffic(make_side(server.address, token="new", timeout=60), threads, key) as more:
        eventually(lambda: more() or seen.update(list(streams._open)) or len(seen) > 3)


def test_a_revoked_token_is_refused_and_its_successor_finishes_the_work(server, threads, key):
    with (
        semel.Client(server.address, token="old", timeout=60) as old,
        semel.Client(server.address, token="new", timeout=60) as new,
    ):
        token = old.claim(key, scope="", fingerprint="f", lease=600).token
        refused, served = (threads.submit(c.lookup, key, wait=60) for c in (old, new))
        eventually(lambda: server.server.dispatcher.admission.parked == 2)
        server.server.streams._methods.access.replace(callers("new"))
        assert isinstance(refused.exception(), semel.AuthError)
        new.complete(key, token)
        assert served.result().state is semel.State.COMPLETED


@pytest.mark.extended
def test_nginx_ending_idle_streams_loses_no_call(server, closing, threads, key):
    changes = {"semel-1:50051": server.address, "semel-2:50051": server.address}
    changes["grpc_read_timeout 10m"] = "grpc_read_timeout 500ms"
    nginx = closing(Nginx("nginx-server.conf", changes))
    with semel.Client(nginx.address, token="new", timeout=60) as client:
        token = client.claim(key, scope="", fingerprint="f", lease=600).token
        waiter = threads.submit(client.claim, key, scope="", fingerprint="f", wait=60)
        eventually(lambda: nginx.log().count("timed out") > 1)
        client.complete(key, token, semel.Result(body=bytes(2**20)))
        assert len(waiter.result().result.body) == 2**20
        eventually(lambda: not len(server.server.streams))
        assert client.lookup(key).state is semel.State.COMPLETED
