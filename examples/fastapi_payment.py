"""A payment endpoint whose ledger row commits together with a receipt.

    DATABASE_URL=postgresql:///shop uvicorn --app-dir examples fastapi_payment:app
    curl localhost:8000/payments -H 'Authorization: Bearer demo' -H 'Idempotency-Key: order-1' \\
        --json '{"cents": 1050}'
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from psycopg import AsyncConnection
from psycopg_pool import AsyncConnectionPool
from pydantic import BaseModel, PositiveInt

import semel

ACCOUNTS = {"Bearer demo": "acct_1", "Bearer other": "acct_2"}
STATUSES = {
    semel.InvalidArgumentError: 400,
    semel.InProgressError: 409,
    semel.MismatchError: 422,
    semel.ExpiredError: 422,
    semel.UnavailableError: 503,
}

client = semel.AsyncClient()
pool = AsyncConnectionPool(os.environ["DATABASE_URL"], open=False)


class Order(BaseModel):
    cents: PositiveInt


class Payment(BaseModel):
    id: int
    cents: int


@client.idempotent("pay", key=lambda key: key, scope=lambda account: account, receipt="db")
async def pay(db: AsyncConnection, account: str, key: str, order: Order) -> Payment:
    cursor = await db.execute(
        "INSERT INTO payments (account, cents) VALUES (%s, %s) RETURNING id", [account, order.cents]
    )
    [(number,)] = await cursor.fetchall()
    return Payment(id=number, cents=order.cents)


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


def authenticate(authorization: Annotated[str, Header()] = "") -> str:
    if authorization not in ACCOUNTS:
        raise HTTPException(401)
    return ACCOUNTS[authorization]


@app.post("/payments", status_code=201)
async def create_payment(
    order: Order,
    account: Annotated[str, Depends(authenticate)],
    idempotency_key: Annotated[str, Header()],
) -> Payment:
    async with pool.connection() as db:
        return await pay(db, account, idempotency_key, order)


@app.exception_handler(semel.SemelError)
def refuse(request: Request, error: semel.SemelError) -> JSONResponse:
    return JSONResponse({"detail": error.reason}, STATUSES.get(type(error), 500))
