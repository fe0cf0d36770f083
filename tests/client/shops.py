"""A protected function with no receipt, on an open handle of each database library."""

from contextlib import contextmanager, suppress

import sqlalchemy
from django.db import transaction
from sqlalchemy import text

from tests.client.ledgers import (
    Django,
    Psycopg,
    committed,
    insert,
)


class Abort(Exception):
    pass


class Shop:
    """An open handle, and a protected function that reaches it without being given it."""

    def __init__(self, ledger, handle, client):
        self.ledger, self.handle, self.client, self.runs = ledger, handle, client, 0

        @client.idempotent(
            "pay", key=lambda key: key, scope="", on_unknown="retry", ignore="work", wait=0
        )
        def pay(key: str, amount: int = 1, work=None) -> int:
            self.runs += 1
            return work() if work else self.execute(insert(key))

        self.pay = pay

    def execute(self, statement):
        return self.ledger.execute(self.handle, statement)

    def block(self):
        """A transaction, or a savepoint inside one."""
        if isinstance(self.ledger, Django):
            return transaction.atomic(self.handle.alias)
        if isinstance(self.ledger, Psycopg):
            return self.handle.transaction()
        if not self.handle.in_transaction():
            return self.handle.begin()
        if self.ledger.url.startswith("sqlite"):  # Its driver begins only at a write.
            with suppress(sqlalchemy.exc.OperationalError):
                self.handle.execute(text("BEGIN"))
        return self.handle.begin_nested()

    @contextmanager
    def aborted_block(self):
        with suppress(Abort), self.block():
            yield
            raise Abort

    def state(self, key, operation="pay"):
        return self.client.lookup(key, operation=operation).state

    def rows(self, key):
        query = f"SELECT id FROM ledger WHERE payment = '{key}'"
        return [row[0] for row in committed(self.ledger.url, query)]


def settled(shop, key, operation="pay"):
    return shop.client.lookup(key, operation=operation, wait=30).state
