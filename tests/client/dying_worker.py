"""Takes many payments to one step together, then signals itself. Run by test_crashes.py."""

import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg

import semel
from semel._transport.sender import Transport

STEPS = ["after claim", "mid-transaction", "before commit", "after commit", "before complete"]


def protected(client, reach=lambda step: None, lease=None):
    @client.idempotent("pay", key=lambda payment: payment, receipt="db", lease=lease, wait=1)
    def pay(db: psycopg.Connection, payment: str) -> int:
        row = db.execute("INSERT INTO ledger (payment) VALUES (%s) RETURNING id", [payment])
        reach("mid-transaction")
        return row.fetchone()[0]

    return pay


def main(address, url, fatal_step, signal_name, *payments):
    def die():
        signal.pthread_kill(threading.get_ident(), signal.Signals[signal_name])

    barrier = threading.Barrier(len(payments), action=die, timeout=100)
    passed = threading.local()

    def reach(step):
        if step == fatal_step and not getattr(passed, "once", False):
            passed.once = True
            barrier.wait()

    class Connection(psycopg.Connection):
        @contextmanager
        def transaction(self):
            reach("after claim")
            with super().transaction():
                yield
                reach("before commit")
            reach("after commit")

    def run(transport, call, run=Transport.run):
        if call.method == "complete":
            reach("before complete")
        run(transport, call)

    Transport.run = run
    pay = protected(semel.Client(address, timeout=60), reach, lease=0.5)

    def caller(payment):
        with Connection.connect(url) as db:
            return pay(db, payment)

    with ThreadPoolExecutor(len(payments)) as pool:
        print(json.dumps(dict(zip(payments, pool.map(caller, payments), strict=True))))


if __name__ == "__main__":
    main(*sys.argv[1:])
