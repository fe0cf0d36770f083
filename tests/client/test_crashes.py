"""1,000 payments with receipts. The worker of each is killed or paused at one step."""

import json
import os
import signal
import subprocess
import sys

import psycopg
import pytest

import semel
from tests.client import dying_worker
from tests.support.postgres import Postgres
from tests.support.waiting import eventually

PAYMENTS_EACH = 100


@pytest.fixture(scope="module")
def bank():
    with Postgres(settings={"max_connections": "300"}) as server:
        with psycopg.connect(server.url()) as db:
            db.execute("CREATE TABLE ledger (id serial PRIMARY KEY, payment text NOT NULL)")
            semel.receipts.create_table(db)
        yield server


@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("step", dying_worker.STEPS)
def test_one_row_each_and_every_caller_gets_it(
    bank, service, client, key, threads, request, step, signal_name
):
    payments = [f"{key}-{number}" for number in range(PAYMENTS_EACH)]
    command = [sys.executable, dying_worker.__file__, service.address, bank.url(), step]
    worker = subprocess.Popen([*command, signal_name, *payments], stdout=subprocess.PIPE)
    request.addfinalizer(lambda: (worker.kill(), worker.communicate()))
    status = os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT).si_status
    assert status == signal.Signals[signal_name]

    def ledger():
        return bank.sql("SELECT payment, id FROM ledger WHERE payment = ANY(%s)", [payments])

    assert len(ledger()) == (PAYMENTS_EACH if step in ("after commit", "before complete") else 0)
    pay = dying_worker.protected(client)

    def retry(payment):
        with psycopg.connect(bank.url()) as db:
            return eventually(lambda: pay(db, payment), ignoring=semel.InProgressError)

    answers = threads.map(retry, payments)
    if (step, signal_name) == ("before commit", "SIGSTOP"):
        # The paused transactions hold their receipts, so the successors wait for them.
        eventually(lambda: client.lookup(payments[0], operation="pay").attempt == 2)
    else:
        answers = list(answers)
    worker.send_signal(signal.SIGCONT)
    answered = dict(zip(payments, answers, strict=True))
    if signal_name == "SIGSTOP":
        assert json.loads(worker.stdout.read()) == answered
    assert sorted(ledger()) == sorted(answered.items())
    stored = {payment: client.lookup(payment, operation="pay").result for payment in payments}
    assert {payment: result.json() for payment, result in stored.items()} == answered
