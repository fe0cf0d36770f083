"""A receipt compares what the caller passed, once Semel has forgotten the key."""

import uuid

import psycopg
import pytest

import semel


@pytest.fixture(scope="module")
def backend():
    return "sqlite"


def test_a_new_default_changes_no_receipt(client, database, make_server, closing, key):
    db = closing(psycopg.connect(database, autocommit=True))
    semel.receipts.create_table(db)
    forgetful = closing(semel.Client(make_server().address, timeout=60))
    options = {"scope": "", "key": lambda: key, "receipt": "db"}
    before = client.idempotent("pay", **options)(lambda db, currency="USD": uuid.uuid4().hex)
    after = forgetful.idempotent("pay", **options)(lambda db, currency="EUR": uuid.uuid4().hex)

    first = before(db, "USD")
    with pytest.raises(semel.MismatchError):
        after(db, "EUR")
    assert after(db, "USD") == first
