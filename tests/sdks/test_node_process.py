"""A Node process that blocks its event loop, exits, or has more results than it can keep."""

import json
import os
import shutil
import signal
import subprocess
import uuid

import pytest

import semel
from sdks.builds import SDKS, make
from tests.support.programs import program
from tests.support.waiting import eventually

pytestmark = [pytest.mark.extended, pytest.mark.timeout(600)]

# `pause` blocks the event loop until the test writes a line.
PRELUDE = """
const { Client } = require(process.env.PACKAGE);
const options = { operation: "charge", scope: "", key: process.env.KEY, payload: 1 };
options.onUnknown = "retry";
const say = (value) => require("node:fs").writeSync(1, JSON.stringify(value) + "\\n");
const pause = () => (say("paused"), require("node:fs").readSync(0, Buffer.alloc(1)));
"""


class Node:
    """A script whose calls go through a proxy that the test can cut."""

    def __init__(self, code, env):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        script = f"{PRELUDE}(async () => {{{code}}})();"
        self.process = subprocess.Popen(
            [program("node"), "-e", script], env=os.environ | env, text=True, **pipes
        )

    def hear(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def resume(self):
        print(file=self.process.stdin, flush=True)

    def end(self):
        """The exit status and the log."""
        log = self.process.communicate(timeout=120)[1]
        return self.process.returncode, log


@pytest.fixture
def key():
    return uuid.uuid4().hex


@pytest.fixture
def proxy(server, make_proxy):
    return make_proxy(server.address)


@pytest.fixture
def start(proxy, key, closing, request):
    make("typescript")

    def start(code, package=SDKS / "typescript/build/src"):
        node = Node(code, {"SEMEL_ADDRESS": proxy.address, "KEY": key, "PACKAGE": str(package)})
        closing(node.process)
        request.addfinalizer(node.process.kill)
        return node

    return start


@pytest.fixture
def record(server, closing, key):
    client = closing(semel.Client(server.address, timeout=60))
    return lambda: client.lookup(key, operation="charge")


def test_work_that_blocks_the_event_loop_keeps_its_lease(start, record):
    node = start("""
        say(await new Client().once({ ...options, leaseMs: 3000 }, (attempt) => {
          pause();
          return attempt.leaseLost;
        }));
    """)
    assert node.hear() == "paused"
    first = record().lease_expires_at
    eventually(lambda: (record().lease_expires_at - first).total_seconds() > 6, 60)
    assert record().state is semel.State.STARTED
    node.resume()
    assert node.hear() is False
    assert node.end() == (0, "")
    assert (record().state, record().attempt) == (semel.State.COMPLETED, 1)


# The caller stops waiting 2 s after its signal, so the exit has the whole recordTimeoutMs.
UNRECORDED = """
    const client = new Client({ recordTimeoutMs: %d });
    const caller = new AbortController();
    const work = () => (pause(), caller.abort(), "paid");
    await client.once({ ...options, signal: caller.signal }, work).catch((e) => say(e.unrecorded));
"""
EXITS = {
    "with nothing left to do": ("", 0),
    "by process.exit": ("process.exit(3);", 3),
    "on SIGTERM": ("setInterval(() => {}, 1000); process.kill(process.pid);", -signal.SIGTERM),
    "by its own handler": (
        """setInterval(() => {}, 1000);
        process.once("SIGTERM", () => process.exit(4)).kill(process.pid);""",
        4,
    ),
}


def finish_in_an_outage(node, proxy):
    assert node.hear() == "paused"
    proxy.cut()
    node.resume()
    assert node.hear() is True


@pytest.mark.parametrize("how", EXITS)
def test_an_exit_waits_for_a_result(start, proxy, record, how):
    code, status = EXITS[how]
    node = start(UNRECORDED % 100_000 + code)
    finish_in_an_outage(node, proxy)
    with pytest.raises(subprocess.TimeoutExpired):
        node.process.wait(2)
    proxy.heal()
    assert node.end() == (status, "")
    assert record().result.body == b'"paid"'


@pytest.mark.parametrize("how", EXITS)
def test_an_exit_tells_of_a_result_that_it_abandons(start, proxy, key, how):
    code, status = EXITS[how]
    node = start(UNRECORDED % 500 + code)
    finish_in_an_outage(node, proxy)
    ended, log = node.end()
    assert ended == status
    assert log.count("Abandoned the result of attempt 1") == 1
    assert key not in log


@pytest.fixture
def bundled(tmp_path):
    """A bundler leaves the module's code in place, and no file of its name."""
    package = shutil.copytree(SDKS / "typescript/build/src", tmp_path / "semel")
    (tmp_path / "node_modules").symlink_to(SDKS / "typescript/node_modules")
    (package / "keeper-thread.js").rename(package / "inlined.js")
    for module in package.glob("*.js"):
        module.write_text(module.read_text().replace('("./keeper-thread.js")', '("./inlined.js")'))
    return package


def test_with_no_file_for_its_thread_a_client_is_refused(start, bundled):
    status, log = start("new Client();", bundled).end()
    assert status == 1
    assert "mark semel as external" in log


def test_with_a_thread_that_cannot_start_it_warns_and_still_records(start, proxy, record, bundled):
    (bundled / "keeper-thread.js").write_text("throw new Error('no thread');")
    node = start(UNRECORDED % 500, bundled)
    finish_in_an_outage(node, proxy)
    proxy.heal()
    status, log = node.end()
    assert status == 0
    assert "thread is not running" in log
    assert record().result.body == b'"paid"'


def test_results_beyond_the_bound_are_dropped_and_the_rest_are_recorded(start, proxy):
    node = start("""
        const lines = [];
        const client = new Client({ recordTimeoutMs: 200, onWarning: (line) => lines.push(line) });
        const gates = [];
        const calls = Array.from({ length: 320 }, (_, i) =>
          client.once({ ...options, key: options.key + i, leaseMs: 600_000 }, async () => {
            await new Promise((open) => gates.push(open));
            return "x".repeat(1_040_000);
          }).catch((error) => error.unrecorded));
        const until = async (done) => {
          while (!done()) await new Promise((wake) => setTimeout(wake, 20));
        };
        await until(() => gates.length === calls.length);
        pause();
        for (const open of gates) open(), await new Promise(setImmediate);
        say([(await Promise.all(calls)).every((got) => got === true), client.unrecorded()]);
        await until(() => client.unrecorded().results === 0);
        say([lines.map((line) => line.split(" ")[0]), client.unrecorded().size]);
    """)
    assert node.hear() == "paused"
    proxy.cut()
    node.resume()
    all_unrecorded, counts = node.hear()
    assert all_unrecorded
    assert counts["size"] <= 64 << 20
    assert (counts["results"], counts["dropped"]) == (32, 288)
    proxy.heal()
    assert node.hear() == [["Dropped"] * 288, 0]
