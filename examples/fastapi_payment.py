"""A payment endpoint whose ledger row commits together with its response.

    DATABASE_URL=postgresql:///shop uvicorn --app-dir examples fastapi_payment:app
    curl -i localhost:8000/payments -H 'Authorization: Bearer demo' -H 'Idempotency-Key: order-1' \\
        --json '{"cents": 1050}'
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException
from psycopg import AsyncConnection
from psycopg_pool import AsyncConnectionPool
from pydantic import BaseModel, PositiveInt

import semel
from semel.fastapi import idempotent

ACCOUNTS = {"Bearer demo": "acct_1", "Bearer other": "acct_2"}  # Stands for your authentication.

client = semel.AsyncClient()
pool = AsyncConnectionPool(os.environ["DATABASE_URL"], open=False)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with pool, client:
        async with pool.connection() as db:
            await db.execute(
                "CREATE TABLE IF NOT EXISTS payments (id serial, account text, cents bigint)"
            )
            await semel.receipts.acreate_table(db)
        yield


app = FastAPI(lifespan=lifespan)


async def current_account(authorization: Annotated[str, Header()] = "") -> str:
    if authorization not in ACCOUNTS:
        raise HTTPException(401)
    return ACCOUNTS[authorization]


async def connection() -> AsyncIterator[AsyncConnection]:
    async with pool.connection() as db:
        yield db


class Order(BaseModel):
    cents: PositiveInt


class Payment(BaseModel):
    id: int
    cents: int


@app.post("/payments", status_code=201)
@idempotent(client, "pay", caller=current_account, receipt="db", required=True, wait=10)
async def pay(
    order: Order,
    account: Annotated[str, Depends(current_account)],
    db: Annotated[AsyncConnection, Depends(connection)],
) -> Payment:
    cursor = await db.execute(
        "INSERT INTO payments (account, cents) VALUES (%s, %s) RETURNING id", [account, order.cents]
    )
    [(number,)] = await cursor.fetchall()
    return Payment(id=number, cents=order.cents)
