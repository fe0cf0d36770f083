"""Retries that a FastAPI route's own checks would now refuse."""

from typing import Annotated

import psycopg
import pytest
from fastapi import APIRouter, Depends, Header, HTTPException
from fastapi.responses import Response

import semel
from semel import State
from semel.fastapi import idempotent
from tests.middleware.apps import problem, replayed
from tests.middleware.decorated.routes import Order, current_user


class Cart:
    refusal = None
    checkouts = 0

    def __call__(self):
        if self.refusal:
            raise self.refusal

    def close(self):
        self.refusal = HTTPException(404, "no open cart")
        self.checkouts += 1
        return self.checkouts


@pytest.fixture
def cart():
    return Cart()


@pytest.mark.parametrize("place", ["parameter", "router"])
async def test_a_checkout_that_closed_its_cart_replays(
    app, protect, post, cart, client, key, place
):
    def member(shop: int, user: Annotated[str, Header()]):
        return shop, user

    router = APIRouter(dependencies=[Depends(cart)] * (place == "router"))

    @router.post("/pay", status_code=201)
    @protect(caller=member)
    def checkout(order: Order, _: Annotated[None, Depends(cart)]):
        return cart.close()

    app.include_router(router, prefix="/{shop}")
    first, again = await post("/7/pay"), await post("/7/pay")
    assert (again.status_code, again.content, replayed(again)) == (201, first.content, True)
    for other in [{"user": "bob"}, {"key": key + "2"}, {"key": None}, {"json": {"cents": 6}}]:
        assert (await post("/7/pay", **other)).json() == {"detail": "no open cart"}
    assert client.lookup(key + "2", operation="pay", scope="7:ann").state is State.ABSENT
    assert cart.checkouts == 1


async def test_a_401_or_403_still_stops_a_retry(app, protect, post, cart):
    app.post("/pay", dependencies=[Depends(cart)])(protect()(cart.close))
    app.add_exception_handler(PermissionError, lambda *_: Response(status_code=403))
    await post()
    app.dependency_overrides[current_user] = lambda: current_user("suspended")
    assert (await post()).status_code == 404
    app.dependency_overrides.clear()
    for cart.refusal, status in [
        (HTTPException(401), 401),
        (PermissionError(), 403),
        (OSError(), 500),
        (HTTPException(429), 200),
    ]:
        assert (await post()).status_code == status


async def test_a_forged_delivery_never_gets_a_replay(app, protect, post, cart):
    app.post("/pay", dependencies=[Depends(cart)])(protect(key_only=True)(cart.close))
    await post()
    cart.refusal = HTTPException(400, "bad signature")
    assert (await post()).status_code == 400


async def test_a_key_that_is_running_or_held_says_so(app, protect, post, cart):
    meanwhile = []

    @app.post("/pay", dependencies=[Depends(cart)])
    @protect()
    async def checkout():
        cart.close()
        meanwhile.append(await post())
        raise OSError

    await post()
    assert [problem(meanwhile[0]), problem(await post())] == [(409, "in-progress"), (409, "held")]


async def test_a_receipt_answers_when_semel_never_got_the_response(
    app, post, cart, database, semel_sandbox, key
):
    def get_db():
        with psycopg.connect(database) as db:
            semel.receipts.create_table(db)
            yield db

    @app.post("/pay", status_code=201, dependencies=[Depends(cart)])
    @idempotent(semel.AsyncClient(), "pay", caller=current_user, receipt="db")
    def checkout(db: Annotated[psycopg.Connection, Depends(get_db)]):
        return cart.close()

    with semel_sandbox.lose_results():
        await post()
    again = await post()
    assert (again.status_code, again.json(), replayed(again)) == (201, 1, True)
    assert semel.Client().lookup(key, operation="pay", scope="ann").state is State.COMPLETED
