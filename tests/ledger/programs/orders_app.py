"""An order's row commits with a receipt, and `after=` then has Celery charge it and ship it."""

import asyncio
import random
from typing import Annotated

from fastapi import Depends, FastAPI
from psycopg import AsyncConnection

import semel
from semel.fastapi import idempotent
from tests.ledger.programs import celery_app, shop
from tests.ledger.programs.fastapi_app import Order, account, client, connection, lifespan
from tests.ledger.programs.taps import names

app = FastAPI(lifespan=lifespan)


async def maybe_linger() -> None:
    """Waits while the provider is stalled, so that kills strike between every two steps."""
    if random.random() < 0.5:
        await shop.acall_provider("?row", "-")


async def enqueue(result: semel.Result) -> None:
    work = semel.current()
    order = dict(zip(("account", "order"), names(work.scope, work.key)[0].split("/"), strict=True))
    chain = celery_app.charge.s(**order) | celery_app.ship.s(**order)
    await maybe_linger()
    await asyncio.to_thread(chain.delay)
    await maybe_linger()


@app.post("/payments", status_code=201)
@idempotent(client, "orders", caller=account, receipt="db", after=enqueue, required=True)
async def place(
    order: Order,
    payer: Annotated[str, Depends(account)],
    db: Annotated[AsyncConnection, Depends(connection)],
) -> str:
    payment = f"{payer}/{order.order}"
    with shop.noted():
        rows = await db.execute("INSERT INTO payments (name) VALUES (%s) RETURNING id", [payment])
        [(row,)] = await rows.fetchall()
        await maybe_linger()
        return f"row_{row}"
