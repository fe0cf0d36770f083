"""The how-to that encrypts a result and its receipt."""

import json

import psycopg
import pydantic
import pytest
from cryptography.fernet import Fernet

import semel
from tests.support.snippets import run_snippet

NUMBER = "4242424242424242"


class Card(pydantic.BaseModel):
    number: str


@pytest.fixture(scope="module")
def backend():
    return "sqlite"


def test_neither_semel_nor_the_receipt_holds_the_number(grpc_addr, database, closing, monkeypatch):
    client = closing(semel.Client(grpc_addr, timeout=60))
    db = closing(psycopg.connect(database, autocommit=True))
    semel.receipts.create_table(db)
    numbers = [NUMBER]
    names = {"client": client, "psycopg": psycopg, "Card": Card}

    def issue_with(*keys):
        monkeypatch.setenv("RESULT_KEYS", ",".join(keys))
        page = run_snippet("own-serialiser", 0, allocate_number=lambda *_: numbers.pop(), **names)
        return page["issue_card"](db, "order-1")

    old, new = (Fernet.generate_key().decode() for _ in range(2))
    assert issue_with(old) == issue_with(new, old) == Card(number=NUMBER)
    with pytest.raises(semel.ResultOmittedError, match="InvalidToken"):
        issue_with(new)

    body = client.lookup("order-1", operation="issue").result.body
    ((receipt,),) = db.execute("SELECT result FROM semel_receipts")
    assert body in receipt
    assert NUMBER.encode() not in receipt


def test_a_final_errors_message_is_not_stored_beside_them(grpc_addr, database, closing):
    client = closing(semel.Client(grpc_addr, timeout=60))
    db = closing(psycopg.connect(database, autocommit=True))
    semel.receipts.create_table(db)

    @client.idempotent(
        "decline", key=lambda: "1", scope="", receipt="db", results=json, final_on=ValueError
    )
    def issue(db):
        raise ValueError(f"{NUMBER} is blocked")

    with pytest.raises(ValueError, match=NUMBER):
        issue(db)
    with pytest.raises(semel.StoredError, match=r"^ValueError$"):
        issue(db)
    ((receipt,),) = db.execute("SELECT result FROM semel_receipts WHERE scope = 'decline'")
    assert NUMBER.encode() not in receipt
