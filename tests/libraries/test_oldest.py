"""Runs the adapters' own tests again, with each library at the oldest version that is supported."""

import os
import sys

import pytest

from semel._supported import RANGES
from tests.support.daemon import run
from tests.support.overlays import overlay
from tests.support.programs import ROOT

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1200)]


def oldest(*uses):
    # The first releases that Python 3.11 and Django 4.2 can use.
    first_usable = {"psycopg": "psycopg[binary]==3.1.8", "sqlalchemy": "sqlalchemy==1.4.41"}
    names = {"rest_framework": "djangorestframework"}
    ranges = {use: RANGES[use] for use in uses}
    return overlay(
        *[
            first_usable.get(use, f"{names.get(it.module, it.module)}=={it.oldest}")
            for use, it in ranges.items()
        ]
    )


def passes(env, *paths, but):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not extended"]
    selection = ["-k", " and ".join(f"not {name}" for name in but)]
    tests = [f"tests/{path}" for path in paths]
    return " passed" in run(*command, *selection, *tests, env=os.environ | env, cwd=ROOT)


def test_the_decorators():
    env = oldest("fastapi decorator", "sqlalchemy receipts", "psycopg", "django", "drf")
    # `Depends` has no scope before FastAPI 0.121.
    assert passes(
        env, "middleware/decorated", "middleware/test_drf.py", but=["(function and scope)"]
    )


def test_celery_and_httpx():
    assert passes(
        oldest("celery", "httpx"), "adapters/test_celery.py", "adapters/test_httpx.py", but=[]
    )


def test_the_middleware():
    env = oldest("fastapi", "starlette", "sqlalchemy receipts", "django", "httpx")
    # These expect a later FastAPI's order of dependencies, tasks and exception handlers.
    later = ["at_a_dependency", "its_tasks", "background_task", "validation", "404_and_405"]
    assert passes(env, "middleware/test_starlette.py", "middleware/test_frameworks.py", but=later)


WATCHED = """
import sys, sqlalchemy, sqlalchemy.orm, semel

client = semel.Client(sys.argv[1])
session = sqlalchemy.orm.Session(sqlalchemy.create_engine("sqlite://"))
session.execute("CREATE TABLE payments (key text)")
session.commit()

@client.idempotent("pay", key=str, scope="", on_unknown="hold")
def pay(key: str) -> None:
    session.execute("INSERT INTO payments VALUES (:key)", {"key": key})

for end in (session.commit, session.rollback):
    pay(end.__name__)
    end()
    print(client.lookup(end.__name__, operation="pay", wait=20).state.name)
"""


def test_the_commit_watch_on_sqlalchemy_1_4(make_server):
    printed = run(sys.executable, "-c", WATCHED, make_server().address, env=oldest("sqlalchemy"))
    assert printed.split() == ["COMPLETED", "UNKNOWN"]
