"""This client and the first release read each other's receipts, in the release's own table."""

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


def test_each_replays_what_the_other_wrote(database, make_server):
    def pay(python, name, *keys):
        # A server with no records, so that only the receipts can answer.
        return run(
            *python, "-c", PROGRAM, make_server().address, database, name, *keys
        ).splitlines()

    assert pay(release.FIRST.python(), "old", "a", "bad a") == ["old", "Declined(old)"]
    assert pay([sys.executable], "new", "a", "bad a", "b", "bad b") == [
        "old",
        "StoredError(Declined: old)",
        "new",
        "Declined(new)",
    ]
    assert pay(release.FIRST.python(), "old", "b", "bad b") == ["new", "StoredError(Declined: new)"]
