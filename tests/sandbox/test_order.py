"""The code of docs/how-to/an-order.md, with a crash at each step and nobody trying again."""

import asyncio
import re
import sys
from types import ModuleType

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, select

import semel.receipts
from tests.sandbox import myapp
from tests.support.programs import ROOT


@pytest.fixture(scope="module")
def shop():
    page = (ROOT / "docs/how-to/an-order.md").read_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "myapp", myapp)
        patch.setitem(sys.modules, "shop", module := ModuleType("shop"))
        exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), vars(module))
        yield module


@pytest.fixture
def http(shop, semel_sandbox, tmp_path):
    myapp.provider.__init__()
    myapp.carrier.__init__()
    myapp.Sessions.configure(bind=(engine := create_engine(f"sqlite:///{tmp_path}/shop.db")))
    myapp.Base.metadata.create_all(engine)
    with myapp.Sessions.begin() as db:
        semel.receipts.create_table(db)
    with TestClient(shop.app) as http:
        yield http
    myapp.queue.control.purge()
    engine.dispose()


def place(http, key="k1", body=None):
    return http.post("/orders", json=body or {"cents": 500}, headers={"Idempotency-Key": key})


def states():
    with myapp.Sessions() as db:
        return db.scalars(select(myapp.Order.state)).all()


def effects():
    return states(), len(myapp.provider.charges), len(myapp.carrier.shipments)


class Webhooks:
    """Delivers each charge's event once, whatever the answer."""

    def __init__(self, http):
        self.http = http
        self.delivered = 0

    def deliver(self):
        for charge in myapp.provider.charges[self.delivered :]:
            self.delivered += 1
            self.http.post("/webhooks/paid", json=charge, headers={"Signature": "genuine"})


def carry_on(webhooks):
    myapp.work()
    webhooks.deliver()
    myapp.work()


def reconcile(shop, sandbox):
    """Returns what each reconciler that had work found."""
    sandbox.advance(301)
    found = {it.operation: asyncio.run(it.run_once()) for it in shop.reconcilers}
    outcomes = ("happened", "nothing_happened", "not_known", "unusable")
    return {name: each for name in found for each in outcomes if getattr(found[name], each)}


def test_an_order_is_charged_and_shipped(shop, http, semel_sandbox):
    assert place(http).json() == place(http).json() == {"id": 1, "cents": 500}
    carry_on(Webhooks(http))
    carry_on(Webhooks(http))  # Every event comes again.
    assert effects() == (["paid"], 1, 1)
    assert reconcile(shop, semel_sandbox) == {}


@pytest.mark.parametrize(
    ("point", "target", "stuck_at", "found"),
    [
        ("before", "shop.charge.delay", (["placed"], 0, 0), {"order": "happened"}),
        ("after", "shop.charge.delay", (["paid"], 1, 1), {"order": "happened"}),
        ("before", "shop.provider.charge", (["placed"], 0, 0), {"charge": "nothing_happened"}),
        ("after", "shop.provider.charge", (["paid"], 1, 1), {"charge": "happened"}),
        ("before", "shop.ship.delay", (["paid"], 1, 0), {"paid": "happened"}),
        ("after", "shop.ship.delay", (["paid"], 1, 1), {"paid": "happened"}),
        ("before", "shop.carrier.ship", (["paid"], 1, 1), {}),
        ("after", "shop.carrier.ship", (["paid"], 1, 1), {}),
    ],
)
def test_an_order_survives_a_crash(shop, http, semel_sandbox, point, target, stuck_at, found):
    webhooks = Webhooks(http)
    with semel_sandbox.crash(**{point: target}):
        place(http)
        carry_on(webhooks)
    carry_on(webhooks)
    assert effects() == stuck_at

    assert reconcile(shop, semel_sandbox) == found
    carry_on(webhooks)
    assert effects() == (["paid"], 1, 1)
    assert (myapp.work(), reconcile(shop, semel_sandbox)) == (0, {})
    assert place(http).json() == {"id": 1, "cents": 500}


def test_a_crash_before_the_commit_leaves_no_order(shop, http, semel_sandbox):
    with semel_sandbox.crash(after="sqlalchemy.orm.Session.flush"):
        place(http)
    assert reconcile(shop, semel_sandbox) == {"order": "nothing_happened"}
    assert (myapp.work(), effects()) == (0, ([], 0, 0))


def test_a_timeout_waits_for_the_reconciler(shop, http, semel_sandbox):
    myapp.provider.times_out = True
    place(http)
    assert [myapp.work() for _ in range(3)] == [1, 1, 1]
    assert reconcile(shop, semel_sandbox) == {"charge": "happened"}
    assert ([myapp.work(), myapp.work()], len(myapp.provider.charges)) == ([1, 0], 1)


def test_the_api_passes_the_sandboxs_check(http, semel_sandbox):
    semel_sandbox.check_endpoint(
        lambda key, body: place(http, key, body),
        body={"cents": 500},
        changed={"cents": 600},
        count=lambda: len(states()),
    )
    myapp.work()
    assert len(myapp.provider.charges) == len(states()) == 3
