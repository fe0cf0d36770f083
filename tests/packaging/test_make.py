"""The commands that a newcomer types, in a fresh clone."""

import contextlib
import json
import re
import shlex
import subprocess
import sys

import semel
from tests.gateway.daemons import Listener
from tests.packaging.clone import make
from tests.support.daemon import run
from tests.support.gateway import GatewayProcess
from tests.support.ports import HOST, free_port
from tests.support.programs import program
from tests.support.server import SemelServer
from tests.support.waiting import eventually


class MakeServe(SemelServer):
    def __init__(self, clone):
        super().__init__()
        self.clone = clone

    def command(self):
        flags = f"ARGS=--listen {self.address} --ops-listen {self.ops_address}"
        return make(self.clone, "serve", flags)


class MakeGateway(GatewayProcess):
    """The README's command, with free ports in place of its own."""

    def __init__(self, clone, words, upstream):
        super().__init__()
        _, target, flags = words
        ports = f"--listen {self.address} --ops-listen {self.ops_address}"
        flags = (
            f"{flags.replace('127.0.0.1:3000', upstream)} {ports} --embedded {HOST}:{free_port()}"
        )
        self._command = make(clone, target, flags)

    def command(self):
        return self._command


def test_the_readmes_first_command_installs_all_it_needs_and_protects_a_service(clone, closing):
    blocks = re.findall(r"```sh\n(.*?)```", (clone / "README.md").read_text(), re.DOTALL)
    first, curl = (shlex.split(block.replace("\\\n", "")) for block in blocks[:2])
    assert (first[:2], curl[0]) == (["make", "gateway"], "curl")
    script = clone / "examples/plain_shop.py"
    shop = closing(Listener("shop", lambda port: [sys.executable, script, f"{HOST}:{port}"]))
    gateway = closing(contextlib.closing(MakeGateway(clone, first, shop.address)))
    gateway.start(wait=False)
    eventually(lambda: gateway.ready() or not gateway.running, 900, what="the installation")
    gateway.wait_until_ready()

    words = [word.replace("127.0.0.1:8080", gateway.address) for word in curl[1:]]
    answers = [run(program("curl"), "--noproxy", HOST, *words) for _ in range(2)]
    assert [json.loads(answer.splitlines()[-1]) for answer in answers] == [{"charge": 1}] * 2
    assert ["idempotent-replayed: true" in answer.lower() for answer in answers] == [False, True]


def test_make_demo_shows_the_charges_with_and_without_semel(clone):
    without, with_semel = run(*make(clone, "demo")).split("With Semel")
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
        stale = subprocess.run(check, capture_output=True, text=True)
        assert stale.returncode != 0
        assert "make generate" in stale.stderr
        run(*make(clone, "generate"))
        run(*check)
    finally:
        run(program("git"), "-C", clone, "checkout", ".")
