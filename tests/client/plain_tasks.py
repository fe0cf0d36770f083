"""Celery tasks under the plain decorator, for test_task_queue.py."""

import os
import signal

import redis
from celery import Celery

import semel

app = Celery(broker=os.environ["BROKER"], backend=os.environ["BROKER"])
client = semel.Client()
tally = redis.Redis.from_url(os.environ["BROKER"])


class Refused(Exception):
    pass


# The lease is longer than the ten seconds for which a duplicate waits at the least.
@app.task(name="ship", acks_late=True, reject_on_worker_lost=True)
@client.idempotent("ship", key=lambda order: order, scope="", on_unknown="retry", lease=14)
def ship(order: str) -> int:
    if tally.incr(f"started {order}") == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return tally.incr(f"shipped {order}")


@app.task(name="charge", bind=True)
@client.idempotent("charge", key=lambda order: order, scope="", on_unknown="hold", retry_on=Refused)
def charge(self, order: str) -> int:
    try:
        if (tries := tally.incr(f"tried {order}")) < 3:
            raise Refused
    except Refused as error:
        raise self.retry(exc=error, countdown=0) from None
    return tries
