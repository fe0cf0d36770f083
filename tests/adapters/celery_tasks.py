"""The worker's module: the how-to's task, and others that a test steers through the broker."""

import os
import uuid

import redis

import semel
import semel.celery
from tests.support.snippets import run_snippet

board = redis.Redis.from_url(os.environ["CELERY_BROKER_URL"], socket_timeout=None)


class CardDeclined(Exception):
    pass


def note_run(name, pause):
    """A run that pauses goes on when the test pushes to `go:<name>`."""
    board.rpush(f"runs:{name}", os.getpid())
    if pause:
        board.blpop([f"go:{name}"])
    return uuid.uuid4().hex


class Provider:
    def charge(self, order_id, cents, idempotency_key):
        board.sadd(f"charges:{order_id}", idempotency_key)
        note_run(order_id, pause=cents == 1 and semel.current().attempt == 1)
        if cents < 0:
            raise CardDeclined("no funds")
        return idempotency_key


names = {"__name__": "shop", "provider": Provider(), "CardDeclined": CardDeclined}
app = run_snippet("celery", 0, **names)["app"]
client = semel.Client(os.environ["PROXY"], timeout=2, record_timeout=2)
patient = semel.Client(timeout=60)
OPTIONS = {"on_unknown": "hold", "lease": 600, "countdown": 0.2}


@app.task(name="slow", max_retries=0)
@semel.celery.idempotent(patient, "slow", key=lambda name: name, scope="", **OPTIONS)
def slow(name):
    return note_run(name, pause=True)


@app.task(name="proxied", max_retries=0)
@semel.celery.idempotent(client, "proxied", **OPTIONS | {"on_unknown": "retry", "lease": 2})
def proxied(name, pause):
    return note_run(name, pause)


@app.task(name="misconfigured")
@semel.celery.idempotent(semel.Client(namespace="absent"), "misconfigured", **OPTIONS)
def misconfigured(): ...


@app.task(name="flaky", bind=True, autoretry_for=[TimeoutError], default_retry_delay=0)
@semel.celery.idempotent(patient, "flaky", retry_on=(ConnectionError, TimeoutError), **OPTIONS)
def flaky(self, name):
    note_run(name, pause=False)
    if self.request.retries == 0:
        raise self.retry(exc=ConnectionError())
    if self.request.retries == 1:
        raise TimeoutError
    return self.request.retries


def task(name, **options):
    def decorate(function):
        protected = semel.celery.idempotent(patient, name, **OPTIONS | options)(function)
        return app.task(name=name, bind=True, shared=False)(protected)

    return decorate


@task("step")
def step(self, _previous, name):
    return f"{name} {note_run(name, pause=False)}"


@task("polling")
def polling(self, name):
    note_run(name, pause=False)
    if self.request.retries == 0:
        raise self.retry(countdown=0)
    return "ready"


@task("timing_out")
def timing_out(self, name):
    try:
        note_run(name, pause=False)
        raise TimeoutError
    except TimeoutError:
        raise self.retry(countdown=0) from None


@task("replacing")
def replacing(self, name, left):
    note_run(f"{name}-{left}", pause=False)
    return self.replace(replacing.s(name, left - 1)) if left else "last"


@task("failing")
def failing(self, name):
    note_run(name, pause=False)
    raise TimeoutError
