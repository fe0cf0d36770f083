"""An API that takes orders, and the Celery tasks that charge and ship them.

A test lists in `kill:<order>` the points at which a process is to kill itself.
"""

import os
import signal
from typing import Annotated

import psycopg
import redis
from celery import Celery
from fastapi import Depends, FastAPI

import semel
import semel.celery
import semel.fastapi

board = redis.Redis.from_url(os.environ["CELERY_BROKER_URL"], decode_responses=True)
tasks, api = Celery("shop"), FastAPI()
client, async_client = semel.Client(timeout=60), semel.AsyncClient(timeout=60)


def reach(point, order):
    if board.srem(f"kill:{order}", point):
        os.kill(os.getpid(), signal.SIGKILL)


def protected_task(name):
    protect = semel.celery.idempotent(
        client, name, on_unknown="hold", countdown=0.2, labels=lambda order: {"order": order}
    )
    options = {"name": name, "acks_late": True, "reject_on_worker_lost": True}
    return lambda function: tasks.task(**options)(protect(function))


@protected_task("charge")
def charge(order: str) -> str:
    board.rpush(f"charges:{order}", semel.current().downstream_key("charge"))
    reach("after the charge", order)
    return "ch_1"


@protected_task("ship")
def ship(charge_id: str, order: str) -> None:
    board.rpush(f"shipments:{order}", charge_id)


def enqueue(order):
    reach("before the enqueue", order)
    if board.srem(f"kill:{order}", "broker down"):
        raise ConnectionError
    (charge.s(order) | ship.s(order)).delay()
    reach("after the enqueue", order)


def connect():
    return psycopg.connect(os.environ["DATABASE_URL"])


def connection():
    with connect() as db:
        yield db


Db = Annotated[psycopg.Connection, Depends(connection)]
OPTIONS = {"caller": lambda: "alice", "receipt": "db"}


@api.post("/orders/{order}", status_code=202)
@semel.fastapi.idempotent(
    async_client, "order", after=lambda result: enqueue(result.json()["order"]), **OPTIONS
)
def take_order(order: str, db: Db):
    db.execute("INSERT INTO ledger (payment) VALUES (%s)", [order])
    return {"order": order}


@api.post("/hasty-orders/{order}", status_code=202)
@semel.fastapi.idempotent(async_client, "hasty-order", **OPTIONS)
def take_order_and_enqueue(order: str, db: Db):
    db.execute("INSERT INTO ledger (payment) VALUES (%s)", [order])
    enqueue(order)
    return {"order": order}


def find_charge(doubt):
    charges = board.lrange(f"charges:{doubt.labels['order']}", 0, -1)
    return "ch_1" if doubt.downstream_key("charge") in charges else semel.NOTHING_HAPPENED


if __name__ == "__main__":
    import sys

    find = {"order": semel.receipts.find(connect), "charge": find_charge}[sys.argv[1]]
    print("ready", flush=True)
    client.reconciler(sys.argv[1], find, older_than=0, interval=0.2).run()
