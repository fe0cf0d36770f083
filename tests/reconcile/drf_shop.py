"""A DRF view with `after=`. It prints what `after=` saw, at each step that its test checks."""

import json
import os
import sqlite3
import sys
from contextlib import closing

import django
from django.conf import settings

DATABASE, ATOMIC_REQUESTS = sys.argv[1], sys.argv[2] == "True"
ENGINE = "django.db.backends.sqlite3"
settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    DATABASES={"default": {"ENGINE": ENGINE, "NAME": DATABASE, "ATOMIC_REQUESTS": ATOMIC_REQUESTS}},
    REST_FRAMEWORK={"DEFAULT_AUTHENTICATION_CLASSES": [], "UNAUTHENTICATED_USER": None},
)
django.setup()

# ruff: noqa: E402
from django.db import connection
from django.test import Client
from django.urls import path
from rest_framework.decorators import api_view
from rest_framework.response import Response

import semel
from semel.drf import idempotent
from tests.client.ledgers import insert
from tests.support.waiting import eventually

client, operation = semel.Client(timeout=60), os.environ["OPERATION"]
enqueued, outages = [], [ConnectionError()]


def enqueue(result):
    if outages:
        raise outages.pop()
    with closing(sqlite3.connect(DATABASE)) as worker:
        enqueued.append(
            [result.json(), worker.execute("SELECT count(*) FROM ledger").fetchone()[0]]
        )


@api_view(["POST"])
@idempotent(client, operation, caller=lambda _: "alice", receipt="default", after=enqueue)
def order(request):
    return Response(connection.cursor().execute(insert("order")).fetchall()[0][0], status=202)


urlpatterns = [path("orders", order)]


def post(key):
    headers = {"Idempotency-Key": key} if key else {}
    return Client(raise_request_exception=False).post("/orders", headers=headers).status_code


def state(key):
    return client.lookup(key, operation=operation, scope="alice", wait=30).state.name


post("lost")
steps = [state("lost")]
reconciler = client.reconciler(operation, semel.receipts.find(connection), older_than=0)
steps += [reconciler.run_once().happened, post("lost"), post("next"), state("next"), post(None)]
eventually(lambda: len(enqueued) == 3)
print(json.dumps([steps, enqueued]))
