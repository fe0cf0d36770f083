"""The metrics of a server's version, certificates, callers and stored bytes."""

import time
from contextlib import suppress

import pytest

import semel
from tests.ops.helpers import metric, new_key
from tests.support.certificates import Certificates
from tests.support.waiting import eventually

HOUR = 3600


def test_calls_count_by_caller_and_an_operators_name_adds_no_series(make_server, connect):
    server = make_server()
    api = connect(server)
    for operator in ("Ann", "Bob"):
        api.finish(operator)
        api.redact(key=operator, reason="Asked for", operator=operator)
    page = server.get("/metrics")[1].splitlines()
    assert [line for line in page if line.startswith("idempotency_calls_total")] == [
        'idempotency_calls_total{caller="anonymous",namespace="default"} 6.0'
    ]
    assert metric(server.ops_address, "semel_build_info", version=semel.__version__) == 1


@pytest.mark.parametrize("records", [40, 6000])
def test_stored_bytes_are_near_what_postgres_holds(
    records, postgres, database, make_server, connect
):
    server = make_server(database, config="[namespaces.default]\n[namespaces.empty]\n")
    api = connect(server)
    # The keys decide the sample, so these give the same one each time.
    keys = [f"order-{number}" for number in range(records)]
    for start in range(0, records, 500):
        api.finish_many(keys[start : start + 500])
    [(held,)] = postgres.sql("SELECT sum(length(body)) FROM semel_records", url=database)

    def stored(namespace):
        return metric(server.ops_address, "idempotency_stored_bytes", namespace=namespace)

    estimate = eventually(lambda: stored("default"))
    assert estimate == pytest.approx(held, rel=0 if records == 40 else 0.15)
    eventually(lambda: stored("empty") == 0)


def test_the_certificate_in_use_shows_its_expiry_and_a_refused_one_shows(make_server):
    authority = Certificates()
    pair = authority.issue("server", expired=True)
    server = make_server(flags=["--tls-cert", pair.cert, "--tls-key", pair.key])

    def after_a_handshake(name):
        with (
            semel.Client(server.address, tls_ca=authority.ca, timeout=1) as client,
            suppress(semel.UnavailableError),
        ):
            client.lookup(new_key())
        return metric(server.ops_address, name)

    def hours_left():
        name = "semel_certificate_expiry_timestamp_seconds"
        return round((metric(server.ops_address, name, file=str(pair.cert)) - time.time()) / HOUR)

    assert (hours_left(), metric(server.ops_address, "semel_certificates_refused")) == (-1, 0)
    pair.cert.write_text("half a file")
    eventually(lambda: after_a_handshake("semel_certificates_refused") == 1)
    assert hours_left() == -1
    authority.issue("server")
    eventually(lambda: after_a_handshake("semel_certificates_refused") == 0)
    assert hours_left() == 24
    assert str(pair.key) not in server.get("/metrics")[1]
