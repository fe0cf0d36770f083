"""Starts a system's servers, fresh, and reads what they use."""

import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

import psutil
import psycopg

from benchmarks.daemons import Restate, Script
from benchmarks.rows import Setup
from tests.support.daemon import Daemon
from tests.support.gateway import GatewayProcess
from tests.support.postgres import Postgres
from tests.support.redis import Redis
from tests.support.server import SemelServer

D = TypeVar("D", bound=Daemon)

# Postgres as it is installed: the tests' cluster would also count statements.
PLAIN_POSTGRES = {"shared_preload_libraries": ""}
# For each gateway, its app in benchmarks.servers and the scheme of its address.
BEHIND_GATEWAY = {"gateway": ("handler", "http"), "grpc_gateway": ("grpc_handler", "grpc")}


@dataclass
class Stack:
    """`address` is what callers are given. `pids` has each process by its role."""

    address: str = ""
    pids: dict[str, int] = field(default_factory=dict)
    added_ms: float | None = None


@contextmanager
def running(setup: Setup, filled: Mapping[int, Postgres]) -> Iterator[Stack]:
    """`filled` has a stopped cluster for each table size."""
    stack = Stack()
    with ExitStack() as closing:

        def start(role: str, daemon: D) -> D:
            closing.enter_context(daemon)
            stack.pids[role] = daemon.pid
            return daemon

        def database() -> str:
            if setup.records:
                postgres = filled[setup.records].start()
                closing.callback(postgres.stop)
                stack.pids["postgres"] = postgres.pid
            else:
                postgres = start("postgres", Postgres(PLAIN_POSTGRES))
            if not setup.delayed:
                return postgres.url()
            relay = start("delay", Script("delay", str(postgres.port)))
            url = postgres.url().replace(postgres.address, relay.address)
            stack.added_ms = round_trip_ms(url) - round_trip_ms(postgres.url())
            return url

        match setup.system:
            case "semel" | "gateway" | "grpc_gateway" | "stubs":
                server = SemelServer(database(), start("redis", Redis()).url)
                stack.address = start("server", server).address
            case "powertools":
                stack.address = start("redis", Redis()).url
            case "dbos" | "pgbench":
                stack.address = database()
            case "restate":
                restate = start("server", Restate())
                restate.register(start("app", Script("restate_service", system="restate")).address)
                stack.address = restate.address
            case "empty":
                stack.address = start("server", Script("empty")).address
        yield stack


@contextmanager
def with_handler(stack: Stack, system: str) -> Iterator[Stack]:
    """Put the app in front: behind the gateway or the middleware, or else alone."""
    if system in BEHIND_GATEWAY:
        script, scheme = BEHIND_GATEWAY[system]
        flags = ["--operation", "pay", "--on-unknown", "retry", "--single-tenant"]
        flags += ["--address", stack.address]
        with (
            Script(script) as app,
            GatewayProcess("--upstream", f"{scheme}://{app.address}", *flags) as front,
        ):
            yield Stack(front.address, {**stack.pids, "app": app.pid, "gateway": front.pid})
        return
    with Script("handler", stack.address, system=system) as app:
        yield Stack(app.address, {**stack.pids, "app": app.pid})


def round_trip_ms(url: str) -> float:
    times = []
    with psycopg.connect(url, autocommit=True) as connection:
        for _ in range(200):
            began = time.perf_counter()
            connection.execute("SELECT 1")
            times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def cpu_seconds(pid: int) -> float:
    """User and system time of a process and its descendants, living or ended."""
    root = psutil.Process(pid)
    total = 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def memory_mib(pid: int) -> float:
    return float(psutil.Process(pid).memory_info().rss) / 2**20
