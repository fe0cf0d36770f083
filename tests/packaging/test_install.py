"""Installed copies, run outside the checkout."""

import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

import semel
from semel_server.rpc.core_memory import THRESHOLD
from tests.support.daemon import run
from tests.support.programs import ROOT, program
from tests.support.release import FIRST

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINNED = ["--constraint", ROOT / "constraints.txt"]

CLAIM_AND_REPLAY = """
import sys, uuid
import semel

assert semel.__file__.startswith(sys.prefix), semel.__file__
client = semel.Client(sys.argv[1])

@client.idempotent("charge", key=lambda order: order, scope="", on_unknown="hold")
def charge(order: str) -> str:
    print("charged")
    return uuid.uuid4().hex

assert charge("order-1") == charge("order-1")
try:
    semel.Client(sys.argv[1], namespace="typo").lookup("order-1")
except semel.SemelError as error:
    print(error.reason)
"""


def install(directory, *arguments):
    """Make an environment with only these packages, and return its bin directory."""
    run(sys.executable, "-m", "venv", "--without-pip", directory)
    python = directory / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *arguments)
    return python.parent


def floors(requirements):
    """Turn each `name>=version` into `name==version`."""
    assert all(">=" in str(Requirement(line).specifier) for line in requirements)
    return [line.replace(">=", "==", 1) for line in requirements]


def assert_claims_and_replays(installed, server):
    printed = run(installed / "python", "-I", "-c", CLAIM_AND_REPLAY, server.address, cwd=installed)
    assert printed.split() == ["charged", "UNKNOWN_NAMESPACE"]


@pytest.mark.parametrize("source", ["wheel", "git", "wheel at its floors"])
def test_an_installed_server_serves_on_each_store(
    source, wheel, repository, tmp_path, make_server, database, redis
):
    extras = PROJECT["optional-dependencies"]
    needed = PROJECT["dependencies"] + extras["server-imports"] + extras["server"][1:]
    oldest = floors({Requirement(line).name: line for line in needed}.values())
    arguments = {
        "wheel": [*PINNED, f"{wheel}[server]"],
        # Older versions of pip refuse a git URL with no host.
        "git": [*PINNED, f"semel[server] @ git+file://localhost{repository}"],
        "wheel at its floors": [*oldest, f"{wheel}[server]"],
    }
    installed = install(tmp_path, *arguments[source])
    launcher = [installed / "semel"]
    assert_claims_and_replays(installed, make_server(launcher=launcher))
    assert_claims_and_replays(installed, make_server(database, redis.url, launcher=launcher))
    assert run(*launcher, "--version") == f"semel {semel.__version__}\n"
    # `memory_limit` works through this setting, which an older gRPC does not have.
    [core] = tmp_path.rglob("cygrpc.*.so")
    assert THRESHOLD.lower().encode() in core.read_bytes().lower()


def test_pip_upgrades_the_first_release(wheel, tmp_path, make_server):
    first = tmp_path / "first.tar.gz"
    run(program("git"), "archive", "--prefix=semel/", "--output", first, FIRST.commit, cwd=ROOT)
    installed = install(tmp_path / "venv", *PINNED, first)
    show = [installed / "python", "-I", "-c"]
    show.append("import importlib.metadata as m; print(m.version('semel'))")
    assert run(*show).strip() == FIRST.version
    install(tmp_path / "venv", *PINNED, "--upgrade", wheel)
    assert run(*show).strip() == semel.__version__
    assert_claims_and_replays(installed, make_server())


def test_the_client_alone_works_at_its_floors(wheel, tmp_path, make_server):
    installed = install(tmp_path, *floors(PROJECT["dependencies"]), wheel)
    drivers = "psycopg", "redis", "pydantic", "typer", "uvloop"
    found = f"import importlib.util as u; print([m for m in {drivers} if u.find_spec(m)])"
    assert run(installed / "python", "-I", "-c", found).strip() == "[]"
    assert_claims_and_replays(installed, make_server())

    serve = subprocess.run([installed / "semel", "serve"], capture_output=True, text=True)
    assert serve.returncode != 0
    assert "`server` extra" in serve.stderr
    assert "Traceback" not in serve.stderr
