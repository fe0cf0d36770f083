"""TLS, tokens, lost replies and replicas that restart or freeze."""

import hashlib
import itertools
import threading
from contextlib import contextmanager

import pytest

import semel
from semel import Outcome, State
from tests.support import release
from tests.support.certificates import Certificates
from tests.support.ports import free_port
from tests.support.server import SemelServer
from tests.support.waiting import eventually

TOKEN = "a-token-for-these-tests"


@pytest.fixture(scope="module")
def guarded(certificates):
    config = f"""
        [callers.checkout]
        token_sha256 = ["{hashlib.sha256(TOKEN.encode()).hexdigest()}"]
        namespaces = ["default"]
        role = "write"
    """
    flags = ["--tls-cert", certificates.server.cert, "--tls-key", certificates.server.key]
    with SemelServer(config=config, flags=[*flags, "--tls-client-ca", certificates.ca]) as server:
        yield server


@pytest.fixture
def credentials(certificates):
    pair = certificates.client
    return {"token": TOKEN, "tls_ca": certificates.ca, "tls_cert": pair.cert, "tls_key": pair.key}


def test_mutual_tls_and_a_token_from_the_environment(
    make_side, guarded, credentials, key, monkeypatch
):
    for name, value in credentials.items():
        monkeypatch.setenv(f"SEMEL_{name.upper()}", f"{value}\n")
    assert (
        make_side(guarded.address).claim(key, scope="", fingerprint="f").outcome is Outcome.ACQUIRED
    )


def test_wrong_credentials_are_refused(make_side, guarded, credentials, key):
    with pytest.raises(semel.AuthError):
        make_side(guarded.address, **credentials | {"token": "another"}).lookup(key)
    for change in (
        {"tls_cert": None, "tls_key": None},
        {"tls_ca": Certificates().ca},
        {"tls_ca": None, "tls": True},
    ):
        with pytest.raises(semel.UnavailableError):
            make_side(guarded.address, timeout=0.3, **credentials | change).lookup(key)
    assert make_side(guarded.address, **credentials).lookup(key).state is State.ABSENT


def test_nothing_listening_names_the_address(make_side, key):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(semel.UnavailableError, match=address):
        make_side(address, timeout=0.5).claim(key, scope="", fingerprint="f")


@pytest.mark.extended
def test_a_server_without_streams_must_be_upgraded_first(make_server, key):
    server = make_server(launcher=release.FIRST.launcher())
    upgrade_first = pytest.raises(semel.SemelError, match="upgrade the servers first")
    with semel.Client(server.address) as client, upgrade_first as caught:
        client.lookup(key)
    assert not isinstance(caught.value, semel.UnavailableError)


def test_a_claim_whose_reply_is_lost_gets_its_grant(make_side, make_proxy, service, key, threads):
    proxy = make_proxy(service.address)
    side, direct = make_side(proxy.address, timeout=30), make_side(service.address)
    side.lookup(key)
    proxy.drop_replies()
    claim = threads.submit(side.claim, key, scope="", fingerprint="f")
    eventually(lambda: direct.lookup(key).state is State.STARTED)
    proxy.heal()
    assert (claim.result().outcome, claim.result().attempt) == (Outcome.ACQUIRED, 1)


@contextmanager
def traffic(side, threads, key):
    """Calls from eight threads, none of which may fail or run twice. Yields a wait for more."""
    runs, numbers, stop = [], itertools.count(), threading.Event()

    @side.idempotent("count", key=lambda number: number, scope=key, on_unknown="hold")
    def count(number: int) -> int:
        runs.append(number)
        return number

    def caller():
        while not stop.is_set():
            number = next(numbers)
            assert count(number) == count(number) == number

    def more():
        goal = len(runs) + 100
        eventually(lambda: len(runs) > goal or any(each.done() for each in callers))

    callers = [threads.submit(caller) for _ in range(8)]
    try:
        more()
        yield more
    finally:
        stop.set()
    for each in callers:
        each.result()
    assert len(runs) == len(set(runs))


@pytest.mark.parametrize("host", ["127.0.0.1", "dns:///localhost"])
def test_replicas_restart_and_freeze_unseen(make_side, make_server, database, threads, key, host):
    replicas = [make_server(database), make_server(database)]
    side = make_side([replica.address.replace("127.0.0.1", host) for replica in replicas])
    with traffic(side, threads, key) as more:
        replicas[0].freeze()
        more()
        replicas[0].thaw()
        for replica in reversed(replicas):
            replica.stop()
            more()
            replica.start()
        replicas[1].kill()
        more()
