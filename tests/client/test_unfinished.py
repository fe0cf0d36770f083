"""Lazy work is never done, and a wrapped error is judged by what it carries."""

import asyncio
import functools
import sqlite3
from concurrent.futures import Future
from contextlib import closing
from unittest.mock import MagicMock

import psycopg
import pytest
from celery.exceptions import Retry

import semel
from semel import State


class Declined(Exception):
    pass


class Refused(Exception):
    def __init__(self, *, host):  # Celery cannot pickle it, and swaps it for a stand-in.
        super().__init__(f"{host} refused")


def shipping(ran):
    ran.append("shipped")
    yield


async def sending(ran):
    ran.append("sent")


async def streaming(ran):
    ran.append("streamed")
    yield


LAZY = {
    "generator": shipping,
    "map": lambda ran: map(ran.append, ["mapped"]),
    "async generator": streaming,
    "coroutine": sending,
    "future": lambda ran: Future(),
    "list of generators": lambda ran: [shipping(ran)],
}
lazily = pytest.mark.parametrize("make", LAZY.values(), ids=LAZY)


@lazily
def test_a_function_that_returns_lazy_work_is_not_done(client, key, make):
    ran = []
    options = {"scope": "", "key": str, "on_unknown": "hold", "final_on": Exception}
    ship = client.idempotent("ship", **options)(lambda key: make(ran))
    with pytest.raises(TypeError, match="has not finished"):
        ship(key)
    assert (client.lookup(key, operation="ship").state, ran) == (State.UNKNOWN, [])


@lazily
async def test_async_work_that_returns_lazy_work_is_not_done(service, key, make):
    async def handler(key):
        return make([])

    options = {"scope": "", "key": str, "on_unknown": "hold"}
    async with semel.AsyncClient(service.address) as client:
        with pytest.raises(TypeError, match="has not finished"):
            await client.idempotent("ship", **options)(handler)(key)
        [delivery] = await client.consume("consume", [key], handler, **options)
        assert delivery.action == "redeliver"
        for operation in ("ship", "consume"):
            assert (await client.lookup(key, operation=operation)).held


@lazily
def test_a_lazy_handler_is_not_acknowledged(client, key, make):
    [delivery] = client.consume(
        "ship", [key], lambda _: make([]), key=str, scope="", on_unknown="retry"
    )
    assert (delivery.status, delivery.action) == ("failed", "redeliver")
    assert client.lookup(key, operation="ship").state is State.UNKNOWN


def test_a_generator_function_is_refused_before_any_claim(client):
    with pytest.raises(TypeError, match="generator"):
        client.consume(
            "ship", [], functools.partial(shipping), key=str, scope="", on_unknown="retry"
        )


def test_a_cursor_is_the_trace_of_finished_work(client, key):
    with closing(sqlite3.connect(":memory:")) as db:
        handler = lambda _: db.execute("CREATE TABLE shipped (id)")  # noqa: E731
        [delivery] = client.consume("ship", [key], handler, key=str, scope="", on_unknown="retry")
    assert delivery.status == "done"


def test_a_mock_is_not_lazy(client, key):
    [delivery] = client.consume("ship", [key], MagicMock(), key=str, scope="", on_unknown="retry")
    assert delivery.status == "done"


def test_lazy_work_commits_no_receipt(client, books, key, rows):
    @client.idempotent("pay", key=lambda: key, scope="", receipt="db", final_on=TypeError)
    def pay(db):
        db.execute("INSERT INTO ledger (payment) VALUES (%s)", [key])
        return shipping([])

    with psycopg.connect(books) as db, pytest.raises(TypeError, match="has not finished"):
        pay(db)
    assert (rows(), client.lookup(key, operation="pay").state) == ([], State.UNKNOWN)


async def test_a_final_error_that_leaves_a_task_group_is_stored(service, key):
    async def decline():
        raise Declined("no funds")

    async with semel.AsyncClient(service.address) as client:

        @client.idempotent("charge", key=str, scope="", on_unknown="retry", final_on=Declined)
        async def charge(key):
            async with asyncio.TaskGroup() as group:
                group.create_task(decline())

        with pytest.raises(ExceptionGroup):
            await charge(key)
        with pytest.raises(semel.StoredError, match="Declined: no funds"):
            await charge(key)


def group(*errors):
    return ExceptionGroup("tasks", errors)


def retried(error):
    """What `raise self.retry(exc=error)` raises, inside the handler of that error."""
    retry = Retry(exc=error)
    retry.__context__ = error
    return retry


@pytest.mark.parametrize(
    ("error", "options", "expected"),
    [
        (group(Declined(), group(Declined())), {}, "final"),
        (group(Declined(), KeyError()), {}, "unknown"),
        (group(Declined(), Refused(host="a")), {}, "unknown"),
        (group(Refused(host="a")), {}, "unknown"),
        (group(Refused(host="a")), {"final_on": Exception}, "unknown"),
        (group(Declined()), {"retry_on": Exception}, "final"),
        (group(KeyError()), {"retry_on": Exception}, "retryable"),
        (group(KeyError()), {"retry_on": ExceptionGroup}, "retryable"),
        (retried(Refused(host="a")), {}, "retryable"),
        (retried(Refused(host="a")), {"final_on": Exception}, "retryable"),
        (retried(Declined()), {}, "final"),
        (retried(KeyError()), {}, "unknown"),
        (retried(group(Declined())), {}, "final"),
        (Retry(), {}, "retryable"),
    ],
)
def test_every_helper_judges_a_wrapper_alike(client, key, error, options, expected):
    def work(_):
        raise error

    options = {
        "scope": "",
        "on_unknown": "hold",
        "retry_on": Refused,
        "final_on": Declined,
        **options,
    }
    with pytest.raises(type(error)):
        client.idempotent("function", key=str, **options)(work)(key)
    with pytest.raises(type(error)), client.once("block", key, payload=1, **options):
        work(key)
    client.consume("consumer", [key], work, key=str, **options)
    for operation in ("function", "block", "consumer"):
        record = client.lookup(key, operation=operation)
        assert ("final" if record.result else "unknown" if record.held else "retryable") == expected
