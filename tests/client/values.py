"""Values that are both replayed and fingerprinted."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pydantic

ID = UUID(int=7)
NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Charge:
    id: UUID
    amount: Decimal
    tags: frozenset[str] = frozenset()


class Model(pydantic.BaseModel):
    order_id: UUID = pydantic.Field(alias="orderId")
    at: datetime = NOON
    tags: set[str] = set()


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr
    hidden: int = pydantic.Field(default=0, exclude=True)


@dataclass
class Paid:
    id: str
