"""What the FastAPI routes of these tests share."""

from types import SimpleNamespace
from typing import Annotated

from fastapi import Header, HTTPException
from pydantic import BaseModel, Field, PositiveInt


class Order(BaseModel):
    cents: PositiveInt


class PaymentOut(BaseModel):
    id: int
    cents: int = Field(serialization_alias="amountCents")


def current_user(user: Annotated[str, Header()]):
    if user == "suspended":
        raise HTTPException(403)
    return SimpleNamespace(id=user)
