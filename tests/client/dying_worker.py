"""Takes many payments to one step together, then signals itself. Run by test_crashes.py."""

import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import semel
from semel.receipts._receipt import Receipt
from semel.receipts._transaction import FunctionTransaction
from tests.client import ledgers

STEPS = ["after claim", "mid-transaction", "before commit", "after commit", "before complete"]


def protected(client, ledger, reach=lambda step: None, lease=None):
    @client.idempotent(
        "pay", key=lambda payment: payment, scope="", receipt="db", lease=lease, wait=1
    )
    def pay(db, payment: str) -> int:
        row = ledger.execute(db, ledgers.insert(payment))
        reach("mid-transaction")
        return row

    def call(payment):
        with ledger.connect() as db:
            return pay(db, payment)

    return call


def main(address, library, url, fatal_step, signal_name, *payments):
    def die():
        signal.pthread_kill(threading.get_ident(), signal.Signals[signal_name])

    barrier = threading.Barrier(len(payments), action=die, timeout=100)
    passed = threading.local()

    def reach(step):
        if step == fatal_step and not getattr(passed, "once", False):
            passed.once = True
            barrier.wait()

    async def begin(transaction, begin=FunctionTransaction.begin):
        reach("after claim")
        return await begin(transaction)

    async def leave(transaction, error, leave=FunctionTransaction._leave):
        reach("before commit")
        await leave(transaction, error)
        reach("after commit")

    def complete(*args, complete=Receipt.complete, **options):
        reach("before complete")
        return complete(*args, **options)

    FunctionTransaction.begin, FunctionTransaction._leave = begin, leave
    Receipt.complete = complete
    ledger = getattr(ledgers, library)(url, address)
    with ledger.connect():  # Django sets itself up on one thread.
        pay = protected(semel.Client(address, timeout=60), ledger, reach, lease=0.5)
    with ThreadPoolExecutor(len(payments)) as pool:
        print(json.dumps(dict(zip(payments, pool.map(pay, payments), strict=True))))


if __name__ == "__main__":
    main(*sys.argv[1:])
