"""An order goes from an API through Celery to a provider, while real processes are killed."""

import sys
import uuid
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest
from redis import Redis

from semel import State
from tests.client.ledgers import Psycopg, committed, open_books
from tests.support.daemon import Daemon
from tests.support.ports import free_port
from tests.support.programs import ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.extended
SHOP = "tests.reconcile.shop"


class Program(Daemon):
    def __init__(self, env, ready, *arguments):
        super().__init__("shop", env)
        self._ready, self._arguments, self._starts = ready, arguments, 0

    def command(self):
        self._starts += 1
        return [sys.executable, "-m", *self._arguments]

    def ready(self):
        return self.log().count(self._ready) >= self._starts


@pytest.fixture(scope="module")
def server_settings():
    return {"namespaces": {"default": {"lease": "3s"}}}


@pytest.fixture(scope="module")
def shop(grpc_addr, new_redis, postgres):
    broker, books = new_redis().url, open_books(postgres.create_database(), Psycopg)
    env = {"CELERY_BROKER_URL": broker, "DATABASE_URL": books, "SEMEL_ADDRESS": grpc_addr}
    env["PYTHONPATH"] = str(ROOT)
    port = free_port()
    celery = f"-A {SHOP}:tasks worker -l info -c 1 --without-mingle --without-gossip"
    with (
        Program(env, " ready.", "celery", *celery.split()) as worker,
        Program(env, "running on", "uvicorn", f"{SHOP}:api", f"--port={port}") as api,
        Redis.from_url(broker, decode_responses=True) as board,
    ):

        def post(path, order):
            """The status, or None if the API died."""
            if not api.running:
                api.start()
            url, headers = f"http://127.0.0.1:{port}/{path}/{order}", {"Idempotency-Key": order}
            with suppress(httpx.TransportError):
                return httpx.post(url, headers=headers, trust_env=False, timeout=60).status_code
            eventually(lambda: not api.running)
            return None

        def effects(order):
            """The orders, the charges and the shipments."""
            rows = committed(books, f"SELECT id FROM ledger WHERE payment = '{order}'")
            return len(rows), board.llen(f"charges:{order}"), board.llen(f"shipments:{order}")

        yield SimpleNamespace(
            post=post,
            effects=effects,
            kill=lambda order, point: board.sadd(f"kill:{order}", point),
            chains_ended=lambda: sum(
                "Task ship[" in line and "succeeded" in line for line in worker.log().splitlines()
            ),
            reconciler=lambda operation: Program(env, "ready", SHOP, operation),
        )


@pytest.fixture
def order():
    return uuid.uuid4().hex


@pytest.mark.parametrize(
    ("path", "point", "chains"),
    [
        ("hasty-orders", "after the enqueue", 2),
        ("orders", "after the enqueue", 2),
        ("orders", "before the enqueue", 1),
        ("orders", "broker down", 1),
    ],
)
def test_a_retry_leaves_one_order_one_charge_and_one_shipment(shop, order, path, point, chains):
    before = shop.chains_ended()
    shop.kill(order, point)
    assert shop.post(path, order) == (500 if point == "broker down" else None)
    eventually(lambda: shop.post(path, order) == 202, 90)
    assert shop.post(path, order) == 202
    eventually(lambda: shop.chains_ended() == before + chains, 90)
    assert shop.effects(order) == (1, 1, 1)


def test_a_reconciler_enqueues_an_order_whose_client_never_returns(shop, order, client):
    before = shop.chains_ended()
    shop.kill(order, "before the enqueue")
    assert (shop.post("orders", order), shop.effects(order)) == (None, (1, 0, 0))
    with shop.reconciler("order"):
        names = {"operation": "order", "scope": "alice"}
        eventually(lambda: client.lookup(order, **names).state is State.COMPLETED, 90)
    eventually(lambda: shop.chains_ended() == before + 1, 90)
    assert (shop.post("orders", order), shop.effects(order)) == (202, (1, 1, 1))


def test_a_chain_goes_on_once_a_reconciler_has_found_its_charge(shop, order, api):
    shop.kill(order, "after the charge")
    assert shop.post("orders", order) == 202
    eventually(lambda: api.list(held=True, operation="charge").entries, 90)
    assert shop.effects(order) == (1, 1, 0)
    with shop.reconciler("charge"):
        eventually(lambda: shop.effects(order)[2], 120)
    assert shop.effects(order) == (1, 1, 1)
