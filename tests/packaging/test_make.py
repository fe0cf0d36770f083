"""The commands that a newcomer types, in a fresh clone."""

import os
import re
import subprocess
import sys

import pytest

import semel
from tests.support.daemon import run
from tests.support.programs import program
from tests.support.server import SemelServer

# Without what `make test ARGS=…` hands down to the commands that it runs.
ENV = {k: v for k, v in os.environ.items() if k not in ("ARGS", "MAKEFLAGS", "MAKELEVEL")}


@pytest.fixture(scope="module")
def clone(repository, tmp_path_factory):
    path = tmp_path_factory.mktemp("clone")
    run(program("git"), "clone", repository, path)
    return path


def make(clone, *arguments):
    return [program("make"), "-C", clone, f"PYTHON={sys.executable}", *arguments]


class MakeServe(SemelServer):
    def __init__(self, clone):
        super().__init__()
        self.clone = clone

    def command(self):
        flags = f"ARGS=--listen {self.address} --ops-listen {self.ops_address}"
        return make(self.clone, "serve", flags)


def test_make_demo_shows_the_charges_with_and_without_semel(clone):
    without, with_semel = run(*make(clone, "demo"), env=ENV).split("With Semel")
    requests_charges_answers = re.compile(r"order-\d +\$\S+ +(\d+) +(\d+) +\$\S+ +(\d+)")
    assert requests_charges_answers.findall(without) == [("10", "10", "10")] * 3
    assert requests_charges_answers.findall(with_semel) == [("10", "1", "1")] * 3


def test_make_serve_keeps_results_across_a_restart(clone, closing):
    server = closing(MakeServe(clone))
    client = closing(semel.Client(server.address))
    grant = client.claim("order-1", scope="", fingerprint="f")
    client.complete("order-1", grant.token, semel.Result(body=b"paid"))

    server.restart()
    assert client.claim("order-1", scope="", fingerprint="f").result.body == b"paid"
    assert not (clone / ".venv/bin/pytest").exists()
    assert run(program("git"), "-C", clone, "status", "--porcelain") == ""


def test_the_drift_check_fails_until_the_code_is_generated_again(clone):
    proto = clone / "protos/semel/v1/idempotency.proto"
    proto.write_text(proto.read_text() + "message Drift {}\n")
    try:
        check = make(clone, "check-generated")
        stale = subprocess.run(check, env=ENV, capture_output=True, text=True)
        assert stale.returncode != 0
        assert "make generate" in stale.stderr
        run(*make(clone, "generate"), env=ENV)
        run(*check, env=ENV)
    finally:
        run(program("git"), "-C", clone, "checkout", ".")
