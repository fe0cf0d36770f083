"""One payment whose result cannot be recorded yet, in each kind of process. See test_exits.py."""

import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path

import semel
from tests.support.waiting import eventually

client = semel.Client(record_timeout=0.1)


@client.idempotent("pay", key=str, scope="", on_unknown="hold")
def charge(key):
    print("working", flush=True)
    eventually(Path(os.environ["CUT_OFF"]).exists, 90)
    return "paid"


def pay():
    with suppress(semel.UnavailableError):
        charge(os.environ["KEY"])
    # The caller's wait was short, to keep the test quick. The exit's wait must not be.
    client._session().record_timeout = float(os.environ["EXIT_WAIT"])


def wsgi(environ, start_response):
    pay()
    start_response("204 No Content", [])
    return []


async def asgi(scope, receive, send):
    assert scope["type"] == "http", "like Django, this app has no lifespan"
    pay()
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


if broker := os.environ.get("BROKER"):
    from celery import Celery

    app = Celery(broker=broker)
    app.task(name="pay")(pay)

if __name__ == "__main__":
    if sys.argv[1] == "script":
        pay()
    else:
        client.lookup("the parent has used the client")
        child = multiprocessing.get_context(sys.argv[1]).Process(target=pay)
        child.start()
        child.join()
