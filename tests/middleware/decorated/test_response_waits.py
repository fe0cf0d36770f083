"""When the response of a route with a receipt waits for its Complete."""

import asyncio
from typing import Annotated

import psycopg
import pytest
from fastapi import Depends, HTTPException

import semel
from semel import State
from semel.fastapi import idempotent
from tests.middleware.apps import PATIENT, replayed
from tests.middleware.decorated.handles import dependency
from tests.middleware.decorated.routes import current_user


@pytest.fixture
async def route(app, database, make_proxy, grpc_addr):
    """Adds a route that closes its cart. Semel is slow from the moment that the route has run."""
    with psycopg.connect(database) as db:
        semel.receipts.create_table(db)
    proxy, runs = make_proxy(grpc_addr), []

    def add(*, checks_cart=False, **options):
        def cart():
            if runs and checks_cart:
                raise HTTPException(404, "no open cart")

        @app.post("/pay", status_code=201, dependencies=[Depends(cart)])
        @idempotent(slow, "pay", caller=current_user, receipt="db", timings=PATIENT, **options)
        def pay(db: Annotated[object, Depends(dependency("psycopg", database))]):
            runs.append(1)
            proxy.stall() if options else proxy.delay(requests=0.2)
            return len(runs)

        return proxy

    async with semel.AsyncClient(proxy.address, timeout=60) as slow:
        yield add


def state(client, key):
    return client.lookup(key, operation="pay", scope="ann").state


async def test_the_response_waits_if_a_retry_would_not(route, post, client, key):
    route()
    assert (await post()).status_code == 201
    assert state(client, key) is State.COMPLETED


@pytest.mark.parametrize("checks_cart", [False, True])
async def test_the_response_leaves_first_if_retries_wait(route, post, client, key, checks_cart):
    proxy = route(wait=60, checks_cart=checks_cart)
    first = await asyncio.wait_for(post(), PATIENT.recording * 0.9)
    assert (first.status_code, state(client, key)) == (201, State.STARTED)
    retry = asyncio.create_task(post())
    proxy.heal()
    again = await retry
    assert (again.status_code, again.content, replayed(again)) == (201, first.content, True)
