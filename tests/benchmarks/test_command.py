"""`semel bench` against real servers."""

import hashlib
import json
import os
import subprocess
import sys

import pytest

import semel
from tests.support.server import SemelServer
from tests.support.waiting import eventually

TOKEN = "a-token-for-the-load-test"
CONFIG = f"""
[namespaces.load]
[callers.tester]
token_sha256 = "{hashlib.sha256(TOKEN.encode()).hexdigest()}"
namespaces = ["load"]
role = "write"
"""


@pytest.fixture(scope="module")
def server(postgres, redis, certificates):
    flags = ["--tls-cert", certificates.server.cert, "--tls-key", certificates.server.key]
    with SemelServer(postgres.create_database(), redis.url, config=CONFIG, flags=flags) as server:
        yield server


@pytest.fixture
def bench(server, certificates):
    def run(*arguments, token=TOKEN):
        settings = {"SEMEL_TOKEN": token, "SEMEL_TLS_CA": str(certificates.ca)}
        command = [sys.executable, "-m", "semel_server", "bench", "--address", server.address]
        command += ["--namespace", "load", "--seconds", "0.3", *map(str, arguments)]
        return subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True, check=False
        )

    return run


def test_each_key_runs_once_and_each_run_has_its_own_scope(bench):
    reports = []
    for share in ("50%", "0"):
        done = bench("--json", "--retries", share)
        assert done.returncode == 0, done.stderr
        assert "stay until the namespace's retention ends" in done.stderr
        reports.append(json.loads(done.stdout))
    for report in reports:
        assert report["runs"] == report["keys"] > 0
        assert (report["duplicate_runs"], report["wrong_results"], report["errors"]) == (0, 0, {})
        assert report["latency_ms"]["p50"] <= report["latency_ms"]["p99"]
        assert report["scope"].startswith("semel-bench:")
    mixed, fresh = reports
    assert mixed["keys"] < mixed["calls"]
    assert fresh["keys"] == fresh["calls"] + 1  # The call that connects is not timed.
    assert mixed["scope"] != fresh["scope"]


def test_the_largest_result_is_stored_and_replayed(bench):
    done = bench("--result-size", semel.limits.RESULT_BYTES, "--callers", 2, "--retries", "100%")
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines()]
    assert ["Keys", "1"] in lines
    assert ["Duplicate", "runs", "0"] in lines


def test_a_wrong_token_stops_it_before_the_load(bench):
    done = bench(token="wrong")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("semel: ")
    assert "token" in done.stderr


@pytest.mark.parametrize(
    ("option", "value"),
    [("--retries", "20"), ("--retries", "some"), ("--seconds", "nan"), ("--callers", "0")],
)
def test_bad_options_are_named(bench, option, value):
    done = bench(option, value)
    assert done.returncode == 2
    assert option in done.stderr


def test_a_store_that_loses_records_is_reported(make_server, postgres, database):
    address = make_server(database).address
    command = [sys.executable, "-m", "semel_server", "bench", "--address", address, "--json"]
    command += ["--seconds", "5", "--retries", "1", "--callers", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        lose = "DELETE FROM semel_records WHERE NOT open RETURNING id"
        eventually(lambda: postgres.sql(lose, url=database), what="a finished record")
        report = json.loads(process.communicate()[0])
    assert process.returncode == 1
    assert report["duplicate_runs"] == 1
    assert report["wrong_results"] > 0
