"""Tiny runs of the benchmark, without the peers. Nothing here depends on speed."""

import asyncio
import json
import subprocess
import sys

import pytest

from benchmarks import turns
from benchmarks.drivers import Driver
from benchmarks.fill import filled
from benchmarks.rows import Load, Setup
from benchmarks.worker import Worker
from semel_server.loadgen import Ledger
from tests.support.programs import ROOT


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.extended
def test_semels_rows_and_the_scenario(tmp_path):
    names = ["first", "threads", "processes-4", "replay", "batch", "unary", "lone-sync"]
    names += ["middleware", "gateway", "gateway-grpc", "gateway-lone", "scale", "lone-1ms"]
    done = benchmarks(
        *(
            "--rows",
            ", ".join([*names, "release", "scenario"]),
            "--systems",
            "semel,gateway,grpc_gateway,empty,bare,pgbench",
        ),
        *("--no-sweep", "--rounds", 1, "--seconds", 0.2, "--records", 1000),
        *("--rate", 200, "--scenario-seconds", 3, "--output", tmp_path),
    )
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    rows = {row["name"]: row for row in results["rows"]}
    assert list(rows) == names
    assert all(line["medians"]["calls"] > 0 for row in rows.values() for line in row["lines"])
    assert {"cpu_caller", "cpu_server", "cpu_postgres", "cpu_redis"} < set(
        rows["first"]["lines"][0]["medians"]
    )
    assert "added_ms" in rows["lone-1ms"]["lines"][0]["medians"]
    assert [len(rows[name]["verdicts"]) for name in ("batch", "middleware", "scale")] == [1, 1, 2]

    assert [it["title"] for it in results["comparisons"] if it["ratio"] > 0] == list(turns.LOADS)

    scenario = results["scenario"]
    assert scenario["without"]["duplicates"] == scenario["without"]["retries"] > 0
    assert scenario["protected"]["retries"] > 0
    assert scenario["protected"]["duplicates"] == scenario["protected"]["wrong_results"] == 0
    assert scenario["finished_retries"] > 0
    assert (tmp_path / "results.md").read_text() in done.stdout
    assert "<svg" in (tmp_path / "chart.svg").read_text()


def test_a_filled_table_has_its_rows_and_indexes_back():
    with filled(500) as postgres:
        postgres.start()
        counts = "SELECT count(DISTINCT id), min(length(body)) > 256 FROM semel_records"
        assert postgres.sql(counts) == [(500, True)]
        indexes = postgres.sql("SELECT indexname FROM pg_indexes WHERE tablename = 'semel_records'")
        assert {("semel_records_pkey",), ("semel_records_reap_at",)} <= set(indexes)
        assert postgres.sql("SHOW wal_level") == [("replica",)]


def test_a_system_that_runs_retries_again_is_not_measured():
    ledger = Ledger(256)
    with asyncio.Runner() as runner:
        worker = Worker(runner, Driver(lambda: ledger.work(ledger.pick()[0])), ledger)
        with pytest.raises(RuntimeError, match="1 keys led to 50 runs"):
            worker.verify()


def test_an_unknown_row_is_refused_with_the_choices():
    done = benchmarks("--rows", "frist")
    assert done.returncode == 2
    assert "'frist' is not one of first, threads" in done.stderr


@pytest.mark.extended
def test_each_variant_of_the_server_is_what_it_claims_to_be():
    load = Load(Setup("semel"), "tasks", callers=2)
    rates = turns.block(list(turns.VARIANTS), [load], 1, 0.1)[load]
    assert {name for name, [rate] in rates.items() if rate > 0} == set(turns.VARIANTS)
