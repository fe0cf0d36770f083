"""A row that commits with a receipt, and a charge that the provider knows by its downstream key."""

import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Header
from psycopg import AsyncConnection
from psycopg_pool import AsyncConnectionPool
from pydantic import BaseModel

import semel
from semel.fastapi import idempotent
from tests.ledger.programs import shop

client = semel.AsyncClient(**shop.TIMEOUTS)
pool = AsyncConnectionPool(os.environ["DATABASE_URL"], min_size=2, max_size=16, open=False)


@asynccontextmanager
async def lifespan(app):
    async with pool:
        yield


app = FastAPI(lifespan=lifespan)


async def account(x_account: Annotated[str, Header()]) -> str:
    return x_account


async def connection():
    async with pool.connection() as db:
        yield db


class Order(BaseModel):
    order: str


@app.post("/payments", status_code=201)
@idempotent(client, "fastapi", caller=account, receipt="db", required=True)
async def pay(
    order: Order,
    payer: Annotated[str, Depends(account)],
    db: Annotated[AsyncConnection, Depends(connection)],
) -> str:
    payment = f"{payer}/{order.order}"
    with shop.noted():
        rows = await db.execute("INSERT INTO payments (name) VALUES (%s) RETURNING id", [payment])
        [(row,)] = await rows.fetchall()
        key = semel.current().downstream_key("charge")
        return f"row_{row}+{await shop.acall_provider('fastapi', payment, key)}"
