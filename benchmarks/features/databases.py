"""Receipts and the commit watch, on each database library.

The watch stays once a process has made a protected call. So its rows use two other processes,
which run this module: one that makes such calls, and one that never does.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import django
import django.db
import psycopg
import sqlalchemy.orm
from django.conf import settings
from django.db.transaction import atomic

import semel
from benchmarks.features.cases import Case, Runs

INSERT = "INSERT INTO payments VALUES (%s)"
_QUERIES = 200
_OPTIONS: dict[str, Any] = {"key": lambda key: key, "scope": ""}


class Library(NamedTuple):
    handle: object
    transaction: Callable[[], AbstractContextManager[object]]
    execute: Callable[[str, tuple[str]], object]


def configure_django(url: str) -> None:
    parts = sqlalchemy.make_url(url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.database,
        "USER": parts.username,
        "PASSWORD": parts.password,
        "HOST": parts.host,
        "PORT": parts.port,
        "CONN_MAX_AGE": None,
    }
    settings.configure(
        DATABASES={"default": database},
        ALLOWED_HOSTS=["localhost"],
        REST_FRAMEWORK={"DEFAULT_AUTHENTICATION_CLASSES": [], "UNAUTHENTICATED_USER": None},
    )
    django.setup()


@contextmanager
def _libraries(url: str) -> Iterator[dict[str, Library]]:
    def in_session(statement: str, values: tuple[str]) -> None:
        session.connection().exec_driver_sql(statement, values)

    def in_django(statement: str, values: tuple[str]) -> None:
        with django.db.connection.cursor() as cursor:
            cursor.execute(statement, values)

    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with psycopg.connect(url, autocommit=True) as db, sqlalchemy.orm.Session(engine) as session:
        yield {
            "psycopg": Library(db, db.transaction, db.execute),
            "SQLAlchemy": Library(session, session.begin, in_session),
            "Django": Library(django.db.connection, atomic, in_django),
        }


def receipts(client: semel.Client, url: str) -> Iterator[Case]:
    def pay(library: Library, key: str) -> int:
        Runs.count += 1
        library.execute(INSERT, (key,))
        return 1

    def bare(library: Library, key: str) -> None:
        with library.transaction():
            pay(library, key)

    with psycopg.connect(url, autocommit=True) as db:
        db.execute("CREATE TABLE payments (key text)")
        db.execute("CREATE INDEX ON payments (key)")
        semel.receipts.create_table(db)
    protected = client.idempotent(
        "pay", receipt=lambda library: library.handle, ignore="library", **_OPTIONS
    )(pay)
    with _libraries(url) as libraries:
        for name, library in libraries.items():
            steps = partial(bare, library), partial(protected, library)
            yield Case(f"Receipt, on {name}", "one insert", *steps)


def commit_watch(address: str, url: str) -> Iterator[Case]:
    def ask(child: "subprocess.Popen[str]", *words: str) -> None:
        assert child.stdin and child.stdout
        print(*words, file=child.stdin, flush=True)
        if not child.stdout.readline():
            raise RuntimeError("the process that runs the queries failed, as printed above")

    with ExitStack() as children:
        command, pipe = [sys.executable, "-m", __name__, url], subprocess.PIPE
        bare, watched = (
            children.enter_context(subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True))
            for line in (command, [*command, address])
        )
        for name in ("psycopg", "SQLAlchemy", "Django"):
            for how in ("protected", "unprotected"):
                yield Case(
                    f"Commit watch, on {name}",
                    f"{_QUERIES} queries, {how}",
                    partial(ask, bare, name, "unprotected"),
                    partial(ask, watched, name, how),
                    replays=False,
                    runs=0,
                )


def _serve(url: str, address: str = "") -> None:
    """Run one transaction of queries for each line of input. One query in four writes."""

    def request(name: str, key: str) -> None:
        library = libraries[name]
        with library.transaction():
            for number in range(_QUERIES):
                read = "SELECT count(*) FROM payments WHERE key = %s"
                library.execute(read if number % 4 else INSERT, (f"{key}-{number}",))

    configure_django(url)
    ways: dict[str, Callable[[str, str], None]] = {"unprotected": request}
    if address:
        protect = semel.Client(address).idempotent("watched", on_unknown="hold", **_OPTIONS)
        ways["protected"] = protect(request)
        protect(lambda key: None)("installs the watch")
    with _libraries(url) as libraries:
        for line in sys.stdin:
            name, how, key = line.split()
            ways[how](name, key)
            print(flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
