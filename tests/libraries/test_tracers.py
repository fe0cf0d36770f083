"""Semel beside the real tracers, which replace gRPC's channels and database connections."""

import sys
import uuid

import pytest

from tests.support.daemon import run
from tests.support.overlays import overlay
from tests.support.ports import HOST, free_port

pytestmark = pytest.mark.extended

DDTRACE = """
import ddtrace.auto
"""
OPENTELEMETRY = """
from opentelemetry import trace
from opentelemetry.instrumentation.grpc import GrpcAioInstrumentorClient, GrpcInstrumentorClient
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.sdk.trace import TracerProvider

trace.set_tracer_provider(TracerProvider())
for instrumentor in (GrpcInstrumentorClient, GrpcAioInstrumentorClient, PsycopgInstrumentor):
    instrumentor().instrument()
"""
SHOP = """
import asyncio, contextlib, sys
import grpc, psycopg, sqlalchemy, sqlalchemy.orm
import semel, semel.receipts

address, url, key = sys.argv[1:]
assert type(grpc.insecure_channel(address)) is not grpc._channel.Channel, "gRPC is not traced"
client, async_client = semel.Client(address), semel.AsyncClient(address)
OPTIONS = {"key": lambda name: name + key, "scope": ""}
INSERT = "INSERT INTO payments VALUES (%s)"

@client.idempotent("pay", receipt="db", **OPTIONS)
def pay(db, name: str) -> None:
    db.execute(INSERT, [name])

@client.idempotent("pay", receipt="db", **OPTIONS)
def pay_by_session(db, name: str) -> None:
    db.connection().exec_driver_sql(INSERT, (name,))

@async_client.idempotent("pay", receipt="db", **OPTIONS)
async def pay_async(db, name: str) -> None:
    await db.execute(INSERT, [name])

@client.idempotent("pay", on_unknown="hold", ignore="db", **OPTIONS)
def pay_watched(db, name: str) -> None:
    db.cursor().execute(INSERT, [name])

async def twice():
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as db:
        await pay_async(db, "async"), await pay_async(db, "async")

engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
with psycopg.connect(url, autocommit=True) as db, sqlalchemy.orm.Session(engine) as session:
    db.execute("CREATE TABLE payments (name text)")
    semel.receipts.create_table(db)
    for _ in range(2):
        pay(db, "psycopg")
        pay_by_session(session, "session")
        with db.transaction():
            pay_watched(db, "committed")
    asyncio.run(twice())
    with db.transaction(force_rollback=True):
        pay_watched(db, "undone")
    print(*sorted(name for (name,) in db.execute("SELECT name FROM payments")))
    print(client.lookup("undone" + key, operation="pay", wait=20).state.name)
"""


@pytest.fixture(scope="module")
def backend():
    return "sqlite"


@pytest.fixture(scope="module")
def tracers():
    instrumentations = [f"opentelemetry-instrumentation-{n}==0.66b2" for n in ("grpc", "psycopg")]
    return overlay("ddtrace==4.14.2", "opentelemetry-sdk==1.45.2", *instrumentations) | {
        # ddtrace may talk only to a port of ours, where nothing listens.
        "DD_TRACE_AGENT_URL": f"http://{HOST}:{free_port()}",
        "DD_DOGSTATSD_URL": f"udp://{HOST}:{free_port()}",
        "DD_INSTRUMENTATION_TELEMETRY_ENABLED": "false",
        "DD_REMOTE_CONFIGURATION_ENABLED": "false",
        "DD_CRASHTRACKING_ENABLED": "false",
    }


@pytest.mark.parametrize("start", [DDTRACE, OPENTELEMETRY], ids=["ddtrace", "opentelemetry"])
def test_calls_receipts_and_the_commit_watch_work(start, tracers, grpc_addr, database):
    printed = run(
        sys.executable, "-c", start + SHOP, grpc_addr, database, uuid.uuid4().hex, env=tracers
    )
    assert printed.splitlines() == ["async committed psycopg session", "UNKNOWN"]
