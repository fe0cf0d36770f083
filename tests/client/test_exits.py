"""However a process is stopped in good order, it first waits for its unrecorded results."""

import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from celery import Celery

import semel
from semel._values.keys import key_hash
from tests.support.daemon import Daemon
from tests.support.ports import HOST, free_port
from tests.support.programs import ROOT
from tests.support.server import http_get
from tests.support.waiting import eventually

APP = "tests.client.exiting"
GUNICORN = f"gunicorn {APP}:wsgi --bind {{address}} --timeout 120 --graceful-timeout 120"
UVICORN = f"uvicorn {APP}:asgi --port {{port}}"
CELERY = f"celery -A {APP} worker -c 1 -l info --without-mingle --without-gossip"
# Each program's command, and whether it is stopped with SIGTERM.
PROGRAMS = {
    "script": (f"{APP} script", False),
    "forked child": (f"{APP} fork", False),
    "uvicorn": (UVICORN, True),
    "spawned child": (f"{APP} spawn", False),
    "uvicorn's workers": (f"{UVICORN} --workers 2 --timeout-worker-healthcheck 120", True),
    "uvicorn recycles": (f"{UVICORN} --limit-max-requests 1", False),
    "gunicorn": (GUNICORN, True),
    "gunicorn recycles": (f"{GUNICORN} --max-requests 1", False),
    "celery": (CELERY, True),
    "celery recycles": (f"{CELERY} --max-tasks-per-child 1", False),
}
QUICK = ("forked child", "uvicorn")


class Program(Daemon):
    def __init__(self, line, env):
        super().__init__("exiting", env)
        self.port = free_port()
        self.address = f"{HOST}:{self.port}"
        self.line = line.format(address=self.address, port=self.port)

    def command(self):
        return [sys.executable, "-m", *self.line.split()]

    def ready(self):
        if "corn" not in self.line:
            return True
        with suppress(OSError), socket.create_connection((HOST, self.port)):
            return True


@pytest.fixture
def stopping(service, make_proxy, make_redis, closing, threads, tmp_path, key):
    """Runs a program until it is on its way out with a result, while Semel is cut off."""

    def run(name, exit_wait):
        line, is_terminated = PROGRAMS[name]
        proxy, cut_off = make_proxy(service.address), tmp_path / "cut"
        env = {"SEMEL_ADDRESS": proxy.address, "KEY": key, "CUT_OFF": str(cut_off)}
        env |= {"EXIT_WAIT": str(exit_wait), "PYTHONPATH": str(ROOT)}
        if "celery" in line:
            env["BROKER"] = make_redis().url
            with Celery(broker=env["BROKER"]) as app:
                app.send_task("pay")
        program = closing(Program(line, env))
        if "corn" in line:
            threads.submit(http_get, program.address, "/")
        eventually(lambda: "working" in program.log(), 90)
        proxy.cut()
        cut_off.touch()
        eventually(lambda: "is being sent again" in program.log())
        if is_terminated:
            program.terminate()
        return program, proxy

    return run


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.extended) for n in PROGRAMS]
)
def test_an_exit_waits_until_semel_is_back(stopping, client, key, name):
    program, proxy = stopping(name, exit_wait=100)
    eventually(lambda: "waiting up to" in program.log())
    proxy.heal()
    assert eventually(lambda: client.lookup(key, operation="pay").result).json() == "paid"
    if "recycles" in name:
        program.terminate()
    program.wait()
    assert "abandoned" not in program.log()


def test_an_exit_names_the_result_that_it_abandons(stopping, key):
    program, _ = stopping("script", exit_wait=0.1)
    program.wait()
    (line,) = [line for line in program.log().splitlines() if "is abandoned" in line]
    assert key_hash(key) in line
    assert key not in program.log()


def test_a_program_that_never_reached_semel_has_nothing_to_wait_for():
    code = f"""if True:
        import semel
        client = semel.Client("{HOST}:{free_port()}", timeout=0.3, record_timeout=3600)
        client.claim("key", scope="", fingerprint="f")
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=90)
    assert semel.UnavailableError.__name__ in done.stderr
