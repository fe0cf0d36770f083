"""Asks the bank about each payment in doubt, and tells Semel. docs/tutorial.md walks through it.

python -m examples.settle
"""

import semel
from examples import bank
from examples.pay import client


def find(doubt: semel.Doubt) -> object:
    charge = bank.find(doubt.key)
    print(f"The bank has {charge or 'no charge'} for {doubt.key}.")
    return semel.NOTHING_HAPPENED if charge is None else charge


if __name__ == "__main__":
    print(client.reconciler("pay", find, older_than=0).run_once())
