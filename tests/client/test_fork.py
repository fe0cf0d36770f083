import subprocess
import sys
from pathlib import Path

import pytest

import semel
from tests.support.celery_results import app_on
from tests.support.daemon import Daemon
from tests.support.programs import ROOT


class CeleryWorker(Daemon):
    def command(self):
        # Each child is replaced after two tasks, so the parent goes on forking.
        pool = ["--pool=prefork", "--concurrency=2", "--max-tasks-per-child=2", "--without-mingle"]
        return [
            sys.executable,
            "-m",
            "celery",
            "-A",
            "tests.client.celery_app",
            "worker",
            "-l",
            "info",
            *pool,
        ]

    def ready(self):
        return " ready." in self.log()


@pytest.mark.parametrize("state", ["unused", "used", "busy"])
def test_both_clients_work_in_parent_and_child(service, key, state):
    script = Path(__file__).with_name("forking.py")
    subprocess.run([sys.executable, script, service.address, key, state], check=True, timeout=200)


def test_celery_prefork_runs_each_key_once(service, make_redis, closing, key):
    broker = make_redis().url
    env = {"BROKER": broker, "SEMEL_ADDRESS": service.address, "PYTHONPATH": str(ROOT)}
    worker = closing(CeleryWorker("celery", env))
    with app_on(broker) as app:
        tasks = [app.send_task("charge", [f"{key}-{n // 3}"]) for n in range(9)]
        results = [tuple(task.get(timeout=120)) for task in tasks]
    assert [len(set(results[at : at + 3])) for at in (0, 3, 6)] == [1, 1, 1]
    assert len(set(results)) == 3
    assert worker.pid not in {pid for _, pid in results}


def test_an_ending_still_goes_out_when_the_process_exits(service, key):
    code = f"""if True:
        import asyncio, semel
        client = semel.AsyncClient({service.address!r})
        @client.idempotent("exit", key=str, scope="", on_unknown="hold")
        async def charge(key):
            asyncio.current_task().cancel()
        asyncio.run(charge({key!r}))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert "CancelledError" in done.stderr
    with semel.Client(service.address) as client:
        assert client.lookup(key, operation="exit").state is semel.State.COMPLETED


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_process_exits_with_an_attempt_left_open(service, key):
    run(f"""if True:
        import semel
        client = semel.Client({service.address!r})
        def rows():
            with client.once("export", {key!r}, scope="", payload=1, on_unknown="hold"):
                yield 1
        unfinished = rows()
        next(unfinished)
    """)


@pytest.mark.parametrize("ending", ["sys.exit()", "raise OSError"])
def test_a_child_that_exits_leaves_its_parents_key_alone(service, key, ending):
    printed = run(f"""if True:
        import os, sys, semel
        client = semel.Client({service.address!r})
        @client.idempotent("export", key=str, scope="", on_unknown="retry")
        def export(key):
            if os.fork() == 0:
                {ending}
            os.wait()
            print(client.lookup(key, operation="export").state.name)
        export({key!r})
    """)
    assert printed == "STARTED\n"
