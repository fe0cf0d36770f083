"""The plain decorator, with its default wait, in a real Celery worker."""

import sys

import pytest

from tests.support.celery_results import app_on
from tests.support.daemon import Daemon
from tests.support.programs import ROOT
from tests.support.redis import Redis

pytestmark = pytest.mark.extended


class Worker(Daemon):
    def command(self):
        options = ["--concurrency=2", "--without-mingle", "--loglevel=info"]
        return [
            sys.executable,
            "-m",
            "celery",
            "-A",
            "tests.client.plain_tasks",
            "worker",
            *options,
        ]

    def ready(self):
        return " ready." in self.log()


@pytest.fixture(scope="module")
def run_task(service):
    with Redis() as broker, app_on(broker.url) as app:
        env = {"BROKER": broker.url, "SEMEL_ADDRESS": service.address, "PYTHONPATH": str(ROOT)}
        with Worker("celery", env):
            yield lambda name, order: app.send_task(name, [order]).get(timeout=100)


def test_a_task_that_is_redelivered_at_once_outwaits_its_killed_worker(run_task, client, key):
    assert run_task("ship", key) == run_task("ship", key) == 1
    assert client.lookup(key, operation="ship").attempt == 2


def test_a_retry_for_an_error_in_retry_on_runs_under_hold(run_task, key):
    assert run_task("charge", key) == run_task("charge", key) == 3
