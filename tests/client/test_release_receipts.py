"""This client and each earlier release read each other's receipts, in the release's own table."""

import sys

import pytest

from tests.support import release
from tests.support.daemon import run

pytestmark = pytest.mark.extended

PROGRAM = """
import sys, psycopg, semel

address, url, name, *keys = sys.argv[1:]

class Declined(Exception):
    pass

client = semel.Client(address)

@client.idempotent("pay", key=lambda key: key, scope="", receipt="db", final_on=Declined)
def pay(db, key: str, currency: str = "USD") -> str:
    if "bad" in key:
        raise Declined(name)
    return name

with psycopg.connect(url) as db:
    semel.receipts.create_table(db)
    for key in keys:
        try:
            print(pay(db, key, "USD"))
        except (Declined, semel.SemelError) as error:
            print(f"{type(error).__name__}({error})")
"""


RELEASES = pytest.mark.parametrize("old", [release.FIRST, release.SECOND], ids=lambda r: r.version)


@RELEASES
def test_each_replays_what_the_other_wrote(database, make_server, old):
    def pay(python, name, *keys):
        # A server with no records, so that only the receipts can answer.
        return run(
            *python, "-c", PROGRAM, make_server().address, database, name, *keys
        ).splitlines()

    assert pay(old.python(), "old", "a", "bad a") == ["old", "Declined(old)"]
    assert pay([sys.executable], "new", "a", "bad a", "b", "bad b") == [
        "old",
        "StoredError(Declined: old)",
        "new",
        "Declined(new)",
    ]
    assert pay(old.python(), "old", "b", "bad b") == ["new", "StoredError(Declined: new)"]


ROUTE = """
import sys, fastapi, sqlalchemy, semel
from fastapi.testclient import TestClient
from semel.fastapi import idempotent
from sqlalchemy.orm import Session

address, url, name, *keys = sys.argv[1:]
engine, app = sqlalchemy.create_engine(url.replace("://", "+psycopg://", 1)), fastapi.FastAPI()

def get_db():
    with Session(engine) as db:
        semel.receipts.create_table(db)
        yield db

@app.post("/pay", status_code=201)
@idempotent(semel.AsyncClient(address), "pay", caller=lambda: "ann", receipt="db")
def pay(order: dict, db: Session = fastapi.Depends(get_db)):
    db.commit()
    return 1 / 0 if name == "dies" else name

for key in keys:
    http = TestClient(app, raise_server_exceptions=False)
    answer = http.post("/pay", json={"cents": 5}, headers={"Idempotency-Key": key})
    print(answer.json() if answer.is_success else answer.status_code)
"""


def test_a_routes_receipts_and_one_with_no_response(database, make_server):
    """The first release had no decorator for routes."""

    def pay(python, name, *keys):
        address = make_server().address
        return run(*python, "-W", "ignore", "-c", ROUTE, address, database, name, *keys).split()

    assert pay(release.SECOND.python(), "old", "a") == ["old"]
    assert pay([sys.executable], "new", "a", "b") == ["old", "new"]
    assert pay([sys.executable], "dies", "c", "c") == ["500", "409"]
    assert pay(release.SECOND.python(), "old", "b", "c") == ["new", "500"]
