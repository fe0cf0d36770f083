"""Payments with receipts, on each database. The worker of each is killed or paused at one step."""

import json
import os
import signal
import subprocess
import sys

import pytest

import semel
from tests.client import dying_worker
from tests.client.ledgers import AlchemySession, Django, Psycopg, committed
from tests.support.programs import ROOT
from tests.support.waiting import eventually

# The library, the database, and how many payments are at the step together. SQLite has one writer.
SETUPS = [
    pytest.param(Psycopg, "books", 100),
    *(
        pytest.param(kind, database, payments, marks=pytest.mark.extended)
        for kind in (AlchemySession, Django)
        for database, payments in (("mysql_books", 20), ("sqlite_books", 1))
    ),
]


@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("step", dying_worker.STEPS)
@pytest.mark.parametrize(("kind", "database", "count"), SETUPS)
def test_one_row_each_and_every_caller_gets_it(
    service, client, key, threads, request, kind, database, count, step, signal_name
):
    url = request.getfixturevalue(database)
    payments = [f"{key}-{number}" for number in range(count)]
    command = [sys.executable, "-m", dying_worker.__name__, service.address, kind.__name__, url]
    worker = subprocess.Popen(
        [*command, step, signal_name, *payments], stdout=subprocess.PIPE, cwd=ROOT
    )
    request.addfinalizer(lambda: (worker.kill(), worker.communicate()))
    status = os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT).si_status
    assert status == signal.Signals[signal_name]

    def ledger():
        return committed(url, f"SELECT payment, id FROM ledger WHERE payment LIKE '{key}-%'")

    assert len(ledger()) == (count if step in ("after commit", "before complete") else 0)
    with kind(url, None).connect():
        pay = dying_worker.protected(client, kind(url, None))

    def retry(payment):
        return eventually(lambda: pay(payment), ignoring=semel.InProgressError)

    answers = threads.map(retry, payments)
    locks_receipt = step == "before commit" or (step, count) == ("mid-transaction", 1)
    if locks_receipt and signal_name == "SIGSTOP":
        # The paused transactions hold their receipts, or all of SQLite, so the successors wait.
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
