"""A Celery app whose client has made calls before the worker forks."""

import os
import uuid

from celery import Celery

import semel

app = Celery(broker=os.environ["BROKER"], backend=os.environ["BROKER"])
client = semel.Client()
client.lookup("used in the parent")


@app.task(name="charge")
@client.idempotent("celery", key=lambda key: key, scope="", on_unknown="hold")
def charge(key: str) -> list:
    return [uuid.uuid4().hex, os.getpid()]
