"""The three how-tos for adopting Semel, run as printed."""

import json
import sys
from collections import Counter
from types import SimpleNamespace
from unittest.mock import MagicMock

import psycopg
import pytest
from psycopg.types.json import Jsonb

import semel
from semel._attempt import observing
from tests.support.snippets import blocks
from tests.support.waiting import eventually


class Provider:
    def __init__(self):
        self.charges = []
        self.meanwhile = lambda: None

    def charge(self, order):
        self.charges.append(order["id"])
        self.meanwhile()
        return {"charge": len(self.charges)}


@pytest.fixture
def provider(service, monkeypatch):
    monkeypatch.setenv("SEMEL_ADDRESS", service.address)
    return Provider()


def deploys(page, **names):
    """The page's `charge` after each of its blocks."""
    for block in blocks(page):
        exec(block, names)
        yield names["charge"]


def test_from_observing_to_enforcing(provider, client, key, monkeypatch):
    monkeypatch.setattr(observing, "_counts", Counter())
    observe, read_counts = blocks("observe-first.md")
    names = {"provider": provider}
    exec(observe, names)
    order = {"id": key, "cents": 10}
    first = names["charge"](order)
    eventually(lambda: client.lookup(key, operation="charge").result)
    assert names["charge"](order) != first
    names["charge"]({**order, "cents": 11})

    def counts():
        exec(read_counts, names)
        return names["counts"]

    eventually(lambda: counts() == {"first": 1, "replay": 1, "mismatch": 1})
    monkeypatch.setenv("ENFORCE_KEYS", "yes")
    exec(observe, names)
    assert (names["charge"](order), len(provider.charges)) == (first, 3)


def assert_no_key_runs_twice(provider, old, both, new, key):
    """Each takes an order. Neighbours run side by side, as in a rolling deploy."""

    def order(name, cents=10):
        return {"id": f"{key}-{name}", "cents": cents}

    early, late = old(order("early")), old(order("late"))
    with pytest.raises(semel.MismatchError):
        both(order("early", 11))
    assert both(order("early")) == new(order("early")) == early
    assert new(order("late")) == late
    assert both(order("rollout")) == old(order("rollout")) == new(order("rollout"))
    assert new(order("after")) == both(order("after"))

    def duplicate():
        with pytest.raises(semel.InProgressError):
            both(order("racing"))

    provider.meanwhile = duplicate
    assert old(order("racing")) == both(order("racing"))
    assert len(provider.charges) == len(set(provider.charges)) == 5


def test_from_a_home_made_table(provider, database, key):
    class KeyInUse(Exception):
        pass

    def connect():
        return psycopg.connect(database, autocommit=True)

    def charge_with_table(account, key, order):
        mine = "WHERE account = %s AND key = %s"
        with connect() as db:
            claim = "INSERT INTO idempotency_keys VALUES (%s, %s, %s) ON CONFLICT DO NOTHING"
            if db.execute(claim, [account, key, json.dumps(order)]).rowcount:
                response = Jsonb(provider.charge(order))
                db.execute(
                    f"UPDATE idempotency_keys SET response = %s {mine}", [response, account, key]
                )
            row = db.execute(
                f"SELECT response FROM idempotency_keys {mine}", [account, key]
            ).fetchone()
        if row[0] is None:
            raise KeyInUse
        return row[0]

    with connect() as db:
        db.execute(*blocks("adopt-a-table.md", "sql"))
    later = deploys(
        "adopt-a-table.md",
        provider=provider,
        pool=SimpleNamespace(connection=connect),
        request_hash=json.dumps,
        charge_with_table=charge_with_table,
        KeyInUse=KeyInUse,
    )
    versions = [
        lambda order, charge=charge: charge("ann", order["id"], order)
        for charge in (charge_with_table, *later)
    ]
    assert_no_key_runs_twice(provider, *versions, key)


@pytest.mark.filterwarnings("ignore:Couldn't determine the remaining time")
def test_from_powertools(provider, new_redis, key, monkeypatch):
    # Powertools imports the AWS SDK for its DynamoDB store, which is not used here.
    for module in ("boto3", "boto3.dynamodb.types", "botocore.exceptions"):
        monkeypatch.setitem(sys.modules, module, MagicMock())
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "payments")
    names = {"__name__": "billing", "provider": provider, "cache": new_redis().client}
    versions = [
        lambda order, charge=charge: charge(order=order)
        for charge in deploys("from-powertools.md", **names)
    ]
    assert_no_key_runs_twice(provider, *versions, key)
