"""The FastAPI decorator in a module whose annotations are text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from fastapi import Depends, Header

from tests.middleware.apps import replayed
from tests.middleware.decorated.routes import Order, PaymentOut

if TYPE_CHECKING:
    from decimal import Decimal


async def test_they_are_read_in_the_routes_own_module(app, protect, post):
    @app.post("/pay")
    @protect()
    def pay(order: Order, user: Annotated[str, Header()]) -> PaymentOut:
        return {"id": len(user), "cents": order.cents}

    assert [(await post()).json(), replayed(await post())] == [{"id": 3, "amountCents": 5}, True]


async def test_one_that_only_a_type_checker_can_resolve(app, protect, post):
    fee = Depends(lambda: 2)

    @app.post("/pay", response_model=None)
    @protect()
    def pay(order: Order, fee: Decimal = fee) -> Decimal:
        return order.cents + fee

    assert [(await post()).json(), replayed(await post())] == [7, True]
