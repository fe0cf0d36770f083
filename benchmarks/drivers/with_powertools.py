# mypy: disable-error-code="import-not-found, untyped-decorator"
"""Powertools for AWS Lambda on Redis. It has no async form."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any

import redis
from aws_lambda_powertools.utilities.idempotency import IdempotencyConfig, idempotent_function
from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer

from benchmarks.drivers import AMOUNT, Driver
from benchmarks.rows import SWEEP
from semel_server.loadgen import Ledger


@asynccontextmanager
async def threads(url: str, ledger: Ledger) -> AsyncIterator[Driver]:
    with redis.Redis.from_url(url, decode_responses=True, max_connections=max(SWEEP)) as client:
        # Like Semel, it compares the payload. It takes its lease from the Lambda's remaining time.
        config = IdempotencyConfig(event_key_jmespath="key", payload_validation_jmespath="amount")
        context: Any = SimpleNamespace(get_remaining_time_in_millis=lambda: 30_000)
        config.register_lambda_context(context)
        store = CachePersistenceLayer(client=client)

        @idempotent_function(data_keyword_argument="order", persistence_store=store, config=config)
        def charge(order: dict[str, Any]) -> str:
            return ledger.work(order["key"])

        def step() -> None:
            key, _ = ledger.pick()
            ledger.check(key, charge(order={"key": key, "amount": AMOUNT}))

        yield Driver(step)
