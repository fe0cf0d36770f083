"""The Node and Go callers, built from the proto alone, against real servers."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

import semel
from tests.support.daemon import run
from tests.support.programs import ROOT, program
from tests.support.server import SemelServer
from tests.support.waiting import eventually

DEBIAN_GO_LIBRARIES = Path("/usr/share/gocode")
CONFIG = """
[namespaces.default]
[namespaces.brief]
lease = "2s"
"""
SPELLINGS = {
    "python": '{"amount": 100, "payee": "Zoë", "tags": [1.5, null]}',
    "node": '{"tags":[1.50,null],"payee":"Zo\\u00eb","amount":1e2}',
    "go": '{\n  "payee" : "Zo\\u00EB",\r\n  "amount" : 100.0,\t"tags" : [ 15e-1, null ]\n}\n',
}


@pytest.fixture(scope="module")
def callers(tmp_path_factory):
    """The command of each caller, built in a tree that has nothing of Semel but the protos."""
    tree = tmp_path_factory.mktemp("callers")
    built = shutil.ignore_patterns("node_modules", "gen")
    for name in ("protos", "examples/node", "examples/go"):
        shutil.copytree(ROOT / name, tree / name, ignore=built)
    for name in ("buf.yaml", "buf.gen.yaml"):
        shutil.copy(ROOT / name, tree)
    tools = [Path(program(name)).parent for name in ("node", "protoc-gen-go")]
    env = os.environ | {"PATH": os.pathsep.join([*map(str, tools), os.environ["PATH"]])}

    run(program("npm"), "ci", "--ignore-scripts", cwd=tree / "examples/node", env=env)
    run(program("buf"), "generate", cwd=tree, env=env)
    source = tree / "src/semel"
    shutil.move(tree / "examples/go", source)
    if (DEBIAN_GO_LIBRARIES / "src/google.golang.org/grpc").exists():
        env |= {"GO111MODULE": "off", "GOPATH": f"{tree}:{DEBIAN_GO_LIBRARIES}"}
    else:
        run(program("go"), "mod", "tidy", cwd=source, env=env)
    run(program("go"), "build", "-o", tree / "once", cwd=source, env=env | {"CGO_ENABLED": "0"})
    return {"node": [program("node"), tree / "examples/node/main.js"], "go": [tree / "once"]}


@pytest.fixture(scope="module")
def server(postgres, redis):
    with SemelServer(postgres.create_database(), redis.url, config=CONFIG) as server:
        yield server


@dataclass
class Answer:
    status: int
    body: bytes
    said: str


class Job:
    """One key, and a shell script as its work. The script counts its runs."""

    def __init__(self, caller, address, directory):
        self.key = uuid.uuid4().hex
        self.caller = caller
        self.env = {"SEMEL_ADDRESS": address}
        self.directory = directory
        self.processes = []
        (directory / "runs").touch()

    @property
    def runs(self):
        return len((self.directory / "runs").read_text())

    def command(self, script):
        return ["sh", "-c", f"printf x >> runs; {script}"]

    def start(self, script, payload="{}", caller=None):
        command = [*(caller or self.caller), self.key, payload, *self.command(script)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(command, cwd=self.directory, env=os.environ | self.env, **pipes)
        self.processes.append(process)
        return process

    def run(self, script, payload="{}"):
        return finish(self.start(script, payload))

    def start_held(self):
        """Start work that prints "done" once `release` is called."""
        process = self.start("until [ -e released ]; do sleep 0.05; done; printf done")
        eventually(lambda: self.runs, what="the work to start")
        return process

    def release(self):
        (self.directory / "released").touch()

    def close(self):
        self.release()
        for process in self.processes:
            process.kill()
            process.communicate()


def finish(process):
    body, said = process.communicate(timeout=120)
    return Answer(process.returncode, body, said.decode().strip())


@pytest.fixture(params=["node", "go"])
def job(request, callers, server, tmp_path):
    job = Job(callers[request.param], server.address, tmp_path)
    yield job
    job.close()


@pytest.mark.parametrize("round_", range(5))
def test_three_languages_race_for_one_key(round_, callers, server, tmp_path, make_proxy, closing):
    proxy = make_proxy(server.address)
    job = closing(contextlib.closing(Job(None, proxy.address, tmp_path)))
    work = "sleep 0.2; head -c 4096 /dev/urandom"

    def in_python():
        payload = SPELLINGS["python"]
        with (
            semel.Client(proxy.address, timeout=60) as client,
            client.once(None, job.key, json_payload=payload, on_unknown="hold", wait=30) as attempt,
        ):
            if attempt.replay is not None:
                return Answer(0, attempt.replay.body, "replayed")
            body = subprocess.check_output(job.command(work), cwd=tmp_path)
            attempt.complete(semel.Result(body=body))
            return Answer(0, body, "ran")

    # The proxy is the starting gun: nothing passes until all three have connected.
    proxy.stall()
    with ThreadPoolExecutor() as pool:
        others = [job.start(work, SPELLINGS[name], callers[name]) for name in ("node", "go")]
        python = pool.submit(in_python)
        eventually(lambda: proxy.connections >= 3)
        proxy.heal()
        answers = [python.result(), *map(finish, others)]

    assert sorted(answer.said for answer in answers) == ["ran", "replayed", "replayed"]
    assert job.runs == 1
    [body] = {answer.body for answer in answers}
    assert len(body) == 4096


def test_a_retry_replays_and_another_payload_is_refused(job):
    assert job.run("printf first") == Answer(0, b"first", "ran")
    assert job.run("printf second") == Answer(0, b"first", "replayed")
    assert job.run("true", '{"other": 1}') == Answer(1, b"", "OUTCOME_MISMATCH")
    assert job.runs == 1


NODE_PROGRAM = """
import { Semel } from "./semel.js";
const [address, key] = process.argv.slice(1);
const semel = new Semel(address);
const once = (names, result) =>
  semel.once({ key, jsonPayload: "{}", onUnknown: "ON_UNKNOWN_RETRY", ...names }, () => result);
