"""Pays for an order once, however often it is run. docs/tutorial.md walks through it.

python -m examples.pay ORDER CENTS [--crash]
"""

import argparse
import os
import signal
import sys

import semel
from examples import bank

client = semel.Client()


@client.idempotent("pay", key=lambda order: order, scope="", on_unknown="hold", ignore=["crash"])
def pay(order: str, cents: int, crash: bool) -> str:
    charge = bank.charge(order, cents)
    print("The bank took the money.", flush=True)
    if crash:
        os.kill(os.getpid(), signal.SIGKILL)
    return charge


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("order")
    parser.add_argument("cents", type=int)
    parser.add_argument("--crash", action="store_true", help="be killed just after the charge")
    given = parser.parse_args()
    try:
        print(f"{given.order} is paid by {pay(given.order, given.cents, given.crash)}")
    except semel.SemelError as error:
        sys.exit(f"{type(error).__name__}: {error}")
