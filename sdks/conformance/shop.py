"""The application's database, for scenarios with a receipt."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import semel.receipts
from semel.fingerprint import json_fingerprint
from semel.v1 import idempotency_pb2 as pb
from tests.support.postgres import Postgres


class Shop:
    """An empty database with the tables `payments` and `semel_receipts`, made on first use."""

    def __init__(self, postgres: Callable[[], Postgres], name: tuple[str, str, str]) -> None:
        self._postgres = postgres
        self._name = name
        parts = [part.encode() for part in ("semel.receipt.v1", *name)]
        self._id = hashlib.sha256(b"".join(len(p).to_bytes(4, "big") + p for p in parts)).digest()

    @cached_property
    def url(self) -> str:
        url = self._postgres().create_database()
        tables: list[Any] = ["CREATE TABLE payments (amount int)", *semel.receipts.schema()]
        for statement in tables:
            self._postgres().sql(statement, url=url)
        return url

    def rows(self) -> int:
        return len(self._postgres().sql("SELECT amount FROM payments", url=self.url))

    def add_receipt(self, payload: str, body: str, version: int = 1) -> None:
        result = pb.Result(body=body.encode()).SerializeToString()
        self._postgres().sql(
            "INSERT INTO semel_receipts VALUES (%s, %s, %s, %s, %s, %s, %s)",
            [self._id, *self._name, json_fingerprint(payload), version, result],
            url=self.url,
        )

    def receipt(self, payload: str) -> pb.Result | None:
        """The key's result. It fails unless the rest of the table is as the format says."""
        columns = (
            "SELECT id, namespace, scope, key, fingerprint, version, result FROM semel_receipts"
        )
        rows = self._postgres().sql(columns, url=self.url)
        if not rows:
            return None
        expected = (self._id, *self._name, json_fingerprint(payload), 1)
        assert [row[:-1] for row in rows] == [expected], f"got {rows}"
        return pb.Result.FromString(rows[0][-1])
