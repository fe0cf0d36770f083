"""A Postgres cluster that already holds many records."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import psycopg

import semel
from benchmarks.drivers import AMOUNT, RESULT_BYTES
from benchmarks.stacks import PLAIN_POSTGRES
from semel_server.loadgen import Ledger
from tests.support.postgres import Postgres
from tests.support.server import SemelServer

_LOADING = {"wal_level": "minimal", "max_wal_senders": 0, "maintenance_work_mem": "512MB"}


@contextmanager
def filled(
    records: int, account: str = "", env: Mapping[str, str] | None = None
) -> Iterator[Postgres]:
    """Yields the cluster stopped, vacuumed and back on its usual settings."""
    with Postgres({**PLAIN_POSTGRES, **_LOADING}) as postgres:
        with SemelServer(postgres.url(), env=env) as server, semel.Client(server.address) as client:
            ledger = Ledger(RESULT_BYTES)

            @client.idempotent("charge", key=lambda key: key, scope=account, on_unknown="retry")
            def charge(key: str, amount: int) -> str:
                return ledger.work(key)

            charge(ledger.pick()[0], AMOUNT)
        with psycopg.connect(postgres.url(), autocommit=True) as connection:
            connection.execute("SELECT set_config('bench.records', %s, false)", [str(records)])
            connection.execute((Path(__file__).with_name("sql") / "fill.sql").read_bytes())
            connection.execute("VACUUM (ANALYZE) semel_records")
            connection.execute("CHECKPOINT")
        postgres.stop()
        for name in _LOADING:
            del postgres.settings[name]
        yield postgres
