"""The fixture for users, run as they would run it."""

import subprocess
import sys

SUITE = """
from datetime import timedelta

import pytest
import semel

client = semel.Client("127.0.0.1:1", namespace="shop", tls_ca="not-here.pem")
async_client = semel.AsyncClient("127.0.0.1:1", namespace="shop")
runs = []

@client.idempotent("charge", key=lambda order: order, scope="", on_unknown="hold")
def charge(order: str) -> int:
    runs.append(order)
    return len(runs)

@async_client.idempotent("charge", key=lambda order: order, scope="", on_unknown="hold")
async def async_charge(order: str) -> int:
    return -1

@pytest.fixture(autouse=True)
def clear():
    runs.clear()

@pytest.mark.parametrize("again", range(2))
def test_each_test_starts_empty(semel_sandbox, again):
    import asyncio
    assert charge("a") == charge("a") == asyncio.run(async_charge("a")) == len(runs) == 1

def test_the_clock_moves(semel_sandbox):
    semel_sandbox.configure("shop", retention="72h")
    semel_sandbox.configure("shop", tombstone="1d")
    charge("a")
    semel_sandbox.advance(timedelta(hours=71))
    assert charge("a") == 1
    semel_sandbox.advance(timedelta(hours=2))
    with pytest.raises(semel.ExpiredError):
        charge("a")
    semel_sandbox.advance(timedelta(days=1))
    assert charge("a") == 2

def test_leases_lapse(semel_sandbox):
    client.claim("a", scope="", fingerprint="f")
    semel_sandbox.advance(31)
    assert client.claim("a", scope="", fingerprint="f").previous_unknown

def test_an_unknown_outcome(semel_sandbox):
    with semel_sandbox.lose_results(), pytest.raises(semel.UnavailableError) as caught:
        charge("a")
    assert caught.value.value == 1
    with pytest.raises(semel.OutcomeUnknownError):
        charge("a")

def test_an_outage(semel_sandbox):
    with semel_sandbox.outage(), pytest.raises(semel.UnavailableError):
        charge("a")
    assert (runs.copy(), charge("a")) == ([], 1)

def test_the_real_settings_come_back():
    with pytest.raises(semel.InvalidArgumentError, match="not-here"):
        charge("a")
"""


def test_a_users_suite_passes(tmp_path):
    (tmp_path / "test_shop.py").write_text(SUITE)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "7 passed" in done.stdout, done.stdout + done.stderr


def test_the_plugin_imports_nothing_until_it_is_used():
    code = "import sys, semel_server.testing.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"grpc", "semel", "pydantic", "psycopg", "redis"} & set(loaded)