const text = { body: '{"payee": "Zoë"}', headers: [{ name: "count", value: 1 }] };
const cases = [["text", text], ["nothing"], ["malformed", { body: {} }], [{ id: 1 }, text]];
for (const [scope, result] of cases) {
  for (const _ of [1, 2]) {
    await once({ scope }, result).then(
      ({ result, replayed }) => console.log(replayed, `${result.body}`),
      (error) => console.log(error.message.split(":")[0]),
    );
  }
}
semel.close();
"""


def test_node_takes_the_values_that_javascript_gives(callers, server):
    node, main = callers["node"]
    options = ["--input-type=module", "-e", NODE_PROGRAM, server.address, uuid.uuid4().hex]
    assert run(node, *options, cwd=main.parent).splitlines() == [
        'false {"payee": "Zoë"}',
        'true {"payee": "Zoë"}',
        "false ",
        "true ",
        "the work ran, but its result was not recorded",
        "true ",
        *["scope must be a string"] * 2,
    ]


def test_a_final_failure_replays(job):
    assert job.run("printf declined; exit 3") == Answer(3, b"declined", "ran")
    assert job.run("true") == Answer(3, b"declined", "replayed")


def test_a_retryable_failure_frees_the_key(job):
    assert job.run("exit 75").status == 1
    assert job.run("printf second") == Answer(0, b"second", "ran")


def test_an_unknown_outcome_holds_the_key(job):
    assert job.run("kill -9 $$").status == 1
    assert job.run("true") == Answer(1, b"", "OUTCOME_HELD")
    assert job.runs == 1


def test_a_result_too_large_to_store_still_finishes_the_key(job):
    assert len(job.run("head -c 5000000 /dev/zero").body) == 5_000_000
    assert job.run("true") == Answer(0, b"", "replayed\nthe output was not stored")


def test_the_lease_is_renewed_while_the_work_runs(job, server, closing):
    job.env["SEMEL_NAMESPACE"] = "brief"
    client = closing(semel.Client(server.address, namespace="brief"))
    owner = job.start_held()
    first = client.lookup(job.key).lease_expires_at
    eventually(lambda: client.lookup(job.key).updated_at > first, what="a Renew past the lease")
    job.release()
    assert finish(owner) == Answer(0, b"done", "ran")


def test_work_stops_when_its_key_is_taken_over(job, server, make_proxy, closing):
    proxy = make_proxy(server.address)
    job.env = {"SEMEL_ADDRESS": proxy.address, "SEMEL_NAMESPACE": "brief"}
    client = closing(semel.Client(server.address, namespace="brief"))
    owner = job.start_held()
    proxy.cut()
    taken = client.claim(job.key, json_payload="{}", on_unknown="reconcile", wait=30)
    assert taken.attempt == 2
    proxy.heal()
    assert finish(owner).status == 1


def test_a_complete_whose_reply_is_lost_is_sent_again(job, server, make_proxy, closing):
    proxy = make_proxy(server.address)
    job.env["SEMEL_ADDRESS"] = proxy.address
    client = closing(semel.Client(server.address))
    owner = job.start_held()
    proxy.drop_replies()
    job.release()
    eventually(lambda: client.lookup(job.key).state is semel.State.COMPLETED)
    assert owner.poll() is None
    proxy.heal()
    assert finish(owner) == Answer(0, b"done", "ran")


def test_a_grant_whose_reply_is_lost_is_given_again(job, server, make_proxy, closing):
    proxy = make_proxy(server.address)
    job.env["SEMEL_ADDRESS"] = proxy.address
    client = closing(semel.Client(server.address))
    # While the replies are late the Claim lands, and the cut then takes its answer.
    proxy.delay(replies=1)
    caller = job.start("printf done")
    eventually(lambda: client.lookup(job.key).attempt)
    proxy.drop_replies()
    eventually(lambda: proxy.dropped_bytes)
    proxy.heal()
    assert finish(caller) == Answer(0, b"done", "ran")
    assert client.lookup(job.key).attempt == 1


def test_tls_and_a_bearer_token(job, make_server, certificates):
    digest = hashlib.sha256(b"a-token").hexdigest()
    secured = make_server(
        config=f'callers.job = {{token_sha256 = "{digest}", namespaces = "*", role = "write"}}',
        flags=["--tls-cert", certificates.server.cert, "--tls-key", certificates.server.key],
    )
    job.env = {"SEMEL_ADDRESS": secured.address, "SEMEL_TLS_CA": str(certificates.ca)}
    job.env["NODE_NO_WARNINGS"] = "1"  # about an IP address as the TLS server name
    assert "UNAUTHENTICATED" in job.run("true").said
    job.env["SEMEL_TOKEN"] = "a-token"
    assert job.run("printf done") == Answer(0, b"done", "ran")
