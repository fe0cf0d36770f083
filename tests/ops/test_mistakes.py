"""Deployments that are set up wrongly, and commands as people really type them."""

import json
import signal

import psycopg
import pytest

from semel.v1 import admin_pb2, admin_pb2_grpc
from semel.v1 import idempotency_pb2 as pb
from semel_server.core.errors import ConfigError
from tests.ops.collector import Collector, attributes
from tests.ops.helpers import refusal, serve
from tests.support.patient import LAUNCHER
from tests.support.server import SemelServer
from tests.support.waiting import eventually

TRACED = [("traceparent", f"00-{'1' * 32}-{'2' * 16}-01")]


@pytest.fixture
def server(tmp_path, closing, monkeypatch):
    running = closing(serve(store=f"sqlite:///{tmp_path}/semel.db"))
    monkeypatch.setenv("SEMEL_ADDRESS", running.address)
    return running


@pytest.fixture
def failures(semel):
    """What `semel doctor` calls a failure, by check."""

    def run(url):
        findings = json.loads(semel("doctor", "--store", url, "--json").out)
        return {it["check"]: it["detail"] for it in findings if it["status"] == "failure"}

    return run


def test_a_late_result_overrules_a_finding_that_nothing_ran(server, connect):
    api = connect(server)
    token = api.hold("k")
    api.resolve(key="k", attempt=1, not_run=True, reason="no charge yet")
    assert refusal(api.complete, key="k", token=token).reason == "LEASE_LOST"
    assert api.claim(key="k", fingerprint="f").outcome == pb.OUTCOME_HELD
    assert not api.lookup(key="k").HasField("expires_at")
    api.resolve(key="k", attempt=1, result={"body": b"charged"}, reason="now there is one")
    assert api.claim(key="k", fingerprint="f").result.body == b"charged"


def test_every_command_takes_a_key_from_a_file_with_windows_line_ends(server, connect, semel):
    connect(server).hold("k", scope="s")
    finding = ["--attempt", "1", "--result", '"paid"', "--reason", "found"]
    for command in (["lookup"], ["resolve", *finding], ["redact", "--reason", "asked"]):
        done = semel(*command, "k\r", "--scope", "s\r")
        assert (done.status, done.err) == (0, "")
    assert connect(server).lookup(key="k", scope="s").result.omitted


def test_an_empty_config_flag_does_not_drop_the_callers(semel, tmp_path):
    """As in `--config "$FILE"`, with FILE unset."""
    done = semel("migrate", "--config", "", "--store", f"sqlite:///{tmp_path}/semel.db")
    assert done.status == 2
    assert done.err.startswith("semel: config: ")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_start_that_waits_for_postgres_can_be_stopped(postgres, database, request, number):
    server = SemelServer(database)
    request.addfinalizer(server.close)
    with psycopg.connect(database) as other_server:
        other_server.execute("SELECT pg_advisory_xact_lock(495622645100)")
        server.start(wait=False)
        waiting = (
            "SELECT 1 FROM pg_stat_activity"
            " WHERE wait_event = 'advisory' AND datname = current_database()"
        )
        eventually(lambda: postgres.sql(waiting, url=database))
        server.send_signal(number)
        assert server.wait(10) == 128 + number


def test_doctor_finds_a_primary_that_refuses_writes(postgres, database, failures):
    name = database.rpartition("/")[2]
    postgres.sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    assert "read-only" in failures(database)["connection"]


def test_doctor_counts_standbys_and_primaries(make_postgres, closing, failures):
    primary = make_postgres()
    standby = closing(primary.standby())
    both = primary.url().replace(primary.address, f"{primary.address},{standby.address}")
    twice = primary.url().replace(primary.address, f"{primary.address},{primary.address}")
    assert set(failures(both)) == set(failures(twice)) == {"fsync"}

    primary.sql("ALTER SYSTEM SET synchronous_standby_names = 'ANY 2 (*)'")
    primary.sql("SELECT pg_reload_conf()")
    eventually(lambda: primary.sql("SHOW synchronous_standby_names") == [("ANY 2 (*)",)])
    assert "2 needed, 1 connected" in failures(both)["standby"]

    standby.promote()
    assert "2 hosts" in failures(both)["primaries"]


def test_the_spans_of_repairs_name_their_key(closing, make_server, connect, semel):
    collector = closing(Collector())
    server = make_server(env=collector.env)
    connect(server).hold("k")
    api = connect(server, metadata=TRACED)
    api.resolve(key="k", attempt=1, result={}, reason="found")
    api.redact(key="k", reason="asked")
    server.stop()
    hashes = [attributes(span).get("semel.key_hash") for span in collector.spans()]
    assert hashes == [semel("hash", "k").out.strip()] * 2


def test_a_redact_whose_caller_has_left_is_still_logged(
    postgres, database, make_proxy, make_server, connect
):
    proxy = make_proxy(postgres.address)
    server = make_server(proxy.reroute(database), launcher=LAUNCHER)
    api = connect(server)
    api.finish("k", b"personal")
    proxy.delay(replies=0.5)
    request = admin_pb2.RedactRequest(key="k", reason="asked")
    call = admin_pb2_grpc.AdminServiceStub(api.channel).Redact.future(request)
    erased = "SELECT 1 FROM semel_records WHERE position('personal' IN body) = 0"
    eventually(lambda: postgres.sql(erased, url=database))
    call.cancel()
    eventually(lambda: "REDACTED" in server.log())
    proxy.heal()
    server.stop()
    assert server.log().count("REDACTED") == 1


@pytest.mark.parametrize(
    ("variable", "value", "warnings"),
    [("OTEL_BSP_MAX_QUEUE_SIZE", "100", 1), ("OTEL_TRACES_EXPORTER", "none", 0)],
)
def test_tracing_that_cannot_or_must_not_start_leaves_a_working_server(
    closing, make_server, connect, variable, value, warnings
):
    collector = closing(Collector())
    server = make_server(env={**collector.env, variable: value})
    connect(server, metadata=TRACED).finish("k")
    server.stop()
    assert (collector.spans(), len(server.events("tracing_off"))) == ([], warnings)


def test_a_role_without_its_grants_is_refused_at_the_start(postgres, database, semel, failures):
    """Such a server would be ready, and a rollout would replace every working one with it."""
    semel("migrate", "--store", database)
    postgres.sql(
        "CREATE ROLE half_granted LOGIN;"
        " GRANT SELECT, INSERT ON semel_migrations, semel_notes, semel_records TO half_granted",
        url=database,
    )
    url = database.replace("postgres@", "half_granted@")
    with pytest.raises(ConfigError, match="UPDATE on semel_records"), serve(store=url):
        pass
    assert "UPDATE on semel_records" in failures(url)["role"]


def test_doctor_says_that_a_redis_store_is_empty_and_leaves_it_so(make_redis, semel):
    redis = make_redis()
    assert "holds no store" in semel("doctor", "--store", redis.url).out
    assert redis.client.dbsize() == 0
    semel("migrate", "--store", redis.url)
    assert "holds no store" not in semel("doctor", "--store", redis.url).out


def test_doctor_takes_the_flags_that_it_checks(semel, certificates, tmp_path):
    store, files = f"sqlite:///{tmp_path}/semel.db", certificates.server
    exposed = ["doctor", "--store", store, "--listen", "0.0.0.0:50051"]  # nothing listens
    assert "tls: off" in semel(*exposed).out
    assert "key match" in semel(*exposed, "--tls-cert", files.cert, "--tls-key", files.key).out
