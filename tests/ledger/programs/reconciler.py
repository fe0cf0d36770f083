"""Runs `client.reconciler` for each application that the arguments name."""

import asyncio
import os
import sys
from functools import partial

import psycopg

import semel
import semel.receipts
from tests.ledger.programs import shop
from tests.ledger.timings import RECONCILE_AFTER


def look_up(step: str, doubt: semel.Doubt, key: str = "-") -> str | None:
    effect = shop.call_provider(f"?{step}", f"{doubt.account}/{doubt.labels['order']}", key)
    return None if effect == "none" else effect


def find_charge(doubt: semel.Doubt) -> object:
    return look_up("charge", doubt) or semel.NOTHING_HAPPENED


def find_shipment(doubt: semel.Doubt) -> object:
    shipment = look_up("ship", doubt, doubt.downstream_key("ship"))
    return f"{look_up('charge', doubt)}+{shipment}" if shipment else semel.NOTHING_HAPPENED


def find_message(doubt: semel.Doubt) -> object:
    return True if look_up("nats", doubt) else semel.NOTHING_HAPPENED


async def main(apps: list[str]) -> None:
    finders = {}
    if "orders" in apps:
        import tests.ledger.programs.orders_app  # noqa: F401 - the reconciler runs its `after=`.

        connect = partial(psycopg.connect, os.environ["DATABASE_URL"])
        finders["orders"] = semel.receipts.find(connect)
    if "celery" in apps:
        finders |= {"charge": find_charge, "ship": find_shipment}
    if "nats" in apps:
        finders["nats"] = find_message
    client = semel.AsyncClient(**shop.TIMEOUTS)
    async with asyncio.TaskGroup() as tasks:
        for operation, find in finders.items():
            reconciler = client.reconciler(operation, find, older_than=RECONCILE_AFTER, interval=1)
            tasks.create_task(reconciler.run())
        print("ready", flush=True)


asyncio.run(main(sys.argv[1:]))
