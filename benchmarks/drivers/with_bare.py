"""The HTTP app in servers/handler.py."""

import json
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http.client import HTTPConnection

from benchmarks.drivers import AMOUNT, Driver
from semel_server.loadgen import Ledger
from tests.support.server import http_get


@asynccontextmanager
async def http(address: str, ledger: Ledger) -> AsyncIterator[Driver]:
    mine = threading.local()
    body = json.dumps({"amount": AMOUNT}).encode()

    def step() -> None:
        if not hasattr(mine, "connection"):
            mine.connection = HTTPConnection(address, timeout=30)
        key, _ = ledger.pick()
        headers = {"Idempotency-Key": key, "Content-Type": "application/json"}
        mine.connection.request("POST", "/charges", body, headers)
        response = mine.connection.getresponse()
        text = response.read().decode()
        if response.status != 200:
            raise RuntimeError(f"status {response.status}: {text}")
        ledger.check(key, text)

    async def runs() -> int:
        return int(http_get(address, "/runs")[1])

    yield Driver(step, runs=runs, protected=False)
