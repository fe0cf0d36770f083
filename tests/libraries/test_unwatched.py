"""Real libraries that the client cannot follow, and so refuses."""

import subprocess
import sys

import pytest

from tests.support.daemon import run
from tests.support.overlays import overlay

pytestmark = [pytest.mark.extended, pytest.mark.timeout(600)]

DRIVERS = """
import asyncio, contextlib, sys
import asyncpg, psycopg2, semel

address, url = sys.argv[1:]
client, async_client = semel.Client(address), semel.AsyncClient(address)
OPTIONS = {"key": lambda name: name, "scope": "", "on_unknown": "hold", "ignore": "db"}
INSERT = "INSERT INTO payments VALUES (1)"

@client.idempotent("pay", **OPTIONS)
def pay(db, name: str, statement: str) -> None:
    db.cursor().execute(statement)

@async_client.idempotent("pay", **OPTIONS)
async def pay_async(db, name: str) -> None:
    await db.execute(INSERT)

@contextlib.contextmanager
def told(name):
    try:
        yield name
    except semel.SemelError as error:
        assert "commit inside the work" in str(error)
        print("refused", end=" ")
    print(client.lookup(name, operation="pay").state.name)

async def with_asyncpg():
    async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as db:
        with told("asyncpg alone") as name:
            await pay_async(db, name)
        with told("asyncpg inside") as name:
            async with db.transaction():
                await pay_async(db, name)

db = psycopg2.connect(url)
for statement in ("SELECT 1", INSERT):
    with told(statement) as name, db:
        db.cursor().execute("SELECT 1")
        pay(db, name, statement)
asyncio.run(with_asyncpg())
"""
PATCH = "import eventlet; eventlet.monkey_patch()"


@pytest.fixture(scope="module")
def env():
    return overlay("asyncpg==0.32.0", "psycopg2-binary==2.9.13", "eventlet==0.41.4")


def test_writes_in_the_callers_transaction_are_no_success(env, make_server, postgres, database):
    postgres.sql("CREATE TABLE payments (cents int)", url=database)
    printed = run(sys.executable, "-c", DRIVERS, make_server().address, database, env=env)
    assert printed.splitlines() == ["COMPLETED", "refused UNKNOWN"] * 2
    assert postgres.sql("SELECT count(*) FROM payments", url=database) == [(1,)]


@pytest.mark.parametrize(
    "code",
    [
        f"{PATCH}; import semel; semel.Client()",
        f"import semel; client = semel.Client(); {PATCH}; client.namespace",
    ],
    ids=["at start", "at first use"],
)
def test_eventlet_is_refused(env, code):
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "SemelError: gRPC does not work under eventlet" in done.stderr


def test_eventlet_may_be_imported(env):
    code = "import eventlet, semel; print(semel.Client().namespace)"
    assert run(sys.executable, "-W", "ignore", "-c", code, env=env) == "default\n"
